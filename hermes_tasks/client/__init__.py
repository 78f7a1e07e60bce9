"""The client library, with which a gateway opens sessions, submits calls and waits for their results.

The public API is `Client`, `Session` and `Call` (client.py, session.py, call.py) and their asyncio versions
(aio.py). Both versions of a session or a call are thin wrappers around one implementation, `SessionCore` or
`CallCore`. concurrency.py explains how the same coroutines serve blocking and asyncio callers.

The client talks only to Redis, through `hermes_tasks.store`. A call takes this path:

1. `Session.submit` calls `SessionCore.submit`, which encodes the arguments into a `NewCall`.
2. `Submitter.send` passes that to `store.calls.submit`, whose Lua script stores the call's record and queues
   its Celery message. A worker takes over from here.
3. `Call.result` runs `CallCore.wait_for_result`. Through `EventPoller.follow`, that reads the call's state
   with `store.events.read_result`, which also registers this client's pub/sub channel with the call.
4. The script that finishes the call publishes on that channel. `NotificationListener` receives the message
   and wakes the `Waiter` on which `follow` sleeps.

`Session.call` combines these steps in `SessionCore.call`. It registers the channel in step 2, so a quick call
needs only one round trip to Redis.

Code outside this package uses the public API, and internal.py for the few things that the API lacks.
"""
