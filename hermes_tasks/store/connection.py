"""Connects to Redis, runs the Lua scripts, and turns redis-py's errors into this package's."""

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
from hermes_tasks.store.scripts import CAUGHT_ERRORS_MARKER, Script, add_file_names, load_script

DEFAULT_CONNECTIONS = 16
RETRY_INTERVAL = 0.25
_MAX_JOINED_BYTES = 64 * 1024
SUITABLE_BROKERS = (
    "Use a plain Redis 7 or later, or Valkey. docs/fleet.md lists the services that cannot serve."
)
# redis-py strips the code from an error for which it has a class, so outages are recognised in two ways.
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
_PERMISSION_REPLY = re.compile(r"ACL failure|The user executing the script")
_CAUGHT_ERRORS_MARKERS = (CAUGHT_ERRORS_MARKER, CAUGHT_ERRORS_MARKER.encode())
T = TypeVar("T")
logger = logging.getLogger(__name__)
_log_throttle = Throttle()


class UnansweredError(BrokerUnavailableError):
    """A script was sent and no reply came, so it may have run, or may still run."""


class UnsuitableBrokerError(BrokerUnavailableError, StoreError):
    """The server answers, but lacks something that the scripts need. Waiting will not help."""


class ForbiddenError(BrokerUnavailableError, StoreError):
    """The Redis user may run scripts, but not one of the commands in this script."""


class ClockSample(NamedTuple):
    """The broker's epoch and time in a recent reply, and when that reply arrived by the monotonic clock."""

    epoch: str = ""
    milliseconds: int = 0
    seen_at: float = 0

    def server_time_in(self, seconds: float) -> int:
        """Return a lower bound for the broker's time, in milliseconds, this many seconds from now."""
        return self.milliseconds + int((time.monotonic() - self.seen_at + seconds) * 1000)


class Store:
    """A connection pool to the broker, for one namespace. Any thread may use it.

    The other modules of this package take a `Store` and run their scripts and commands through it. With
    `is_binary`, the strings in every reply are bytes.
    """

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
        timeout = TIMINGS.reply_timeout if reply_timeout is None else reply_timeout
        self._pool = make_pool(address, connections, timeout, self._last_reply, is_binary)
        self._redis = redis.Redis.from_pool(self._pool)

    def key(self, *parts: str) -> str:
        return ":".join((self.address.namespace, *parts))

    @contextmanager
    def commands(self, script: str | None = None) -> Iterator[Any]:
        """Yield the redis-py client, and translate the errors that it raises. Log each `StoreError`."""
        try:
            yield self._redis
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ResponseError):
                self._last_reply.time = time.monotonic()
            translated = _translate_error(error, self.address, script)
            if isinstance(translated, StoreError):
                log_store_error(str(translated))
            raise translated from error
        self._last_reply.time = time.monotonic()

    def run(self, script: str, /, *, is_binary: bool = False, **arguments: Any) -> Any:
        """Run `lua/scripts/<script>.lua` with the arguments that its header declares, and return its reply.

        With `is_binary`, the strings in the reply are bytes.
        """
        loaded = load_script(script, False)
        argv = (self.address.namespace, *loaded.order_arguments(arguments))
        with self.commands(script):
            # Connecting is a step of its own, because a failure there proves that nothing was sent.
            connection = self._pool.get_connection()
            try:
                try:
                    reply = _evaluate(connection, loaded, argv, is_binary)
                except redis.exceptions.OutOfMemoryError:
                    reply = _evaluate(connection, load_script(script, True), argv, is_binary)
            except (redis.ConnectionError, redis.TimeoutError, OSError) as error:
                raise UnansweredError(_describe_outage(error, self.address)) from error
            finally:
                self._pool.release(connection)
        return self._log_caught_errors(script, reply)

    def publish(self, channel: str, header: bytes, body: bytes | bytearray) -> int:
        """Publish a header and a body as one message, and return the number of subscribers that got it.

        redis-py's own method would copy a large body three times, which costs more than sending it.
        """
        name = channel.encode()
        start = b"*3\r\n$7\r\nPUBLISH\r\n$%d\r\n%b\r\n$%d\r\n" % (len(name), name, len(header) + len(body))
        parts = [start + header, body, b"\r\n"]
        with self.commands():
            connection = self._pool.get_connection()
            try:
                connection.send_packed_command(parts if len(body) > _MAX_JOINED_BYTES else [b"".join(parts)])
                return int(connection.read_response())
            except BaseException:
                connection.disconnect()  # otherwise the connection's next user could read this reply
                raise
            finally:
                self._pool.release(connection)

    def record_clock(self, epoch: str, milliseconds: int) -> None:
        self.clock_sample = ClockSample(epoch, milliseconds, time.monotonic())

    def ping(self) -> None:
        with self.commands() as commands:
            commands.ping()

    def close(self) -> None:
        self._redis.close()

    def _log_caught_errors(self, script: str, reply: Any) -> Any:
        """Log any errors that a script has caught and sent along, and return the script's own reply."""
        if not (isinstance(reply, list) and reply and reply[0] in _CAUGHT_ERRORS_MARKERS):
            return reply
        _, messages, own_reply = reply
        for message in messages:
            text = message if isinstance(message, str) else message.decode(errors="replace")
            cause = add_file_names(script, text)
            log_store_error(f"A step of the script {script} failed in the broker at {self.address}: {cause}")
        return own_reply


