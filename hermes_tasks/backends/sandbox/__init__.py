"""The local backend's sandbox. `view.py` decides what it can read, and bubblewrap or Landlock enforces it."""
