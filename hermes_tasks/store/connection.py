"""The connection to Redis, and running the scripts in `lua/`."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import redis

from hermes_tasks.common.text import escape_unprintable, shorten
from hermes_tasks.common.throttle import Throttle
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError, StoreError
from hermes_tasks.model.formats import NewerFormatError
from hermes_tasks.store.connection_pool import LastReply, make_pool
from hermes_tasks.store.scripts import CAUGHT, add_file_names, load_script

DEFAULT_CONNECTIONS = 16
RETRY_INTERVAL = 0.25
SUITABLE_BROKERS = (
    "Use a plain Redis 7 or later, or Valkey. docs/fleet.md lists the services that cannot serve."
)
# redis-py takes the code off the errors for which it has a class.
_OUTAGE_CLASSES = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.exceptions.ClusterDownError,
    redis.exceptions.TryAgainError,
    OSError,
)
_OUTAGE_REPLY = re.compile(r"(MISCONF|NOREPLICAS|BUSY|MASTERDOWN|LOADING|Script killed)\b")
_FROM_A_SCRIPT = re.compile(r" script: \w+, on @|^Error (compiling|running) script|^user_script:")
_NO_RIGHT = re.compile(r"ACL failure|The user executing the script")
T = TypeVar("T")
logger = logging.getLogger(__name__)
_logged = Throttle()


class UnansweredError(BrokerUnavailableError):
    """A script was sent and no reply came, so it may have run, or may yet."""


class UnsuitableBrokerError(BrokerUnavailableError, StoreError):
    """The server answers, but lacks something that the scripts need. Waiting will not help."""


class ForbiddenError(BrokerUnavailableError, StoreError):
    """The user may run scripts, and may not run a command in this one."""


class ClockSample(NamedTuple):
    """The broker as a reply showed it."""

    epoch: str = ""
    milliseconds: int = 0
    seen_at: float = 0

    def server_time_in(self, seconds: float) -> int:
        """No later than what the broker's clock will then say."""
        return self.milliseconds + int((time.monotonic() - self.seen_at + seconds) * 1000)


class Store:
    def __init__(
        self,
        address: BrokerAddress,
        connections: int = DEFAULT_CONNECTIONS,
        reply_timeout: float | None = None,
        *,
        is_binary: bool = False,
    ) -> None:
        self.address = address
        self.clock_sample = ClockSample()
        self._last_reply = LastReply()
        timeout = reply_timeout or TIMINGS.reply_timeout
        self._pool = make_pool(address, connections, timeout, self._last_reply, is_binary)
        self._redis = redis.Redis.from_pool(self._pool)

    def key(self, *parts: str) -> str:
        return ":".join((self.address.namespace, *parts))

    @contextmanager
    def commands(self, script: str | None = None) -> Iterator[Any]:
        """The Redis client, whose errors become ours. A `StoreError` is logged too."""
        try:
            yield self._redis
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ResponseError):
                self._last_reply.time = time.monotonic()
            ours = _translated(error, self.address, script)
            if isinstance(ours, StoreError):
                log_store_error(str(ours))
            raise ours from error
        self._last_reply.time = time.monotonic()

    def run(self, script: str, *arguments: str | bytes | int, is_binary: bool = False) -> Any:
        """With `is_binary`, the strings in the reply are bytes."""
        given = (0, self.address.namespace, *arguments)
        with self.commands(script):
            # Taken by hand, because a failure to connect proves that nothing was sent.
            connection = self._pool.get_connection()
            try:
                try:
                    reply = _evaluate(connection, load_script(script, False), given, is_binary)
                except redis.exceptions.OutOfMemoryError:
                    reply = _evaluate(connection, load_script(script, True), given, is_binary)
            except (redis.ConnectionError, redis.TimeoutError, OSError) as error:
                raise UnansweredError(_unavailable(error, self.address)) from error
            finally:
                self._pool.release(connection)
        return self._without_caught_errors(script, reply)

    def record_clock(self, epoch: str, milliseconds: int) -> None:
        self.clock_sample = ClockSample(epoch, milliseconds, time.monotonic())

    def ping(self) -> None:
        with self.commands() as commands:
            commands.ping()

    def close(self) -> None:
        self._redis.close()

    def _without_caught_errors(self, script: str, reply: Any) -> Any:
        """Logs the errors that a script has caught and sent along with its reply."""
        if not (isinstance(reply, list) and reply and reply[0] in (CAUGHT, CAUGHT.encode())):
            return reply
        for message in reply[1]:
            cause = add_file_names(
                script, message if isinstance(message, str) else message.decode(errors="replace")
            )
            log_store_error(f"A step of the script {script} failed in the broker at {self.address}: {cause}")
        return reply[2]


