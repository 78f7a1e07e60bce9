"""The Daytona backend: a sandbox for each environment, and a volume for each persistent workspace.

A Daytona sandbox does not stop when its first process exits. It gets a short time to live instead, which is
renewed for as long as a worker is connected.
"""

import base64
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import daytona
from daytona import v2

from hermes_tasks.backends.base import ID_PATTERN, NEEDS_PYTHON, BackendContext, BackendError, Spec
from hermes_tasks.backends.bundle import CONTAINER_WORKSPACE
from hermes_tasks.backends.container import LABEL_PREFIX, ContainerBackend, report_if_slow, workspace_names
from hermes_tasks.backends.daytona_retries import retry_read, retry_write
from hermes_tasks.backends.remote import Duplex, ProxyExitedError
from hermes_tasks.config.terminal import Terminal

PLACE_TIMEOUT = 5
IMAGE_BUILD_TIMEOUT = 900
START_TIMEOUT = 300
REMOVAL_TIMEOUT = 600  # it includes writing the volume back
RENEWAL_INTERVAL: float = 30
SEARCH_DELAY: float = 5
"""A sandbox counts as gone only if a search has not found it for this long."""
_ENDED_STATES = ("stopping", "stopped", "destroying", "destroyed", "error")
_CREDENTIALS = ("DAYTONA_API_KEY", "DAYTONA_JWT_TOKEN")
logger = logging.getLogger(__name__)


@cache
def _client() -> daytona.DaytonaV2Client:
    # Each environment's log stream keeps a connection, so a full pool would block every write. Connections
    # are made on demand, and `limits.environments` bounds their number.
    return daytona.Daytona(daytona.DaytonaConfig(connection_pool_maxsize=sys.maxsize)).v2


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn the SDK's errors into `BackendError`, with the credentials removed from their text."""
    try:
        yield
    except daytona.DaytonaAuthenticationError:
        raise BackendError(
            "Daytona's credentials are missing or refused. Check DAYTONA_API_KEY on the worker"
        ) from None
    except BackendError:
        raise
    except (daytona.DaytonaConnectionError, v2.ClientTimeoutError):
        raise BackendError("Daytona cannot be reached, or did not answer in time") from None
    except Exception as error:  # the SDK lets the errors of its own libraries through
        message = str(error)
        for secret in filter(None, (os.environ.get(name, "").strip() for name in _CREDENTIALS)):
            message = message.replace(secret, "***")
        message = f"Daytona failed with {type(error).__name__}: {message[:500]}"
        if isinstance(error, v2.ProcessStartFailedError):
            raise ProxyExitedError(f"{NEEDS_PYTHON}. {message}") from None
        raise BackendError(message) from None


