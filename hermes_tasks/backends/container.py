"""The base class for backends that run each environment in a container."""

import logging
import re
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from hermes_tasks.backends import bundle
from hermes_tasks.backends.base import ID_PATTERN, NEEDS_PYTHON, BackendError, ImageBackend, Spec
from hermes_tasks.backends.remote import Duplex, ProxyError, ProxyExitedError, attach_via_proxy, call_proxy
from hermes_tasks.backends.retrying import with_retries
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.model.result import CallFailedError

PROGRESS_DELAY: float = 3
EXECUTE_TIMEOUT: float = 30
"""How long `attach` waits for the service to start a command."""
PROXY_FAILURE_TIMEOUT: float = 90
"""A container is given up when the stdio proxy has failed there at every attempt for this long."""
LABEL_PREFIX = "hermes-tasks"
_BROKEN_PYTHON = re.compile("not found|no such file|permission denied|exec format|no module named", re.I)
_failing_since: dict[str, float] = {}
"""By environment id: when the stdio proxy first failed, if no attempt has had another outcome since."""
logger = logging.getLogger(__name__)


class _ContainerStoppedError(BackendError):
    """The service says that the container has stopped or is gone."""


@contextmanager
def report_if_slow(spec: Spec, message: str) -> Iterator[None]:
    """Send `message` as a progress event if the block takes longer than `PROGRESS_DELAY`."""

    def report() -> None:
        # `progress` raises if nobody waits any more. The environment is then destroyed once it has started.
        with suppress(CallFailedError):
            spec.progress(message)

    timer = threading.Timer(PROGRESS_DELAY, report)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def workspace_names(volume_names: Iterable[str], prefix: str) -> list[str]:
    """Return the names of the workspaces among volumes that are named `<prefix><workspace>`."""
    suffixes = (name.removeprefix(prefix) for name in volume_names if name.startswith(prefix))
    return list(filter(ID_PATTERN.fullmatch, suffixes))


class ContainerBackend(ImageBackend):
    """A backend that runs each environment in a container, whose main process is the guest.

    A subclass implements `place`, `start`, `execute`, `destroy` and `environments`. This class uses them to
    deliver the guest and to connect to it, so the image needs only Python 3.8 or later and bash.

    If workspaces outlive their containers, also implement `workspaces`, `remove_workspace` and, optionally,
    `workspace_modified`. Otherwise set the class attribute `persistent = False`.

    The profile's settings are in `self.terminal`, and the backend's own are in
    `self.terminal.backend_options`. `self.context.namespace` is the fleet's namespace, and
    `self.context.owner` is the worker's name. Raise `BackendError` for any failure.

    The worker creates instances often and calls them from many threads. Keep the constructor cheap, and find
    containers by their environment's id, because another instance or worker may have started them.
    """

    @property
    def cwd(self) -> str | None:
        """The working directory inside the container."""
        return self.terminal.cwd

    def labels(self, spec: Spec) -> dict[str, str]:
        """Return the labels that identify an environment's container."""
        values = {
            "namespace": self.context.namespace,
            "owner": self.context.owner,
            "profile": spec.profile,
            "environment": spec.id,
        }
        return {f"{LABEL_PREFIX}.{name}": value for name, value in values.items()}

    def guest_settings(self, spec: Spec) -> dict[str, Any]:
        """Return the settings that are sent to the guest with its source code."""
        return bundle.guest_settings(
            self.terminal,
            spec,
            home=bundle.CONTAINER_HOME,
            own_workspace=bundle.CONTAINER_WORKSPACE,
            cwd=self.cwd,
            host_folders=[],
        )

    @abstractmethod
    def start(self, spec: Spec, argv: list[str]) -> None:
        """Start a container, and return once commands can be run in it.

        The container needs a writable `/tmp` and `/workspace`. In a persistent backend, `/workspace` holds
        the workspace named `spec.workspace`, which must be created if it is missing.

        Args:
            spec: The environment to start.
            argv: The container's main command. The container must stop when this command exits.

        Raises:
            BackendError: If the container cannot be started. The worker then calls `destroy`.
        """

    @abstractmethod
    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        """Start a command in a running container, as the main command's user and without a terminal.

        The command usually runs for as long as the worker stays connected, so do not give it a timeout.

        Args:
            environment: The `Spec.id` with which the container was started.
            argv: The command and its arguments.

        Returns:
            The command's standard streams, or None if the service says that the container has stopped or is
                gone. The worker then ends the environment, with everything that runs in it.

        Raises:
            BackendError: If the service cannot be asked. The worker keeps the environment and tries again.
        """

    def create(self, spec: Spec) -> socket.socket:
        home = bundle.CONTAINER_HOME
        self.start(spec, bundle.bootstrap_command(self.python, spec.id, home))
        settings = self.guest_settings(spec) | {"in_container": True}
        execute = self._executor_for(spec.id)
        _, stream = call_proxy(execute, self.python, action="deliver", path=home, settings=settings)
        return stream

    def attach(self, environment: str) -> socket.socket | None:
        execute = partial(_execute_in_time, self._executor_for(environment))
        attempt = partial(attach_via_proxy, execute, self.python, environment, bundle.CONTAINER_HOME)
        failing_since = _failing_since.pop(environment, time.monotonic())
        try:
            # The proxy also exits when its container is stopping, which the next attempt finds out.
            return with_retries(attempt, (ProxyExitedError,), attempts=3)
        except _ContainerStoppedError:
            return None
        except ProxyError as error:
            # A container that has used up its processes or memory may recover. One without Python cannot.
            if _BROKEN_PYTHON.search(str(error)) or time.monotonic() - failing_since > PROXY_FAILURE_TIMEOUT:
                logger.warning("No command can be run in the environment %s. %r", environment, str(error))
                return None
            _failing_since[environment] = failing_since
            raise

    def _executor_for(self, environment: str) -> Callable[[list[str]], Duplex]:
        def execute(argv: list[str]) -> Duplex:
            if (duplex := self.execute(environment, argv)) is None:
                raise _ContainerStoppedError(f"Its container stopped at once. {NEEDS_PYTHON}")
            return duplex

        return execute


def _execute_in_time(execute: Callable[[list[str]], Duplex], argv: list[str]) -> Duplex:
    """Call `execute` with a time limit, since an SDK may wait for ever on a connection that has stalled."""

    def close_late_command(late: Future[Duplex]) -> None:
        with suppress(Exception):
            late.result().close()

    started = run_in_thread("execute", partial(execute, argv))
    if not wait([started], EXECUTE_TIMEOUT).done:
        started.add_done_callback(close_late_command)
        raise BackendError("Its service did not answer in time")
    return started.result()
