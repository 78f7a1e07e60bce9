"""Converts TypeScript to JavaScript by erasing its types, keeping every line number. Start at `erase.py`."""
