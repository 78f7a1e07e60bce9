"""Opens, closes and deletes sessions, and records what workers report of them."""

import json
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import UnknownSessionError
from hermes_tasks.model.formats import OlderWorkersError
from hermes_tasks.store.connection import Store, make_digest
from hermes_tasks.toolsets.scope import Selection


@dataclass(frozen=True)
class SessionRecord:
    """A session as a client asks for it, and then as Redis has it."""

    profile: str
    name: str
    selections: list[Selection]
    """The session's own come first, and then those of its ancestors."""
    parent: str | None = None
    """The parent's key."""
    cwd: str | None = None
    image: str | None = None
    env: str | None = field(default=None, repr=False)
    """A root's own environment variables, as JSON."""
    labels: str | None = None
    """A root's labels, from `encode_labels`."""
    key: str = ""
    token: str = ""
    """Tells the session from earlier ones of the same name. It is empty until the session is opened."""
    has_gateway_tools: bool = False
    is_provisional: bool = False
    """Whether it is wanted for one operation only, after which a root that was closed is closed again."""


class Deletion(NamedTuple):
    """What a deletion has started, and what a caller may still want to wait for."""

    is_closing: bool
    """Whether a live worker has been sent the session's last call."""
    was_known: bool
    places: list[str]
    """The places that have been asked to remove the session's files."""
    log_entry: str
    """The id of the entry that asks the snapshot stores to do so. It is empty for a child session."""


class PendingRemovals(NamedTuple):
    """Counts the places and the snapshot stores that have yet to act on a deletion."""

    reachable: int
    unreachable: int
    is_deleted: bool
    """Whether the root counts as deleted. One that Redis did not know does once a store has found it."""


def session_key(store: Store, profile: str, name: str, parent: str | None = None) -> str:
    return make_digest(store.address.namespace, profile, name, *filter(None, [parent]))


def open_session(store: Store, requested: SessionRecord, *, create: bool = True) -> SessionRecord | None:
    """Create a session or open an existing one. Return None if its parent has been closed.

    Without `create`, raise `UnknownSessionError` for a root that does not exist.
    """
    key = session_key(store, requested.profile, requested.name, requested.parent)
    reply = store.run(
        "open_session",
        session_key=key,
        profile=requested.profile,
        name=shorten(requested.name, 200),
        whole_id=json.dumps(requested.name),
        parent=requested.parent,
        token=secrets.token_hex(8),
        secret=secrets.token_hex(16),
        cwd=requested.cwd,
        image=requested.image,
        env=requested.env,
        labels=requested.labels,
        must_exist=not create,
        is_provisional=requested.is_provisional,
        selections=map(encode_selection, requested.selections),
        resumed_selection=encode_selection(requested.selections[0].model_copy(update={"is_resumed": True})),
        is_restoring=bool(requested.token),
    )
    _raise_if_older_workers(reply)
    if reply is None:
        return None
    if reply == "unknown":
        raise UnknownSessionError(
            f"The profile '{shorten(requested.profile)}' has no session '{shorten(requested.name)}'."
        )
    token, selections, cwd, image, env, epoch, server_time, gateway_tools_digest, labels = reply
    store.record_clock(epoch, server_time)
    return replace(
        requested,
        key=key,
        token=token,
        selections=parse_selections(selections),
        cwd=cwd,
        image=image,
        env=env,
        labels=labels,
        has_gateway_tools=bool(gateway_tools_digest),
    )


def find_token(store: Store, key: str) -> str | None:
    """Return the token of an open session, or None if there is no such session. This changes nothing."""
    reply = store.run("find_session", session_key=key)
    _raise_if_older_workers(reply)
    token, epoch, server_time = reply
    store.record_clock(epoch, server_time)
    return str(token) if token else None


def parse_selections(lines: str) -> list[Selection]:
    return [Selection.model_validate_json(line) for line in lines.split("\n") if line]


def encode_selection(selection: Selection) -> str:
    return selection.model_dump_json(exclude_defaults=True)


def close_session(store: Store, key: str, last_call_id: str) -> bool:
    """Close a session and its descendants.

    Return whether a live worker has been sent the call `last_call_id`, which ends what it holds of them.
    """
    return bool(store.run("close_session", session_key=key, last_call_id=last_call_id))


def close_provisional_session(store: Store, key: str, last_call_id: str) -> tuple[bool, bool]:
    """Close a root that has only been opened provisionally, unless it is in use.

    Return whether it is such a root, and whether a live worker has been sent the call `last_call_id`.
    """
    is_provisional, was_sent = store.run(
        "close_provisional_session", session_key=key, last_call_id=last_call_id
    )
    return bool(is_provisional), bool(was_sent)


def delete_session(
    store: Store, key: str, root: str, profile: str, last_call_id: str, *, only_if_known: bool
) -> Deletion:
    """Close a session and remove its results. For a root, also ask the workers to remove its files."""
    reply = store.run(
        "delete_session",
        session_key=key,
        root=root,
        profile=profile,
        last_call_id=last_call_id,
        only_if_known=only_if_known,
    )
    _raise_if_older_workers(reply)
    is_closing, was_known, places, log_entry = reply
    return Deletion(bool(is_closing), bool(was_known), places, log_entry)


def pending_removals(store: Store, key: str, profile: str, deletion: Deletion) -> PendingRemovals:
    reachable, unreachable, is_deleted = store.run(
        "pending_removals", root=key, profile=profile, places=deletion.places, log_entry=deletion.log_entry
    )
    return PendingRemovals(reachable, unreachable, bool(is_deleted))


def emit_event(store: Store, session_ref: str, kind: str, fields: dict[str, Any]) -> None:
    """Append an event of a background process to its session's stream."""
    key, _, token = session_ref.partition(".")
    data = json.dumps(fields, ensure_ascii=False)
    store.run("emit_session_event", session_key=key, token=token, kind=kind, data=data)


def _raise_if_older_workers(reply: object) -> None:
    if reply == "older":
        raise OlderWorkersError
