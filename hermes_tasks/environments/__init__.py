"""Environments on the worker's side: starting and ending them, and talking to the guest inside each.

An environment is the container, sandbox or remote process in which a session's commands run. A tool's request
takes this path:

1. `EnvironmentManager.on_demand` (`manager.py`) gets the session's `Environment`, and starts it if necessary.
2. `Environment.request` (`environment.py`) passes the request to the environment's `GuestConnection`.
3. `GuestConnection.request` (`guest_connection.py`) opens a channel and writes the request to the stream.
4. The guest (`hermes_tasks/guest/`) handles the request and sends messages back on the same channel.
5. The connection's reader thread puts them in the channel's `Inbox` (`inbox.py`).
6. The call's thread reads the inbox, and validates the final message with a model from `replies.py`.

`services.py` builds the objects that manage environments, and shows which of them uses which.
"""
