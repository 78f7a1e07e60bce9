"""Which tools a session has. The client and the worker both compute this, with the same code."""
