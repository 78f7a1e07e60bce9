"""What Redis keeps for the calls that take and restore snapshots."""

from typing import NamedTuple

from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store


class SnapshotCall(NamedTuple):
    """A running call. Times are Unix seconds on Redis's clock."""

    now: float
    submitted_at: float
    has_restored: bool


def read(store: Store, call: ClaimedCall) -> SnapshotCall | None:
    """Return None if the call has been cancelled, or is no longer this worker's."""
    reply = store.run("read_snapshot_call", call_id=call.id, lease=call.lease)
    return None if reply is None else SnapshotCall(int(reply[0]) / 1000, int(reply[1]) / 1000, bool(reply[2]))


def record_restore(store: Store, call: ClaimedCall, notice: str, *, is_finished: bool) -> None:
    """Have the next result of the call's root session, and of each of its descendants, carry `notice`."""
    session = call.session
    store.run(
        "record_restore",
        call_id=call.id,
        root=session.key,
        token=session.token,
        notice=notice,
        is_finished=is_finished,
    )
