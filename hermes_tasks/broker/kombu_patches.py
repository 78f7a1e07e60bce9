"""Patches the connection on which a worker receives tasks, where kombu has no setting for what we need."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from redis.exceptions import OutOfMemoryError


def patch_connection(connection: Any) -> Any:
    # A worker would otherwise sleep for up to 30 s after Redis is back.
    connection.ensure_connection = partial(
        connection.ensure_connection, interval_start=0.25, interval_step=0.25, interval_max=2
    )
    connection.transport.Channel = _patch_channel(connection.transport.Channel)
    connection.info = partial(_hide_transport_options, connection.info)
    return connection


def _hide_transport_options(info: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Remove the transport's options, which have the Sentinels' password, from what `inspect stats` shows."""
    return {**info(), "transport_options": {}}


@cache
def _patch_channel(channel: Any) -> type:
    class Channel(channel):  # type: ignore[misc]
        """Ignores two steps of declaring the control queue that a full Redis refuses. Neither is needed."""

        # Do not put unacknowledged messages back when the channel closes: the Lua scripts resend lost ones.
        # If Redis is unavailable at that moment, kombu would dump the messages to a temporary file.
        do_restore = False

        def _queue_bind(self, *binding: str) -> None:
            with suppress(OutOfMemoryError):
                super()._queue_bind(*binding)

        def _size(self, queue: str) -> int:
            with suppress(OutOfMemoryError):
                return int(super()._size(queue))
            return 0

    return Channel
