"""The operation `fork`: it opens a new root session, and gives it a head that refers to stored files."""

import json
from contextlib import suppress
from typing import Any

from hermes_tasks.common.text import shorten
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.snapshots.failures import build_failure
from hermes_tasks.execution.snapshots.files import open_files
from hermes_tasks.execution.snapshots.reading import NO_WORKSPACE, warn_of_skipped
from hermes_tasks.execution.snapshots.records import SessionSnapshots
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.reasons import MOVED_REASONS
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.snapshots.manifest import build_empty_tree
from hermes_tasks.snapshots.records import Contents, Head
from hermes_tasks.snapshots.transactions import Transaction, transaction
from hermes_tasks.store import forks
from hermes_tasks.store.sessions import parse_selections
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.scope import Selection


def fork(
    call: RunningCall, context: ToolContext, *, id_json: str, token: str, snapshot: str | None
) -> list[dict[str, Any]]:
    """Create the fork, and return its selections."""
    operation = _Fork(call, context, forks.ForkTarget(call.claimed.profile, json.loads(id_json), token))
    try:
        operation.run(snapshot)
    except Exception as error:
        is_lost = isinstance(error, CallFailedError) and error.code == "worker_lost"
        if not (
            is_lost or call.cancel_scope.reason in MOVED_REASONS
        ):  # otherwise the next worker finishes it
            with suppress(HermesTasksError):
                forks.delete_if_unused(call.dependencies.store, operation.target)
        raise
    return [it.model_dump(exclude_defaults=True) for it in operation.selections]


def inherit_selections(selections: list[Selection]) -> list[Selection]:
    """Return selections that give a root the same scope that these give a session of any depth.

    Those of children get negative depths. They must not count as selections of the fork's own children.
    """
    depths = dict.fromkeys(it.depth for it in selections if it.depth)
    new_depths = {depth: -number for number, depth in enumerate(depths, 1)}
    return [it.model_copy(update={"depth": new_depths.get(it.depth, 0)}) for it in selections]


class _Fork:
    def __init__(self, call: RunningCall, context: ToolContext, target: forks.ForkTarget) -> None:
        self.target = target
        self.selections = inherit_selections(parse_selections(call.claimed.session.selections))
        self._call = call
        self._context = context
        self._store = call.dependencies.store
        self._root = target.get_key(self._store)
        self._heads = call.dependencies.snapshots.heads
        self._snapshots = SessionSnapshots(call, context)

    def run(self, snapshot: str | None) -> None:
        self._check_profile()
        # This also tells Redis of a session that only the store remembers.
        state, head = self._snapshots.retry(lambda: self._heads.read(self._root))
        if self._call.claimed.takeover and forks.exists(self._store, self.target):
            if head is not None:
                return
        elif head or state.exists or self._has_snapshots(state.deleted_at):
            raise self._build_refusal()
        with transaction(self._snapshots.snapshot_store) as writes:
            if snapshot is None:
                with open_files(self._call, self._context) as files:
                    contents = files.save_all(files.export_shells())
            else:
                contents = self._snapshots.find(snapshot).contents
            warn_of_skipped(self._context, contents)
            if contents.workspace is None:
                self._context.notices.append(f"{NO_WORKSPACE}, so the fork's workspace is empty.")
            self._create(writes, contents)
        self._snapshots.read_call()  # if it has been cancelled meanwhile, its caller expects no fork

    def _check_profile(self) -> None:
        dependencies, claimed = self._call.dependencies, self._call.claimed
        settings = dependencies.get_config().settings(claimed.profile)
        terminal = settings.with_overrides(None, claimed.session.image).profile.terminal
        if dependencies.snapshots.provider.backend(terminal).borrowed_folder is not None:
            message = (
                f"All sessions of the profile '{shorten(claimed.profile)}' work in the same folder, so a "
                "fork cannot have files of its own."
            )
            raise build_failure("borrowed_folder", message)

    def _has_snapshots(self, deleted_at: float | None) -> bool:
        records = self._snapshots.snapshot_store.list_snapshots(self._root)
        return any(it.time > (deleted_at or 0) for it in records)

    def _create(self, writes: Transaction, contents: Contents) -> None:
        claimed = self._call.claimed
        outcome = self._snapshots.retry(
            lambda: forks.create(self._store, claimed, self.target, self.selections)
        )
        if outcome != "created":
            raise self._build_refusal() if outcome == "exists" else self._snapshots.build_stop_error()
        head = Head(
            generation=0,
            time=0,
            place=None,
            profile=claimed.profile,
            name=None,
            retention_seconds=self._context.profile.terminal.workspace_retention_seconds,
            is_home_ephemeral=not _has_persistent_home(self._context),
            contents=contents.model_copy(update={"workspace": contents.workspace or build_empty_tree()}),
        )
        if self._heads.create(writes, self._root, head):
            return
        _, found = self._heads.read(self._root)
        if not (claimed.takeover and found and found.is_fork):  # the earlier worker may have just written it
            forks.release(self._store, self.target)
            raise self._build_refusal()

    def _build_refusal(self) -> CallFailedError:
        message = (
            f"The session '{shorten(self.target.id)}' is open or has files. Delete it, or give the fork "
            "another id."
        )
        return build_failure("session_exists", message)


def _has_persistent_home(context: ToolContext) -> bool:
    terminal = context.profile.terminal
    return terminal.is_sandboxed and not terminal.confine
