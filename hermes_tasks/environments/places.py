"""Places and destinations: where environments and workspaces are.

A destination is where a profile's settings point, such as an SSH host's name. A place is what a worker finds
there: one Docker daemon, one SSH account or one state folder. Workers that reach the same place can take over
each other's environments.
"""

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
    """A backend that reaches one place, and the `terminal` settings of every profile that uses the place."""

    backend: Backend
    terminals: list[Terminal]


class BackendProvider(Protocol):
    """What this package needs to know about the worker's configuration. The worker implements it."""

    def settings(self, profile: str) -> ProfileSettings:
        """Return a profile's settings, after reloading the configuration files if they have changed."""

    def served(self) -> Mapping[str, ProfileSettings]:
        """Return the settings of every profile that the worker serves, as last loaded."""

    def masker(self, profile: str) -> Masker:
        """Return a profile's masker, even if the profile has been removed."""

    def backend(self, terminal: Terminal) -> Backend:
        """Create a backend for these settings."""

    def reachable_places(self) -> dict[str, BackendGroup]:
        """Return the served profiles' backends, grouped by place id. Unknown places are left out."""

    def record_place(self, backend: Backend, place: str) -> None:
        """Remember that the backend's destination leads to `place`."""


def place_id(backend: Backend) -> str:
    """Return the id of the backend's place. It is a digest, so that no setting is stored in Redis."""
    context = backend.context
    if context.namespace.endswith(f"-embedded-{context.state.id[:12]}"):
        # An embedded stack names its workspaces by its own namespace. A worker that joins `up` uses the plain
        # one and cannot find them, so the two must count as different places.
        return make_digest(backend.place(), context.namespace)
    return make_digest(backend.place())


def destination_id(backend: Backend) -> str:
    """Return the id of the backend's destination, which is also a digest."""
    return make_digest(backend.terminal.backend, backend.destination)
