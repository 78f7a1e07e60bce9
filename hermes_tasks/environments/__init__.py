"""The link to a guest, and the life of a session's environment."""