class DaytonaBackend(ContainerBackend):
    """Runs each environment in a Daytona sandbox."""

    def __init__(self, context: BackendContext, terminal: Terminal) -> None:
        super().__init__(context, terminal)
        self._sandbox_ids: dict[str, str] = {}
        """By environment id. They are kept because a search does not find a very new sandbox."""

    def place(self) -> str:
        """Identify the Daytona project, whose id is the same for all of its API keys."""
        with (
            _translate_errors(),
            daytona.Daytona(daytona.DaytonaConfig(request_timeout=PLACE_TIMEOUT)) as short_lived,
        ):
            client = short_lived.v2
            if os.environ.get("DAYTONA_JWT_TOKEN", "").strip():
                return f"daytona {os.environ['DAYTONA_PROJECT_ID'].strip()}"
            key = retry_read(client.current_api_key, attempts=2)
        return f"daytona {key.project_id}"

    def start(self, spec: Spec, argv: list[str]) -> None:
        image = self.terminal.daytona_image
        with report_if_slow(spec, f"Starting a Daytona sandbox from {image}"), _translate_errors():
            create = partial(
                _client().create_from_build,
                v2.ImageBuilder.from_registry(image),
                name=f"hermes-tasks-{spec.id}",
                labels=self.labels(spec),
                resources=_resources(self.terminal),
                volumes=[self._mount(spec.workspace)] if self.persistent else None,
                persistent=False,  # the volume keeps the files, also for a sandbox with other settings
                user="root",
                lifecycle_policy={
                    "timeout_seconds": self._sandbox_ttl,
                    "on_timeout": "delete",
                    "idle_expiry_seconds": v2.DISABLED,  # the default would stop a silent command
                },
                network_policy=None if self.terminal.has_network else {"block_all": True},
                build_timeout=IMAGE_BUILD_TIMEOUT,
                create_timeout_seconds=START_TIMEOUT,
            )
            sandbox = retry_write(create)
            self._sandbox_ids[spec.id] = sandbox.id
            if sandbox.state != "started":
                sandbox.wait(until="started", timeout=START_TIMEOUT)
            retry_write(lambda: sandbox.process.start(argv=argv, cwd="/", keep_logs="none"))

    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        with _translate_errors():
            if (sandbox := self._find_live(environment)) is None:
                return None
            try:
                process = retry_write(lambda: sandbox.process.start(argv=argv, cwd="/", stdin="open"))
            except (daytona.DaytonaNotFoundError, v2.SandboxNotRunningError):
                # These come from a proxy in front of the sandbox, so ask the service itself.
                if self._find_live(environment) is None:
                    return None
                raise ProxyExitedError("Its sandbox is not accepting commands") from None
            seconds = self._sandbox_ttl
            return _DaytonaProcess(process, lambda: sandbox.update_lifecycle_policy(timeout_seconds=seconds))

    def destroy(self, environment: str) -> None:
        with _translate_errors(), suppress(daytona.DaytonaNotFoundError):
            sandbox = self._find(environment)
            if sandbox is not None and sandbox.state == "destroying":
                sandbox.wait(until="destroyed", timeout=REMOVAL_TIMEOUT)
            elif sandbox is not None and sandbox.state != "destroyed":
                retry_write(lambda: sandbox.delete(timeout=REMOVAL_TIMEOUT))
        self._sandbox_ids.pop(environment, None)

    def environments(self) -> list[str]:
        with _translate_errors():
            found = [it for it in self._search() if it.state not in ("destroying", "destroyed")]
        return list(
            filter(
                ID_PATTERN.fullmatch,
                ((it.labels or {}).get(f"{LABEL_PREFIX}.environment", "") for it in found),
            )
        )

    def workspaces(self) -> list[str]:
        prefix = self._volume_name("")
        with _translate_errors():
            names = [it.name for it in _client().volumes.iter() if it.status not in ("deleting", "deleted")]
        return workspace_names(names, prefix)

    def remove_workspace(self, workspace: str) -> None:
        with _translate_errors(), suppress(daytona.DaytonaNotFoundError):
            retry_write(lambda: _client().volumes.delete(self._volume_name(workspace)))

    @property
    def _sandbox_ttl(self) -> int:
        """The time that a guest waits for another worker, plus enough for two renewals to fail."""
        linger = min(self.terminal.lifetime_seconds, self.terminal.max_age_seconds)
        return math.ceil(linger + 3 * RENEWAL_INTERVAL)

    def _volume_name(self, workspace: str) -> str:
        return f"hermes-tasks-{self.context.namespace}-{workspace}"

    def _mount(self, workspace: str) -> v2.VolumeMount:
        volume = retry_read(lambda: _client().volumes.get(self._volume_name(workspace), create=True))
        return v2.VolumeMount(volume_id=volume.id, mount_path=CONTAINER_WORKSPACE)

    def _search(self, **labels: str) -> Iterator[v2.Sandbox]:
        """Find this namespace's sandboxes by label. The SDK itself tries each page three times."""
        labels["namespace"] = self.context.namespace
        return _client().search_iter(
            labels={f"{LABEL_PREFIX}.{name}": value for name, value in labels.items()}
        )

    def _find_live(self, environment: str) -> v2.Sandbox | None:
        """Return the environment's sandbox unless it has ended. Another worker may have just started it."""
        deadline = time.monotonic() + SEARCH_DELAY
        try:
            while (sandbox := self._find(environment)) is None and time.monotonic() < deadline:
                time.sleep(SEARCH_DELAY / 5)
        except daytona.DaytonaNotFoundError:
            return None
        return None if sandbox is None or sandbox.state in _ENDED_STATES else sandbox

    def _find(self, environment: str) -> v2.Sandbox | None:
        sandbox_id = self._sandbox_ids.get(environment) or next(
            (it.id for it in self._search(environment=environment)), None
        )
        return retry_read(lambda: _client().get(sandbox_id)) if sandbox_id else None  # search results lag


def _resources(terminal: Terminal) -> v2.Resources:
    """Return only maximum sizes, since Daytona refuses a fixed size that is below one of its minimums."""
    return v2.Resources(
        cpu_max=math.ceil(terminal.container_cpu * 2) / 2 or None,  # it must be in half cores
        memory_max_mib=terminal.container_memory or None,
        disk_max_mib=terminal.container_disk or None,
    )


class _DaytonaProcess:
    """A `Duplex` for a Daytona process. It also renews the sandbox's time to live until it is closed.

    Each write is an HTTP request. The output is a log of limited size, which is followed with a cursor.
    """

    def __init__(self, handle: v2.ProcessHandle, renew: Callable[[], object]) -> None:
        self._handle = handle
        self._cursor: str | None = None
        self._events = handle.stream_logs(encoding="base64")
        self._errors = b""
        self._closed = threading.Event()
        threading.Thread(target=self._renew_until_closed, args=(renew,), name="renewal", daemon=True).start()

    def read(self) -> bytes:
        while True:
            with _translate_errors():
                event = retry_read(self._next_event)
            if event is None or event.type == "eof":
                return b""
            if event.type == "warning":
                logger.warning("Daytona dropped output before it was read, so the stream is broken.")
                raise BackendError("Daytona dropped output before it was read")
            self._cursor = event.cursor
            if event.type == "log" and (data := base64.b64decode(event.frame.data)):
                if event.frame.channel == "stdout":
                    return data
                self._errors = (self._errors + data)[-1000:]

    def write(self, data: bytes) -> None:
        with _translate_errors():
            retry_write(lambda: self._handle.write_stdin(data))

    def close(self) -> None:
        """Delete the process, which stops it and ends its log."""
        self._closed.set()
        with _translate_errors(), suppress(daytona.DaytonaNotFoundError):
            retry_write(self._handle.delete)

    def errors(self) -> str:
        return self._errors.decode(errors="replace")

    def _next_event(self) -> v2.StreamLogEvent | None:
        try:
            return None if self._closed.is_set() else next(self._events, None)
        except daytona.DaytonaError:  # any error ends the iterator
            self._events = self._handle.stream_logs(cursor=self._cursor, encoding="base64")
            raise

    def _renew_until_closed(self, renew: Callable[[], object]) -> None:
        while not self._closed.is_set():
            try:
                with _translate_errors(), suppress(daytona.DaytonaNotFoundError):
                    retry_write(renew)
            except BackendError as error:
                logger.warning("A sandbox's time to live was not renewed. %s.", error)
            self._closed.wait(RENEWAL_INTERVAL)
