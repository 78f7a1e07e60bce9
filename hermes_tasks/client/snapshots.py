"""The client's side of `snapshot`, `snapshots`, `changes`, `restore` and `fork`."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from secrets import token_hex
from typing import Any

from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.common.text import replace_surrogates, shorten
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import DROPPED_NOTICE, Result, is_output_dropped
from hermes_tasks.model.snapshots import Changes, Snapshot
from hermes_tasks.store import forks
from hermes_tasks.toolsets.scope import Selection

MAX_NAME_CHARS = 200
_AFTER_A_LOSS = {
    "snapshot": "The snapshot either is whole and listed, or does not exist.",
    "restore": "If any files were replaced, the newest snapshot without a name has them.",
    "fork": "No fork was made.",
}
logger = logging.getLogger(__name__)


class SnapshotError(HermesTasksError):
    """`Session.snapshot`, `snapshots`, `changes`, `restore` or `fork` was refused, or could not finish.

    Attributes:
        result (Result): The call's result. Its `error.code` and `error.details["reason"]` give the cause.
    """

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


class UnknownSnapshotError(SnapshotError):
    """The session has no snapshot with that id or name."""


async def take_snapshot(session: SessionCore, concurrency: ConcurrencyBackend, name: str | None) -> Snapshot:
    if name is not None:
        _check_name(name)
    return _to_snapshot(await _run(session, concurrency, "snapshot", {"name": name}))


async def list_snapshots(session: SessionCore, concurrency: ConcurrencyBackend) -> list[Snapshot]:
    return list(map(_to_snapshot, await _run(session, concurrency, "snapshots", {})))


async def list_changes(
    session: SessionCore, concurrency: ConcurrencyBackend, snapshot: Snapshot | str
) -> Changes:
    return Changes(**await _run(session, concurrency, "changes", {"snapshot": _refer_to(snapshot)}))


async def restore(
    session: SessionCore, concurrency: ConcurrencyBackend, snapshot: Snapshot | str
) -> Snapshot:
    return _to_snapshot(await _run(session, concurrency, "restore", {"snapshot": _refer_to(snapshot)}))


async def fork(
    session: SessionCore, concurrency: ConcurrencyBackend, name: str, snapshot: Snapshot | str | None
) -> SessionCore:
    if not isinstance(name, str):
        raise TypeError(f"A fork's name must be a str, not {type(name).__name__}.")
    target = forks.ForkTarget(session.profile, name, token_hex(8))
    arguments = {
        "id_json": json.dumps(name),  # an id need not be valid Unicode
        "token": target.token,
        "snapshot": None if snapshot is None else _refer_to(snapshot),
    }
    source = await concurrency.run_io(session.root.reopen)
    try:
        selections = await _run(session, concurrency, "fork", arguments)
    except SnapshotError as error:
        if error.result.status != "error":  # its worker may have had no chance to clean up
            with suppress(HermesTasksError):
                await concurrency.run_io(partial(forks.delete_if_unused, session.context.store, target))
        raise
    record = replace(
        source, name=name, token=target.token, selections=list(map(Selection.model_validate, selections))
    )
    callbacks = session.context.callbacks
    on_approval, gateway_tools = (
        callbacks.on_approval.get(source.key),
        callbacks.gateway_tools.get(source.key),
    )
    open_fork = partial(
        SessionCore, session.context, replace(record, cwd=None), None, on_approval, session.on_proposals
    )
    return await concurrency.run_io(partial(open_fork, gateway_tools, create=False))


async def _run(
    session: SessionCore, concurrency: ConcurrencyBackend, operation: str, arguments: dict[str, Any]
) -> Any:
    """Run an operation and return its value, which arrives as JSON text. Log its notices as warnings."""
    result = await session.call(concurrency, f"session.{operation}", arguments, operation=operation)
    if result.error is not None:
        advice = _AFTER_A_LOSS.get(operation, "") if result.status == "lost" else ""
        is_unknown = result.error.details.get("reason") == "unknown_snapshot"
        error_class = UnknownSnapshotError if is_unknown else SnapshotError
        raise error_class(f"{result.error.message} {advice}".strip(), result)
    if is_output_dropped(result):
        raise SnapshotError(DROPPED_NOTICE, result)
    for notice in result.notices:
        logger.warning("%s", shorten(notice, 2000))
    return json.loads(result.value)


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A snapshot's name must be a str, not {type(name).__name__}.")
    if not 0 < len(name) <= MAX_NAME_CHARS or name != replace_surrogates(name):
        raise ValueError(f"A snapshot's name must be UTF-8 text of 1 to {MAX_NAME_CHARS} characters.")


def _refer_to(snapshot: Snapshot | str) -> str:
    if isinstance(snapshot, Snapshot):
        return snapshot.id
    if not isinstance(snapshot, str):
        raise TypeError(f"Give a Snapshot, its id or its name, not {type(snapshot).__name__}.")
    # Text that no name can be is still sent, as text that no name can be, so that it is reported as unknown.
    is_possible = snapshot == replace_surrogates(snapshot)
    return snapshot[: MAX_NAME_CHARS + 1] if is_possible else ""


def _to_snapshot(fields: dict[str, Any]) -> Snapshot:
    time = datetime.fromtimestamp(fields["time"], UTC)
    return Snapshot(fields["id"], fields["name"], time, fields["size"], tuple(fields["skipped"]))
