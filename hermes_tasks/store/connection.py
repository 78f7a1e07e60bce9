"""The connection to Redis, and running the scripts in `lua/`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError

CONNECTIONS = 16
CONNECT_SECONDS = 2
REPLY_SECONDS = 5
RETRY_SECONDS = 0.25


class Store:
    def __init__(self, address: BrokerAddress) -> None:
        self.address = address
        try:
            pool = redis.BlockingConnectionPool.from_url(
                address.url,
                max_connections=CONNECTIONS,
                timeout=REPLY_SECONDS,
                socket_connect_timeout=CONNECT_SECONDS,
                socket_timeout=REPLY_SECONDS,
                decode_responses=True,
                protocol=2,
                retry=Retry(NoBackoff(), 0),  # a blind retry could repeat a write
            )
            pool.connection_class(**pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise ConfigError(f"The broker's URL has a bad option: {error}") from None
        self._redis = redis.Redis.from_pool(pool)

    def key(self, *parts: str) -> str:
        return ":".join((self.address.namespace, *parts))

    @contextmanager
    def commands(self) -> Iterator[Any]:
        """The Redis client, whose errors become `BrokerUnavailableError`."""
        try:
            yield self._redis
        except (redis.RedisError, OSError) as error:
            raise BrokerUnavailableError(f"The broker at {self.address} is unavailable: {error}") from error

    def run(self, script: str, *arguments: str | int) -> Any:
        digest, source = _script(script)
        with self.commands() as commands:
            try:
                return commands.evalsha(digest, 0, self.address.namespace, *arguments)
            except redis.exceptions.NoScriptError:
                return commands.eval(source, 0, self.address.namespace, *arguments)

    def ping(self) -> None:
        with self.commands() as commands:
            commands.ping()

    def close(self) -> None:
        self._redis.close()


def digest_of(*parts: str) -> str:
    """A fixed-length name for any texts, so that none of them can reach into a key or a path."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass")
        digest.update(b"%d:" % len(data) + data)
    return digest.hexdigest()[:32]


@cache
def _script(name: str) -> tuple[str, str]:
    """A script's SHA-1 and its source: `common.lua`, the files that its first line names, then itself."""

    def read(part: str) -> str:
        return (files(__package__) / "lua" / f"{part}.lua").read_text(encoding="utf-8")

    body = read(name)
    uses = body.partition("\n")[0].partition("-- uses:")[2].split()
    source = "\n".join([*map(read, ["common", *uses]), body])
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source
