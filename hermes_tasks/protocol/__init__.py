"""The code that a worker and a guest share."""