def _translated(error: Exception, address: BrokerAddress, script: str | None = None) -> HermesTasksError:
    """Returns this package's error for one of redis-py's."""
    reply = str(error)
    if isinstance(error, redis.exceptions.OutOfMemoryError):
        return BrokerUnavailableError(
            f"The broker at {address} is full, and takes no new work until results expire "
            "or its maxmemory is raised."
        )
    if newer := re.match(r"NEWER (\S+) (\d+)", reply):
        return NewerFormatError(f"The record {newer[1]}", int(newer[2]))
    if lack := _what_it_lacks(reply):
        return UnsuitableBrokerError(
            f"The server at {address} cannot serve as a broker: {lack}. {SUITABLE_BROKERS}"
        )
    if isinstance(error, _OUTAGE_CLASSES) or _OUTAGE_REPLY.match(reply):
        return BrokerUnavailableError(_unavailable(error, address))
    if _FROM_A_SCRIPT.search(reply):
        if isinstance(error, redis.exceptions.NoPermissionError) or _NO_RIGHT.match(reply):
            return ForbiddenError(_unavailable(error, address))
    elif not ("WRONGTYPE" in reply or isinstance(error, redis.DataError)):
        return BrokerUnavailableError(_unavailable(error, address))  # the server refuses to work
    if script is None:
        return StoreError(f"A command failed in the broker at {address}: {reply}")
    return StoreError(
        f"The script {script} failed in the broker at {address}: {add_file_names(script, reply)}"
    )


def _unavailable(error: Exception, address: BrokerAddress) -> str:
    return f"The broker at {address} is unavailable: {str(error).partition(' script: ')[0]}"


def _what_it_lacks(reply: str) -> str | None:
    if reply.startswith("UNSUITABLE "):
        return reply.removeprefix("UNSUITABLE ").partition(" script: ")[0]
    if "without any input keys" in reply:  # ElastiCache Serverless
        return "it refuses scripts that do not declare their keys"
    if unknown := re.match(r"unknown command ['`](\w+)", reply):
        return f"it does not have the command {unknown[1].upper()}"
    return None


def log_store_error(message: str) -> None:
    """Logs each message at most once a minute, since a damaged record fails at every look."""
    if _logged.allows(message):
        logger.error("%s", escape_unprintable(shorten(message, 1000)))


def _evaluate(
    connection: Any, script: tuple[str, str], given: tuple[str | bytes | int, ...], is_binary: bool
) -> Any:
    digest, source = script
    try:
        return _ask(connection, is_binary, "EVALSHA", digest, *given)
    except redis.exceptions.NoScriptError:
        return _ask(connection, is_binary, "EVAL", source, *given)


def _ask(connection: Any, is_binary: bool, *command: str | bytes | int) -> Any:
    try:
        connection.send_command(*command)
        return connection.read_response(disable_decoding=is_binary)
    except redis.ResponseError:
        raise
    except BaseException:
        connection.disconnect()  # or the next to use it would read this reply
        raise


def is_valid_id(text: str) -> bool:
    """Whether it can stand in a key without reaching another."""
    return text.isascii() and ":" not in text


def make_digest(*parts: str) -> str:
    """A fixed-length name for any texts, so that none of them can reach into a key or a path."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass")
        digest.update(b"%d:" % len(data) + data)
    return digest.hexdigest()[:32]


def retry_while_unavailable(
    step: Callable[[], T], is_wanted: Callable[[], object] = lambda: True, seconds: float | None = None
) -> T:
    """Only for a step that is safe to repeat. Raises its error after `seconds`, or once it is not wanted."""
    give_up_at = time.monotonic() + (seconds or TIMINGS.outage_timeout)
    while True:
        try:
            return step()
        except BrokerUnavailableError as error:
            if isinstance(error, StoreError) or time.monotonic() >= give_up_at or not is_wanted():
                raise
            time.sleep(RETRY_INTERVAL)
