"""Starts a guest on a copy that has no environment, so that the worker can read the copy."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hermes_tasks.backends.base import BackendError, Spec, UnreachableError
from hermes_tasks.backends.local import default_sandbox
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.environments.connector import GuestConnector
from hermes_tasks.environments.copy_places import CopyPlace
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store.copies import CopyRecords


class CopyInUseError(Exception):
    """A session or another worker is using the copy. It can be looked at again later."""


class CopyClaim:
    """The right to work on one copy. It is lost as soon as the session reserves an environment."""

    def __init__(self, records: CopyRecords, place: CopyPlace, root: str) -> None:
        self.place = place
        self.root = root
        self.guest_id = secrets.token_hex(16)
        """No sweep removes an environment with this id while the claim lasts."""
        self.cancel_scope = CancelScope.shielded(root)
        self.connection: GuestConnection | None = None
        self._records = records
        writer = records.claim(place.id, root, self.guest_id, is_renewal=False)
        if writer is None:
            raise CopyInUseError
        self.writer = writer

    def confirm(self) -> None:
        """Renew the claim. If it has been lost, stop the work and raise `CopyInUseError`."""
        if self._records.claim(self.place.id, self.root, self.guest_id, is_renewal=True) != self.writer:
            self.cancel_scope.cancel("cancelled")
        if self.cancel_scope.reason:
            raise CopyInUseError

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(TIMINGS.lock_renewal_interval):
            if connection := self.connection:
                connection.ping()
            with suppress(CopyInUseError, HermesTasksError):
                self.confirm()


class TemporaryGuests:
    """Claims copies and starts guests on them. Such a guest has no session, variables or start-up files."""

    def __init__(self, provider: BackendProvider, connector: GuestConnector, records: CopyRecords) -> None:
        self._provider = provider
        self._connector = connector
        self._records = records

    @contextmanager
    def claim(self, place: CopyPlace, root: str) -> Iterator[CopyClaim]:
        """Hold a claim on a copy during the block, or raise `CopyInUseError`."""
        claim, done = CopyClaim(self._records, place, root), threading.Event()
        try:
            threading.Thread(target=claim.renew_until, args=(done,), name="copy-claim", daemon=True).start()
            yield claim
        except Exception:
            if claim.cancel_scope.reason:
                raise CopyInUseError from None
            raise
        finally:
            done.set()
            with suppress(HermesTasksError):
                self._records.give_up_claim(place.id, root, claim.guest_id)

    @contextmanager
    def start(self, claim: CopyClaim, profile: str | None) -> Iterator[GuestConnection]:
        """Run a guest on a claimed copy during the block."""
        backend = self._provider.backend(self._choose_terminal(claim.place, profile))
        # Another package's backend does not know `is_temporary`, and would create the workspace.
        if not claim.place.is_cache and claim.root not in backend.workspaces():
            raise BackendError(f"The workspace {claim.root} does not exist")
        spec = Spec(
            id=claim.guest_id,
            workspace=claim.root,
            profile=profile or "unknown",  # for labels, which may not be empty
            progress=lambda _: claim.cancel_scope.raise_if_cancelled(),
            secret=secrets.token_hex(16),
            variables={},
            linger_seconds=0,
            is_temporary=True,
        )
        was_reached = True
        try:
            stream = backend.create(spec)
            claim.connection = self._connector.connect(stream, spec.id, spec.profile, spec.secret, 1)
            if claim.connection is None:
                raise BackendError("Its guest did not answer")
            yield claim.connection
        except UnreachableError:
            was_reached = False
            raise
        finally:
            if connection := claim.connection:
                claim.connection = None
                connection.close()
            if was_reached:
                with suppress(BackendError):  # a sweep removes it
                    backend.destroy(spec.id)

    def find_terminal(self, place: CopyPlace, profile: str | None) -> Terminal:
        """Return the profile's settings if they lead to the place, or else those of another profile."""
        settings, terminals = self._provider.served().get(profile or ""), place.group.terminals
        if settings and settings.profile.terminal in terminals:
            return settings.profile.terminal
        return next((it for it in terminals if it.container_persistent and not it.cwd), terminals[0])

    def _choose_terminal(self, place: CopyPlace, profile: str | None) -> Terminal:
        terminal = self.find_terminal(place, profile)
        if not place.is_state_folder:
            changes = {"cwd": None, "container_persistent": True, "sudo_password": None}
            return terminal.model_copy(update=changes)
        # Whatever the profile says now, the local backend shows a home folder that the session has had.
        # Without a sandbox, root's sessions can make files that a sandboxed guest could not read.
        sandbox = None if terminal.confine is False else _find_sandbox()
        return Terminal(
            confine=None if sandbox else False,
            confine_network=False if sandbox == "bubblewrap" else None,  # Landlock cannot switch it off
            container_memory=0,
            container_disk=0,
            max_processes=0,
        )


def _find_sandbox() -> str | None:
    try:
        return default_sandbox()
    except BackendError:
        return None
