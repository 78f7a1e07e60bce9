"""Reads and validates a worker's configuration file and pool file.

`worker_config.load_worker_config` is the entry point. `profiles.py` and the modules that it imports define
the keys, and `settings.py` combines a profile with the pool's policy and a session's overrides.
"""
