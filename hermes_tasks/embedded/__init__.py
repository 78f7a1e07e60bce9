"""The embedded stack: a private Redis and its workers, which `Client.embedded` and `up` start.

The owner's `EmbeddedStack` starts a supervisor process, and the supervisor starts Redis and the services.
"""
