"""Reads and changes what Redis knows of sessions' heads. `lua/lib/heads.lua` describes the fields."""

from collections.abc import Callable
from typing import Literal

from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store


class HeadState(Message):
    """What Redis knows of a session's head. Times are Unix seconds on Redis's clock."""

    now: float
    exists: bool
    """Whether the workspace has a record. It has none after the session was deleted."""
    profile: str | None = None
    name: str | None = None
    is_borrowed: bool
    """Whether the session last worked in a borrowed folder."""
    has_environment: bool
    store: str | None = None
    snapshots_store: str | None = None
    head: int = 0
    """The generation of the head, or 0 if none has been written."""
    generation: int = 0
    writer: str = ""
    live: str | None = None
    """The place of the live copy. It is empty if there is none, and None until copies have been measured."""
    is_known: bool
    """Whether a worker has looked in the store. Until then, `live` is only the newest copy."""
    is_portable: bool
    has_saved_files: bool
    is_emptied: bool = False
    """Whether the session itself has emptied the live copy since the last save."""
    saved_at: float | None = None
    used_at: float | None = None
    """None if all that the session did has been saved."""
    ended_at: float | None = None
    untold_loss_at: float | None = None
    deleted_at: float | None = None


class HeadSummary(Message):
    """The fields of a head that Redis mirrors."""

    store: str
    generation: str
    time: float
    place: str
    portable: Literal["files", "empty"] | None
    profile: str | None
    retention_seconds: float


class HeadRecords:
    """One worker's access to the mirrored heads. `lease` returns the worker's current lease."""

    def __init__(self, store: Store, lease: Callable[[], str]) -> None:
        self._store = store
        self._lease = lease

    def read(self, root: str) -> HeadState:
        return HeadState.model_validate_json(self._store.run("read_head_state", root=root))

    def issue_generation(self, root: str, writer: str, *, is_new: bool = False) -> int | None:
        """Return the generation of the session's next head, or None if this worker may not write one."""
        reply = self._store.run(
            "issue_generation", lease=self._lease(), root=root, writer=writer, is_new=is_new
        )
        return None if reply is None else int(reply)

    def record(self, root: str, summary: HeadSummary, writer: str | None) -> bool:
        """Mirror a head, and return whether it counts. Without `writer`, it was only found in the store."""
        reply = self._store.run(
            "record_head",
            root=root,
            summary_json=summary.model_dump_json(exclude_none=True),
            writer=writer or "",
            is_found=writer is None,
        )
        return bool(reply)

    def mark_saved(
        self, root: str, writer: str, began: float, *, is_complete: bool = True, is_last: bool = False
    ) -> bool:
        """Record that a save which `began` then has all that the session did. Return False if it has not."""
        return bool(
            self._store.run(
                "mark_saved", root=root, writer=writer, began=began, is_complete=is_complete, is_last=is_last
            )
        )

    def record_snapshots(
        self, root: str, store_id: str, retention_seconds: float, time: float | None = None
    ) -> None:
        self._store.run(
            "record_snapshots", root=root, store_id=store_id, retention_seconds=retention_seconds, time=time
        )

    def record_move(self, root: str, old_store_id: str, new_store_id: str) -> None:
        """Record that what one snapshot store had of the session is now in another."""
        self._store.run("record_store_move", root=root, old_store=old_store_id, new_store=new_store_id)

    def forget(self, root: str, store_id: str) -> None:
        """Record that a snapshot store no longer has anything of the session's."""
        self._store.run("forget_head", root=root, store_id=store_id)
