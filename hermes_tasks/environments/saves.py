"""Makes one save of a running environment. `saver.py` decides when."""

from typing import NamedTuple

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.checkout import Checkouts
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.heads import Heads, describe_files, has_restarted
from hermes_tasks.environments.recovered import keep_as_snapshot
from hermes_tasks.environments.replies import WorkspaceReply
from hermes_tasks.environments.shells import ShellsReply, export_shells
from hermes_tasks.environments.trees import TreeTransfers
from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.records import Contents, Head, Part, Tree
from hermes_tasks.snapshots.transactions import Transaction, transaction
from hermes_tasks.store.environments import EnvironmentStore
from hermes_tasks.store.heads import HeadState


class SupersededError(Exception):
    """The environment may no longer move its session's head."""


class StaleCopyError(SupersededError):
    """The environment started while the store was down, on a copy that turns out to be stale."""


class Save(NamedTuple):
    """A finished save."""

    began: float
    """On Redis's clock."""
    is_complete: bool
    """Whether it has every part that is kept, and no job was running that could change one."""


class SaveWriter:
    """Reads what an environment holds of its session, and moves the head to that."""

    def __init__(
        self,
        heads: Heads,
        trees: TreeTransfers,
        checkouts: Checkouts,
        records: EnvironmentStore,
        worker_store: WorkerStore,
    ) -> None:
        self._heads = heads
        self._trees = trees
        self._checkouts = checkouts
        self._records = records
        self._worker_store = worker_store

    def keeps_workspace(self, environment: Environment) -> bool:
        return self._worker_store.is_shared and environment.record.has_own_workspace

    def save(
        self, environment: Environment, scope: CancelScope, *, with_workspace: bool, is_background: bool
    ) -> Save:
        """Save an environment. Without `with_workspace`, save only what would end with it."""
        record, keeps_workspace = environment.record, self.keeps_workspace(environment)
        self.complete_checkout(environment, scope)
        state = self._heads.records.read(record.session)
        environment.connection.ping(only_to_forget=True)  # finished calls would count as running
        exported = export_shells(environment.connection, scope)
        environment.has_ephemeral_files = exported.home == "ephemeral" and not exported.is_home_empty
        # An empty copy would pass for one that has been removed, and get the head's files back.
        with_workspace = with_workspace or (keeps_workspace and _is_empty(environment, scope))
        parts: list[Part] = ["workspace"] if keeps_workspace and with_workspace else []
        if environment.has_ephemeral_files or (parts and exported.home == "persistent"):
            parts.append("home")
        if parts or exported.shells or state.head:
            with transaction(self._worker_store.snapshot_store) as writes:
                self._move_head(writes, environment, state.now, exported, parts, scope, is_background)
        return Save(state.now, not exported.is_busy and (with_workspace or not keeps_workspace))

    def complete_checkout(self, environment: Environment, scope: CancelScope) -> None:
        """Give an environment that started while the store was down the rest of its head.

        A save before that would drop the home folder and the shells from the head.
        """
        record = environment.record
        if not (record.checkout and record.checkout.shells == "pending"):
            return
        _, head = self._read_head(environment)
        if head:
            self._checkouts.complete(environment, head, scope)
        checkout = record.checkout.model_copy(update={"shells": "older" if head else "reset", "notices": []})
        self._records.update_checkout(record.id, checkout)
        environment.record = environment.record.model_copy(update={"checkout": checkout})

    def _read_head(self, environment: Environment) -> tuple[HeadState, Head | None]:
        record = environment.record
        try:
            state, head = self._heads.read(record.session)
        except DamagedObjectError as error:
            state, head = self._heads.records.read(record.session), None
            if not state.is_known:
                raise
            self._worker_store.report_failure(error)  # this save replaces it
        if state.writer != record.id:
            raise SupersededError
        if head and head.contents.workspace and record.has_own_workspace and state.live != record.place:
            raise StaleCopyError
        return state, head

    def _move_head(
        self,
        writes: Transaction,
        environment: Environment,
        began: float,
        exported: ShellsReply,
        parts: list[Part],
        scope: CancelScope,
        is_background: bool,
    ) -> None:
        record = environment.record
        state, previous = self._read_head(environment)
        saved = previous.contents if previous else Contents()
        trees: dict[Part, Tree | None] = {"workspace": saved.workspace, "home": saved.home}
        if exported.home == "ephemeral":
            trees["home"] = None
        if record.has_own_workspace and not self._worker_store.is_shared:  # the copy is the only one
            trees = {"workspace": None, "home": saved.home if exported.home == "none" else None}
        for part in parts:
            trees[part] = self._trees.save(
                environment.connection,
                part,
                workspace=record.session,
                place=record.place,
                profile=record.profile,
                parent=getattr(saved, part),
                cancel_scope=scope,
                is_background=is_background,
                disk_quota=environment.disk_quota,
            )
        contents = Contents(workspace=trees["workspace"], home=trees["home"], shells=exported.shells)
        if not (previous or state.head or contents.shells or describe_files(contents)) and state.is_portable:
            return
        is_carried_over = previous is not None and contents.workspace is not None and "workspace" not in parts
        head = Head(
            generation=0,
            time=previous.time if previous and is_carried_over else began,
            place=record.place if record.has_own_workspace else state.live or None,
            boot_id=previous.boot_id if previous and is_carried_over else exported.boot_id,
            borrowed=record.borrowed,
            is_home_ephemeral=exported.home != "persistent",
            profile=record.profile,
            name=None,
            retention_seconds=record.retention_seconds,
            contents=contents,
        )
        # After an outage at the environment's start, its copy has not been compared with the head.
        if (
            previous
            and saved.workspace
            and has_restarted(previous, head.boot_id)
            and previous.place == head.place
        ):
            keep_as_snapshot(self._heads, writes, record.session, state, previous, saved)
        if not self._heads.move(writes, record.session, state, previous, head):
            raise SupersededError


def _is_empty(environment: Environment, scope: CancelScope) -> bool:
    return environment.request("workspace", {}, WorkspaceReply, scope).workspace_is_empty
