"""Changes to the connection on which a worker gets its tasks, for which kombu has no setting."""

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
    connection.transport.Channel = _steady(connection.transport.Channel)
    connection.info = partial(_without_options, connection.info)
    return connection


def _without_options(info: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`inspect stats` shows this, and the Sentinels' password is among the transport's options."""
    return {**info(), "transport_options": {}}


@cache
def _steady(channel: Any) -> type:
    class Channel(channel):  # type: ignore[misc]
        """A full Redis refuses two steps of declaring the control queue, and a worker needs neither."""

        class QoS(channel.QoS):  # type: ignore[misc]
            # A sweep sends a lost message again. When kombu cannot, it leaves a dump in a temporary file.
            restore_at_shutdown = False

        def _queue_bind(self, *binding: str) -> None:
            with suppress(OutOfMemoryError):
                super()._queue_bind(*binding)

        def _size(self, queue: str) -> int:
            with suppress(OutOfMemoryError):
                return int(super()._size(queue))
            return 0

    return Channel
