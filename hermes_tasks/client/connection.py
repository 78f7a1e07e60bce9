"""A client's connections to its broker."""

import os
import threading
import weakref
from typing import TYPE_CHECKING

from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.connection import Store
from hermes_tasks.store.mailbox import LinkTable

if TYPE_CHECKING:
    from hermes_tasks.embedded.stack import EmbeddedStack

MAX_CONNECTIONS = 5


class BrokerConnection:
    """Owns a client's store, its pub/sub listener and any embedded broker, and closes them together."""

    def __init__(self, address: BrokerAddress) -> None:
        self.embedded: EmbeddedStack | None = None
        """The private broker, if any. This reference keeps it running while any session or call is in use."""
        self.is_closed = False
        self._store = Store(address, MAX_CONNECTIONS)
        self._lock = threading.Lock()
        self._listener: tuple[int, NotificationListener] | None = None
        """The id of the process that started the listener, and the listener."""
        self._links: tuple[int, LinkTable] | None = None

    @property
    def store(self) -> Store:
        if self.is_closed:
            raise HermesTasksError("The client is closed.")
        return self._store

    @property
    def listener(self) -> NotificationListener:
        """This process's listener. It starts on first use, and again after a fork, which ends its thread."""
        with self._lock:
            if self._listener is None or self._listener[0] != os.getpid():
                self._listener = (os.getpid(), NotificationListener(self.store))
                weakref.finalize(self, _close_if_owned, *self._listener).atexit = False
            return self._listener[1]

    @property
    def links(self) -> LinkTable:
        """This process's links, which carry byte channels. They start as the listener does."""
        with self._lock:
            if self._links is None or self._links[0] != os.getpid():
                self._links = (os.getpid(), LinkTable(self.store.address))
                weakref.finalize(self, _close_if_owned, *self._links).atexit = False
            return self._links[1]

    def close(self) -> None:
        self.is_closed = True
        for owned in (self._listener, self._links):
            if owned is not None:
                _close_if_owned(*owned)
        self._store.close()
        if self.embedded is not None:
            self.embedded.close()


def _close_if_owned(owner_pid: int, listener: NotificationListener | LinkTable) -> None:
    if owner_pid == os.getpid():  # a forked child shares the socket, and must not shut it down
        listener.close()
