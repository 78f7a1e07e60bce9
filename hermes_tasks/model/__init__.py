"""The messages that clients and workers exchange, and the errors that they raise.

This package imports nothing else from `hermes_tasks`, so every other package can use it.
"""
