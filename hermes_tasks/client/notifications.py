"""How waiting threads are woken: one connection listens for all of a client's calls and sessions."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription


class Waiter:
    def __init__(self) -> None:
        self._payloads: SimpleQueue[str] = SimpleQueue()

    def notify(self, payload: str = "") -> None:
        self._payloads.put(payload)

    def wait(self, seconds: float) -> str:
        """Gives what came with the ring, if anything did."""
        with suppress(Empty):
            return self._payloads.get(timeout=max(0.0, seconds))
        return ""


class NotificationListener:
    def __init__(self, store: Store) -> None:
        self.channel = store.key("client", uuid.uuid4().hex)
        self.is_closed = False
        self._by_topic: dict[str, set[Waiter]] = {}
        self._lock = threading.Lock()
        self._subscription = Subscription(store, [self.channel], self._on_message, self._notify_all)

    @property
    def topics(self) -> int:
        """How many calls and sessions are being waited on."""
        return len(self._by_topic)

    @contextmanager
    def subscribe(self, topic: str, waiter: Waiter | None = None) -> Iterator[Waiter]:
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
        with self._lock:
            for listener in self._by_topic.values():
                for waiter in listener:
                    waiter.notify()
