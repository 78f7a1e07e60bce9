"""Computes text edits. Nothing here reads or writes files; `tools/patch.py` does that.

`replace` implements the replace mode. `v4a` parses a patch, and `hunks` locates its hunks. Both modes try an
exact match first, and then a fuzzy one that ignores spacing and the style of quotes.
"""
