"""Runs work whose cost a model controls in child processes, with limits on memory and time."""
