"""A bounded pool of connections to one server, or to whichever one Sentinel says is the master."""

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

FOLLOW_SECONDS = 0.5


@dataclass
class LastReply:
    """When the server last answered on any of a pool's connections, by the monotonic clock."""

    time: float = 0.0


class _FreeConnections(LifoQueue[Any]):
    """The pool's queue. Threads wait in line, and time out only while the server answers nobody.

    redis-py's own queue would report a long line of threads as an outage.
    """

    def __init__(self, last_reply: LastReply, size: int) -> None:
        super().__init__(size)
        self._last_reply = last_reply
        self._first_in_line = threading.RLock()  # a signal handler may cancel a call

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not block or timeout is None:
            return super().get(block)
        asked_at = time.monotonic()
        with self._first_in_line:
            while (left := max(asked_at, self._last_reply.time) + timeout - time.monotonic()) > 0:
                with suppress(Empty):
                    return super().get(timeout=left)
            return super().get(block=False)


class _MasterPool(SentinelConnectionPool, redis.BlockingConnectionPool):
    """After a planned failover the old master still answers for a while, so this keeps asking Sentinel."""

    _asked_at = 0.0
    _asking: threading.Thread | None = None

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        now = time.monotonic()
        if now - self._asked_at >= FOLLOW_SECONDS and not (self._asking and self._asking.is_alive()):
            # In a thread, so that Sentinels that are down slow no call to a master that is up.
            asking = threading.Thread(target=self._follow, name="hermes-tasks-sentinel", daemon=True)
            self._asked_at, self._asking = now, asking
            asking.start()
        return super().get_connection(*arguments, **options)  # type: ignore[no-untyped-call]

    def _follow(self) -> None:
        with suppress(redis.RedisError, OSError):
            self.get_master_address()  # type: ignore[no-untyped-call]  # drops connections to any other


def make_pool(
    address: BrokerAddress, connections: int, reply_timeout: float, last_reply: LastReply, is_binary: bool
) -> Any:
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
        if (watchers := address.sentinels) is None:
            pool = redis.BlockingConnectionPool.from_url(address.url, **options)
        else:
            options |= parse_url(address.server_url)  # type: ignore[no-untyped-call]
            is_tls = options.pop("connection_class", None) is not None
            sentinel = Sentinel(watchers.hosts, sentinel_kwargs=watchers.options(options))
            pool = _MasterPool(watchers.master, sentinel, ssl=is_tls, **options)  # type: ignore[no-untyped-call]
        pool.connection_class(**pool.connection_kwargs)
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigError(f"The broker's URL has a bad option: {error}") from None
    return pool
