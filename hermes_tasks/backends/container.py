"""What backends share that give each environment a container."""

import socket
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hermes_tasks.backends import bundle
from hermes_tasks.backends.base import NEEDS_PYTHON, ImageBackend, Spec
from hermes_tasks.backends.remote import Duplex, ProxyExitedError, attach_via_proxy, call_proxy
from hermes_tasks.model.result import CallFailedError

PROGRESS_DELAY: float = 3
LABEL_PREFIX = "hermes-tasks"


@contextmanager
def report_if_slow(spec: Spec, message: str) -> Iterator[None]:
    def report() -> None:
        with suppress(CallFailedError):  # it is no longer wanted, and is destroyed once it has started
            spec.progress(message)

    timer = threading.Timer(PROGRESS_DELAY, report)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class ContainerBackend(ImageBackend):
    """A backend that gives each environment a container, whose first process is the guest."""

    @property
    def cwd(self) -> str | None:
        """Inside the container."""
        return self.terminal.cwd

    def labels(self, spec: Spec) -> dict[str, str]:
        values = {
            "namespace": self.context.namespace,
            "owner": self.context.owner,
            "profile": spec.profile,
            "environment": spec.id,
        }
        return {f"{LABEL_PREFIX}.{name}": value for name, value in values.items()}

    def guest_settings(self, spec: Spec) -> dict[str, Any]:
        home, workspace = bundle.CONTAINER_HOME, bundle.CONTAINER_WORKSPACE
        return bundle.guest_settings(self.terminal, spec, home=home, own_workspace=workspace, cwd=self.cwd)

    @abstractmethod
    def start(self, spec: Spec, argv: list[str]) -> None:
        """Starts a container that runs `argv` and ends with it, with a writable `/tmp` and `/workspace`."""

    @abstractmethod
    def execute(self, environment: str, argv: list[str]) -> Duplex | None:
        """Runs `argv` in it as the same user, without a terminal. Gives None if it is gone or has stopped."""

    def create(self, spec: Spec) -> socket.socket:
        home = bundle.CONTAINER_HOME
        self.start(spec, bundle.bootstrap_command(self.python, spec.id, home))
        settings = self.guest_settings(spec) | {"in_container": True}
        return call_proxy(
            self._executor_for(spec.id), self.python, action="deliver", path=home, settings=settings
        )[1]

    def attach(self, environment: str) -> socket.socket | None:
        try:
            return attach_via_proxy(
                self._executor_for(environment), self.python, environment, bundle.CONTAINER_HOME
            )
        except ProxyExitedError:
            return None

    def _executor_for(self, environment: str) -> Callable[[list[str]], Duplex]:
        def execute(argv: list[str]) -> Duplex:
            if (duplex := self.execute(environment, argv)) is None:
                raise ProxyExitedError(f"Its container stopped at once. {NEEDS_PYTHON}")
            return duplex

        return execute
