"""Where a profile's environments are made, as seen from this worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hermes_tasks.backends.base import Backend
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.masking.masker import Masker
from hermes_tasks.store.connection import make_digest


@dataclass(frozen=True)
class BackendGroup:
    """A way to one place, and the settings of the profiles that use it."""

    backend: Backend
    terminals: list[Terminal]


class BackendProvider(Protocol):
    def settings(self, profile: str) -> ProfileSettings:
        """As the worker's files have them now."""

    def served(self) -> Mapping[str, ProfileSettings]: ...

    def masker(self, profile: str) -> Masker: ...

    def backend(self, terminal: Terminal) -> Backend: ...

    def reachable_places(self) -> dict[str, BackendGroup]: ...

    def record_place(self, backend: Backend, place: str) -> None:
        """A backend that may not have answered before has said where it is."""


def place_id(backend: Backend) -> str:
    """A digest, like the next, so that no setting goes to Redis."""
    context = backend.context
    # A worker that joins `up` names workspaces by the plain namespace, so it cannot find those of `up`.
    is_embedded = context.namespace.endswith(f"-embedded-{context.state.id[:12]}")
    return make_digest(backend.place(), *[context.namespace] * is_embedded)


def destination_id(backend: Backend) -> str:
    return make_digest(backend.terminal.backend, backend.destination)
