"""The command guard: a static analysis that finds what a command would do, without running it.

The steps, in order:

- `guard` is the entry point, and `bounded` runs it within limits on time and memory.
- `scanning` and `parsing` turn bash into the tree in `syntax`.
- `shell` walks the tree, tracks `variables`, and uses `expansion` to produce each command's words.
- `analysis` follows each command through wrappers and interpreters, as `programs.yaml` describes them.
- `rulebook` supplies the rules that each command is matched against: `rules.yaml` and the operator's.

Text that cannot be known in advance is represented by the marker characters in `command`.
"""
