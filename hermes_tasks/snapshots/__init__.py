"""The snapshot store: a folder or an S3 bucket that keeps sessions' files apart from any one worker.

Users call it the store, and name it with `--store`. The package `store` is something else: it talks to Redis.
"""
