"""A byte channel that several threads can use."""

import threading
from collections.abc import Callable

from hermes_tasks.protocol.channels import PACKET_BYTES, WINDOW_BYTES, ByteChannel


class SharedChannel:
    """The reading and writing methods of a `ByteChannel`, under a lock.

    Whoever carries the channel's packets uses `state` while holding `changed`, and then notifies `changed`.
    """

    def __init__(
        self, changed: threading.Condition, on_use: Callable[[], object], window: int = WINDOW_BYTES
    ) -> None:
        """`on_use` is called, without the lock, whenever a packet may have become due."""
        self.state = ByteChannel(window)
        self.is_open = False
        """Whether the peer has opened its end."""
        self.has_ended = False
        """Whether packets have stopped for good."""
        self._changed = changed
        self._on_use = on_use

    @property
    def room(self) -> int:
        with self._changed:
            return self.state.room if self.is_open and not self.has_ended else 0

    @property
    def readable(self) -> int:
        return self.state.readable

    @property
    def at_eof(self) -> bool:
        with self._changed:
            return self.state.at_eof

    def write(self, data: bytes) -> None:
        with self._changed:
            self.state.write(data)
        self._on_use()

    def write_eof(self) -> None:
        with self._changed:
            self.state.write_eof()
        self._on_use()

    def read(self, limit: int = PACKET_BYTES) -> bytes:
        with self._changed:
            data = self.state.read(limit)
        if data:
            self._on_use()
        return data

    def wait_for_room(self) -> bool:
        """Block until there is room to write. Return False if the channel has ended instead."""
        with self._changed:
            self._changed.wait_for(lambda: self.room or self.has_ended)
            return not self.has_ended
