"""The Modal backend: a sandbox for each environment, and a volume for each persistent workspace."""

import asyncio
import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import modal
from modal import exception
from modal.config import config
from modal.container_process import ContainerProcess

from hermes_tasks.backends.base import ID_PATTERN, BackendError, Spec
from hermes_tasks.backends.bundle import CONTAINER_WORKSPACE
from hermes_tasks.backends.container import LABEL_PREFIX, ContainerBackend, report_if_slow, workspace_names
from hermes_tasks.backends.remote import Duplex
from hermes_tasks.backends.retrying import with_retries
from hermes_tasks.common.text import shorten

PLACE_TIMEOUT = 5
REMOVAL_TIMEOUT = 120
MAX_SANDBOX_LIFETIME = 24 * 3600
_IMAGE = re.compile(r"\w[\w.:@/-]*")  # it goes into a Dockerfile, and a session may have chosen it
_CREDENTIALS = ("token_id", "token_secret", "access_token", "oauth_refresh_token", "oauth_jwt_key")
T = TypeVar("T")


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn the SDK's errors into `BackendError`, with the credentials removed from their text."""
    try:
        yield
    except exception.AuthError:
        raise BackendError(
            "Modal's credentials are missing or refused. "
            "Check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET on the worker"
        ) from None
    except (exception.ConnectionError, TimeoutError):
        raise BackendError("Modal cannot be reached, or did not answer in time") from None
    except Exception as error:  # the SDK lets the errors of its own libraries through
        message = str(error)
        for secret in filter(None, map(config.get, _CREDENTIALS)):
            message = message.replace(secret, "***")
        raise BackendError(f"Modal failed with {type(error).__name__}: {message[:500]}") from None


def _run_with_timeout(seconds: float, request: Awaitable[T]) -> T:
    """Run one of the SDK's coroutines. Its blocking calls take no timeout."""
    return asyncio.run(asyncio.wait_for(request, seconds))


