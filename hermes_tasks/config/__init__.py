"""Profiles and pool files: their keys, and how they are read."""
