"""Working out an edit. It is all text in and text out; `tools/patch.py` does the reading and writing."""