class ModalBackend(ContainerBackend):
    """Runs each environment in a Modal sandbox."""

    def place(self) -> str:
        """Identify the app, whose id is the same for all tokens of one Modal workspace and environment."""
        with _translate_errors():
            app = _run_with_timeout(
                PLACE_TIMEOUT, modal.App.lookup.aio(self._app_name, create_if_missing=True)
            )
        return f"modal {app.app_id}"

    def start(self, spec: Spec, argv: list[str]) -> None:
        terminal = self.terminal
        if not _IMAGE.fullmatch(terminal.modal_image):
            raise BackendError(f"'{shorten(terminal.modal_image)}' is not the name of an image")
        cpu, memory = terminal.container_cpu, terminal.container_memory
        # A command that is running at the maximum age may finish.
        seconds = math.ceil(terminal.max_age_seconds + terminal.max_foreground_timeout)
        volumes: dict[str | os.PathLike[str], modal.Volume | modal.CloudBucketMount] = {}
        with (
            report_if_slow(spec, f"Starting a Modal sandbox from {terminal.modal_image}"),
            _translate_errors(),
        ):
            if self.persistent:
                name = self._volume_name(spec.workspace)
                volumes[CONTAINER_WORKSPACE] = modal.Volume.from_name(name, create_if_missing=True)
            modal.Sandbox.create(
                *argv,
                app=self._app(),
                name=spec.id,
                tags={name: _as_tag(value) for name, value in self.labels(spec).items()},
                image=modal.Image.from_registry(terminal.modal_image).entrypoint([]),
                timeout=min(seconds, MAX_SANDBOX_LIFETIME),
                workdir="/",
                cpu=(cpu, cpu) if cpu else None,  # a single number would be a request without a limit
                memory=(memory, memory) if memory else None,
                block_network=not terminal.has_network,
                volumes=volumes,
            ).detach()

    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        with _translate_errors():
            if (sandbox := self._find(environment)) is None:
                return None
            try:
                return _ModalProcess(sandbox, sandbox.exec(*argv, workdir="/", text=False, bufsize=-1))
            except Exception:
                with _detaching(sandbox):
                    if sandbox.poll() is None:
                        raise
                return None

    def destroy(self, environment: str) -> None:
        with _translate_errors(), suppress(exception.NotFoundError):
            if (sandbox := self._find(environment)) is not None:
                with _detaching(sandbox):
                    # Wait, because the volume is committed at the end and the next sandbox must see that.
                    _run_with_timeout(REMOVAL_TIMEOUT, sandbox.terminate.aio(wait=True))

    def environments(self) -> list[str]:
        ours = {f"{LABEL_PREFIX}.namespace": _as_tag(self.context.namespace)}
        found = []
        with _translate_errors():
            for sandbox in modal.Sandbox.list(app_id=self._app().app_id, tags=ours):
                with _detaching(sandbox), suppress(exception.NotFoundError):
                    found.append(sandbox.get_tags().get(f"{LABEL_PREFIX}.environment", ""))
        return list(filter(ID_PATTERN.fullmatch, found))

    def workspaces(self) -> list[str]:
        prefix = self._volume_name("")
        with _translate_errors():
            volumes = with_retries(modal.Volume.objects.list, (exception.ConnectionError,))
        names = (volume.name or "" for volume in volumes)
        return workspace_names(names, prefix)

    def workspace_modified(self, workspace: str) -> float:
        """List the volume without starting a sandbox. Ignore future times, which come from archives."""
        latest = time.time() + 60
        with _translate_errors(), suppress(exception.NotFoundError):
            entries = modal.Volume.from_name(self._volume_name(workspace)).iterdir("/", recursive=True)
            return max((entry.mtime for entry in entries if entry.mtime < latest), default=0)
        return 0

    def remove_workspace(self, workspace: str) -> None:
        with _translate_errors():
            modal.Volume.objects.delete(self._volume_name(workspace), allow_missing=True)

    @property
    def _app_name(self) -> str:
        """The app's name. It is also the prefix of volume names, which must be under 64 characters."""
        namespace = self.context.namespace
        short = namespace if len(namespace) < 17 else hashlib.sha256(namespace.encode()).hexdigest()[:17]
        return f"hermes-tasks-{short}"

    def _volume_name(self, workspace: str) -> str:
        return f"{self._app_name}-{workspace}"

    def _app(self) -> modal.App:
        return with_retries(
            lambda: modal.App.lookup(self._app_name, create_if_missing=True), (exception.ConnectionError,)
        )

    def _find(self, environment: str) -> modal.Sandbox | None:
        """Return the environment's sandbox if it is running. Modal frees the name of a stopped one."""
        with suppress(exception.NotFoundError):
            return with_retries(
                lambda: modal.Sandbox.from_name(self._app_name, environment), (exception.ConnectionError,)
            )
        return None


def _as_tag(value: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", value)[:63]


@contextmanager
def _detaching(sandbox: modal.Sandbox) -> Iterator[None]:
    """Detach from the sandbox after the block, since each handle may hold a connection of its own."""
    try:
        yield
    finally:
        sandbox.detach()


class _ModalProcess:
    """A `Duplex` for a command in a sandbox. The SDK itself resumes a broken stream where it stopped."""

    def __init__(self, sandbox: modal.Sandbox, process: ContainerProcess[bytes]) -> None:
        self._sandbox = sandbox
        self._process = process
        self._output = iter(process.stdout)
        self._errors = b""
        self._collector = threading.Thread(target=self._collect_errors, name="stream-errors", daemon=True)
        self._collector.start()

    def read(self) -> bytes:
        with _translate_errors():
            data = next(self._output, b"")
        if not data:
            self._collector.join(1)  # give its last error output time to arrive
        return data

    def write(self, data: bytes) -> None:
        with _translate_errors():
            self._process.stdin.write(data)
            self._process.stdin.drain()

    def close(self) -> None:
        """Close the command's input. The SDK cannot kill it, but the stdio proxy then exits by itself."""
        with _translate_errors(), _detaching(self._sandbox):
            self._process.stdin.write_eof()
            self._process.stdin.drain()

    def errors(self) -> str:
        return self._errors.decode(errors="replace")

    def _collect_errors(self) -> None:
        with suppress(Exception):  # `read` gets the same error, and reports it
            for data in self._process.stderr:
                self._errors = (self._errors + data)[-1000:]
