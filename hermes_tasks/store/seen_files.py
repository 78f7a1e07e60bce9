"""Keeps the versions of the files that sessions last saw, from one environment to the next."""

import json
from collections.abc import Iterator, Mapping, Sequence

from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentSpec

MAX_BYTES = 256 * 1024
"""The most that is kept for an environment. The sessions that share it each get an equal part."""
FileVersion = tuple[str, int, int]
"""A path, a size, and a checksum or a modification time."""


def save(
    store: Store, environment: EnvironmentSpec, by_session_ref: Mapping[str, Sequence[FileVersion]]
) -> None:
    """Store as many of each session's versions as fit. The newest come last, and are preferred."""
    seen = []
    for session_ref, versions in by_session_ref.items():
        max_bytes = MAX_BYTES // len(by_session_ref) - len(session_ref) - 1
        if newest := list(_encode_newest(versions, max_bytes)):
            seen.append((session_ref, f"[{','.join(reversed(newest))}]"))
    if seen:
        store.run(
            "save_seen_files", root_ref=_root_ref(environment), environment_id=environment.id, seen=seen
        )


def take(store: Store, environment: EnvironmentSpec) -> dict[str, list[FileVersion]]:
    """Remove what is stored, and return it by session ref if this environment has the last one's files."""
    pairs = store.run(
        "take_seen_files",
        root_ref=_root_ref(environment),
        environment_id=environment.id,
        files=f"{environment.place} {environment.borrowed or ''}",
    )
    return dict(zip(pairs[::2], map(json.loads, pairs[1::2]), strict=True))


def _root_ref(environment: EnvironmentSpec) -> str:
    return f"{environment.session}.{environment.token}"


def _encode_newest(versions: Sequence[FileVersion], max_bytes: int) -> Iterator[str]:
    """Yield versions as JSON, newest first, for as long as they fit."""
    used_bytes = 0
    for text in map(json.dumps, reversed(versions)):
        used_bytes += len(text) + 1
        if used_bytes > max_bytes:
            return
        yield text
