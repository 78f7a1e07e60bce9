"""A session's record."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from hermes_tasks.model.scope import Grant
from hermes_tasks.model.text import shorten
from hermes_tasks.store.connection import Store, digest_of


@dataclass(frozen=True)
class OpenSession:
    key: str
    token: str
    grants: list[Grant]
    cwd: str | None


def open_session(store: Store, profile: str, name: str, grants: list[Grant], cwd: str | None) -> OpenSession:
    key = digest_of(store.address.namespace, profile, name)
    lines = "\n".join(grant.model_dump_json(exclude_defaults=True) for grant in grants)
    token, secret = secrets.token_hex(8), secrets.token_hex(16)
    token, lines, cwd = store.run(
        "open_session", key, profile, shorten(name, 200), token, secret, cwd or "", lines
    )
    return OpenSession(key, token, parse_grants(lines), cwd)


def parse_grants(lines: str) -> list[Grant]:
    return [Grant.model_validate_json(line) for line in lines.split("\n") if line]


def close_session(store: Store, key: str, last_call_id: str) -> bool:
    """Whether a live worker has been sent `last_call_id`, to end the environment."""
    return bool(store.run("close_session", key, last_call_id))


def record_environment(store: Store, key: str, token: str, backend: str, place: str) -> None:
    store.run("update_session", key, token, "environment", json.dumps({"backend": backend}), place)


def emit(store: Store, key: str, token: str, kind: str, facts: dict[str, Any]) -> None:
    store.run("update_session", key, token, kind, json.dumps(facts, ensure_ascii=False))