def _translate_error(error: Exception, address: BrokerAddress, script: str | None = None) -> HermesTasksError:
    """Return this package's error for one of redis-py's.

    A plain `BrokerUnavailableError` is worth retrying. A `StoreError` is not.
    """
    reply = str(error)
    if isinstance(error, redis.exceptions.OutOfMemoryError):
        return BrokerUnavailableError(
            f"The broker at {address} is full, and takes no new work until results expire "
            "or its maxmemory is raised."
        )
    if newer := re.match(r"NEWER (\S+) (\d+)", reply):
        return NewerFormatError(f"The record {newer[1]}", int(newer[2]))
    if missing_feature := _describe_missing_feature(reply):
        return UnsuitableBrokerError(
            f"The server at {address} cannot serve as a broker: {missing_feature}. {SUITABLE_BROKERS}"
        )
    if isinstance(error, _OUTAGE_CLASSES) or _OUTAGE_REPLY.match(reply):
        return BrokerUnavailableError(_describe_outage(error, address))
    if _FROM_A_SCRIPT.search(reply):
        if isinstance(error, redis.exceptions.NoPermissionError) or _PERMISSION_REPLY.match(reply):
            return ForbiddenError(_describe_outage(error, address))
    elif not ("WRONGTYPE" in reply or isinstance(error, redis.DataError)):
        return BrokerUnavailableError(_describe_outage(error, address))  # the server refuses to work
    if script is None:
        return StoreError(f"A command failed in the broker at {address}: {reply}")
    return StoreError(
        f"The script {script} failed in the broker at {address}: {add_file_names(script, reply)}"
    )


def _describe_outage(error: Exception, address: BrokerAddress) -> str:
    return f"The broker at {address} is unavailable: {str(error).partition(' script: ')[0]}"


def _describe_missing_feature(reply: str) -> str | None:
    if reply.startswith("UNSUITABLE "):
        return reply.removeprefix("UNSUITABLE ").partition(" script: ")[0]
    if "without any input keys" in reply:  # ElastiCache Serverless
        return "it refuses scripts that do not declare their keys"
    if unknown := re.match(r"unknown command ['`](\w+)", reply):
        return f"it does not have the command {unknown[1].upper()}"
    return None


def log_store_error(message: str) -> None:
    """Log an error, but the same one at most once a minute, since a damaged record fails at every poll."""
    if _log_throttle.allows(message):
        logger.error("%s", escape_unprintable(shorten(message, 1000)))


def _evaluate(connection: Any, script: Script, argv: tuple[Any, ...], is_binary: bool) -> Any:
    """Run a script by its digest, or send its source if Redis does not have it. It declares no keys."""
    try:
        return _send_command(connection, is_binary, "EVALSHA", script.digest, 0, *argv)
    except redis.exceptions.NoScriptError:
        return _send_command(connection, is_binary, "EVAL", script.source, 0, *argv)


def _send_command(connection: Any, is_binary: bool, *command: str | bytes | int) -> Any:
    try:
        connection.send_command(*command)
        return connection.read_response(disable_decoding=is_binary)
    except redis.ResponseError:
        raise
    except BaseException:
        connection.disconnect()  # otherwise the connection's next user would read this command's reply
        raise


def is_valid_id(text: str) -> bool:
    """Return whether an id from a caller can be part of a key without naming a key of another kind."""
    return text.isascii() and ":" not in text


def make_digest(*parts: str) -> str:
    """Return a digest of any strings, which is safe to use in a key or a path."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass")
        digest.update(b"%d:" % len(data) + data)
    return digest.hexdigest()[:32]


def retry_while_unavailable(
    step: Callable[[], T], is_wanted: Callable[[], object] = lambda: True, seconds: float | None = None
) -> T:
    """Call `step` until the broker answers, and return its result. The step must be safe to repeat.

    Raise the step's error after `seconds`, or as soon as `is_wanted` returns false.
    """
    give_up_at = time.monotonic() + (TIMINGS.outage_timeout if seconds is None else seconds)
    while True:
        try:
            return step()
        except BrokerUnavailableError as error:
            if isinstance(error, StoreError) or time.monotonic() >= give_up_at or not is_wanted():
                raise
            time.sleep(RETRY_INTERVAL)
