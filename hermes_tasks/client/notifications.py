"""Wakes waiting threads and tasks when Redis publishes a notification for their client."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription


class Waiter:
    """A queue of notifications on which one caller sleeps."""

    def __init__(self) -> None:
        self._payloads: SimpleQueue[str] = SimpleQueue()

    def notify(self, payload: str = "") -> None:
        self._payloads.put(payload)

    def wait(self, seconds: float) -> str:
        """Sleep until the next notification. Return its payload, or "" if there is none or on timeout."""
        with suppress(Empty):
            return self._payloads.get(timeout=max(0.0, seconds))
        return ""


class NotificationListener:
    """Receives all of a client's notifications on one pub/sub channel, and passes each to its waiters.

    A message is a topic, optionally followed by a space and a payload. The topic says what has changed, such
    as one call's result. The payload, if any, is a small result or the id of a gateway call.
    """

    def __init__(self, store: Store) -> None:
        self.channel = store.key("client", uuid.uuid4().hex)
        self.is_closed = False
        self._by_topic: dict[str, set[Waiter]] = {}
        self._lock = threading.Lock()
        self._subscription = Subscription(store, [self.channel], self._on_message, self._notify_all)

    @property
    def topic_count(self) -> int:
        """How many topics have a waiter."""
        return len(self._by_topic)

    @contextmanager
    def subscribe(self, topic: str, waiter: Waiter | None = None) -> Iterator[Waiter]:
        """Pass the notifications about `topic` to a waiter during the block. This sends nothing to Redis."""
        waiter = waiter or Waiter()
        with self._lock:
            self._by_topic.setdefault(topic, set()).add(waiter)
        try:
            yield waiter
        finally:
            with self._lock:
                self._by_topic[topic].remove(waiter)
                if not self._by_topic[topic]:
                    del self._by_topic[topic]

    def close(self) -> None:
        self.is_closed = True
        self._subscription.close()
        self._notify_all()

    def _on_message(self, message: str) -> None:
        topic, _, payload = message.partition(" ")
        with self._lock:
            for waiter in self._by_topic.get(topic, ()):
                waiter.notify(payload)

    def _notify_all(self) -> None:
        """Wake every waiter, because messages may have been missed or the listener has closed."""
        with self._lock:
            for waiters in self._by_topic.values():
                for waiter in waiters:
                    waiter.notify()
