"""A session's record."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hermes_tasks.common.text import shorten
from hermes_tasks.model.formats import OlderWorkersError
from hermes_tasks.store.connection import Store, make_digest
from hermes_tasks.toolsets.scope import Selection


@dataclass(frozen=True)
class SessionRecord:
    profile: str
    name: str
    selections: list[Selection]
    parent: str | None = None
    cwd: str | None = None
    image: str | None = None
    key: str = ""
    token: str = ""
    """Empty until it has been opened."""
    has_gateway_tools: bool = False


class Deletion(NamedTuple):
    is_closing: bool
    """Whether a live worker has been sent the session's last call."""
    was_known: bool
    places: list[str]
    """Those that are to remove its files."""


def session_key(store: Store, profile: str, name: str, parent: str | None = None) -> str:
    return make_digest(store.address.namespace, profile, name, *filter(None, [parent]))


def open_session(store: Store, asked: SessionRecord) -> SessionRecord | None:
    """Gives None for a child whose parent is gone."""
    key = session_key(store, asked.profile, asked.name, asked.parent)
    new = {
        "profile": asked.profile,
        "name": shorten(asked.name, 200),
        "token": secrets.token_hex(8),
        "secret": secrets.token_hex(16),
        "selections": list(map(_line, asked.selections)),
        "if_resumed": _line(asked.selections[0].model_copy(update={"is_resumed": True})),
        # One that is only being brought back must not undo what another process has asked for since.
        "asked_now": not asked.token,
        **{name: value for name in ("parent", "cwd", "image") if (value := getattr(asked, name))},
    }
    opened = _run_unless_older(store, "open_session", key, json.dumps(new, ensure_ascii=False))
    if opened is None:
        return None
    token, selections, cwd, image, epoch, now, tools = opened
    store.record_clock(epoch, now)
    return replace(
        asked,
        key=key,
        token=token,
        selections=parse_selections(selections),
        cwd=cwd,
        image=image,
        has_gateway_tools=bool(tools),
    )


def parse_selections(lines: str) -> list[Selection]:
    return [Selection.model_validate_json(line) for line in lines.split("\n") if line]


def _line(selection: Selection) -> str:
    return selection.model_dump_json(exclude_defaults=True)


def close_session(store: Store, key: str, last_call_id: str) -> bool:
    """Whether a live worker has been sent `last_call_id`, to end what it holds of the session."""
    return bool(store.run("close_session", key, last_call_id))


def delete_session(
    store: Store, key: str, root: str, profile: str, last_call_id: str, *, only_if_known: bool
) -> Deletion:
    """Closes a session, removes its results, and asks the workers to remove a root's files."""
    is_closing, was_known, places = _run_unless_older(
        store, "delete_session", key, root, profile, last_call_id, str(int(only_if_known))
    )
    return Deletion(bool(is_closing), bool(was_known), places)


def pending_removals(store: Store, key: str, profile: str, places: list[str]) -> tuple[int, int]:
    """Counts the places that still have the files: those with a live worker, and those without."""
    busy, away = store.run("pending_removals", key, profile, *places)
    return busy, away


def record_last_environment(store: Store, shell: str, environment: str) -> None:
    _update(store, shell, "seen", environment)


def emit_event(store: Store, shell: str, kind: str, facts: dict[str, Any]) -> None:
    _update(store, shell, kind, json.dumps(facts, ensure_ascii=False))


def _run_unless_older(store: Store, script: str, *arguments: str) -> Any:
    if (reply := store.run(script, *arguments)) == "older":
        raise OlderWorkersError
    return reply


def _update(store: Store, shell: str, kind: str, data: str) -> None:
    key, _, token = shell.partition(".")
    store.run("update_session", key, token, kind, data)
