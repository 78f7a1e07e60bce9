"""The `hermes-tasks` command line. It parses arguments and prints, and other packages do the work.

A command is in the module of its name, or beside the command that it belongs with.
"""
