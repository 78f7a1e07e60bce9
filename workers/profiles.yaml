# Example profiles. docs/configuration.md has every key.
profiles:
  default:
    terminal: {backend: local}   # no cwd, so every session gets a workspace of its own

  files:                         # a bot that may read and edit, and run nothing
    toolsets: [file]
