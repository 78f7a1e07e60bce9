"""Builds a bounded connection pool to one server, or to the master that Sentinel names.

This extends parts of redis-py that are not documented. tests/dependencies/test_redis_py.py checks them.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, LifoQueue
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from hermes_tasks.model.address import CONNECT_TIMEOUT, BrokerAddress
from hermes_tasks.model.errors import ConfigError

SENTINEL_POLL_INTERVAL = 0.5


@dataclass
class LastReply:
    """When the server last answered on any of a pool's connections, by the monotonic clock."""

    time: float = 0.0


class _FreeConnections(LifoQueue[Any]):
    """The pool's queue of free connections, on which a thread times out only if the server is silent.

    redis-py's own queue counts the timeout from when a thread starts to wait, so it would report many
    threads waiting for a healthy server as an outage.
    """

    def __init__(self, last_reply: LastReply, size: int) -> None:
        super().__init__(size)
        self._last_reply = last_reply
        self._first_in_line = threading.RLock()  # reentrant, because a signal handler may cancel a call

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not block or timeout is None:
            return super().get(block)
        began = time.monotonic()
        with self._first_in_line:
            while (left := max(began, self._last_reply.time) + timeout - time.monotonic()) > 0:
                with suppress(Empty):
                    return super().get(timeout=left)
            return super().get(block=False)


class _MasterPool(SentinelConnectionPool, redis.BlockingConnectionPool):
    """A connection pool to a Sentinel-managed master, which keeps asking Sentinel who the master is.

    redis-py asks only when it connects, and after a planned failover the old master answers for a while.
    """

    _polled_at = 0.0
    _poller: threading.Thread | None = None

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        now = time.monotonic()
        if now - self._polled_at >= SENTINEL_POLL_INTERVAL and not (self._poller and self._poller.is_alive()):
            # A thread asks, so that Sentinels that are down do not slow commands to a master that is up.
            poller = threading.Thread(target=self._poll_sentinel, name="hermes-tasks-sentinel", daemon=True)
            self._polled_at, self._poller = now, poller
            poller.start()
        return super().get_connection(*arguments, **options)  # type: ignore[no-untyped-call]

    def _poll_sentinel(self) -> None:
        with suppress(redis.RedisError, OSError):
            # If the master has changed, this closes the idle connections to the old one.
            self.get_master_address()  # type: ignore[no-untyped-call]


def make_pool(
    address: BrokerAddress, connections: int, reply_timeout: float, last_reply: LastReply, is_binary: bool
) -> Any:
    """Return a pool that blocks when all connections are in use. Raise `ConfigError` for a bad URL."""
    options: dict[str, Any] = {
        "max_connections": connections,
        "queue_class": partial(_FreeConnections, last_reply),
        "timeout": reply_timeout,
        "socket_connect_timeout": CONNECT_TIMEOUT,
        "socket_timeout": reply_timeout,
        "decode_responses": not is_binary,
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),  # a blind retry could repeat a write
    }
    try:
        if (sentinels := address.sentinels) is None:
            pool = redis.BlockingConnectionPool.from_url(address.url, **options)
        else:
            options |= parse_url(address.server_url)  # type: ignore[no-untyped-call]
            is_tls = options.pop("connection_class", None) is not None
            sentinel = Sentinel(sentinels.hosts, sentinel_kwargs=sentinels.options(options))
            pool = _MasterPool(sentinels.master, sentinel, ssl=is_tls, **options)  # type: ignore[no-untyped-call]
        pool.connection_class(**pool.connection_kwargs)  # this checks the options, and does not connect
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigError(f"The broker's URL has a bad option: {error}") from None
    return pool
