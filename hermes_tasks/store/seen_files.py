"""The versions of files that sessions last saw, kept between one environment and the next."""

import json
from collections.abc import Iterator, Mapping, Sequence

from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentSpec

MAX_BYTES = 256 * 1024
"""The sessions that share an environment each get an equal part of it."""
FileVersion = tuple[str, int, int]
"""A path, a size, and a checksum or a modification time."""


def save(store: Store, environment: EnvironmentSpec, by_shell: Mapping[str, Sequence[FileVersion]]) -> None:
    """Stores as many of each shell's versions as fit. The newest come last, and are preferred."""
    pairs: list[str] = []
    for shell, versions in by_shell.items():
        if newest := list(_newest(versions, MAX_BYTES // len(by_shell) - len(shell) - 1)):
            pairs += [shell, f"[{','.join(reversed(newest))}]"]
    if pairs:
        store.run("seen_files", "save", *_identity(environment), *pairs)


def take(store: Store, environment: EnvironmentSpec) -> dict[str, list[FileVersion]]:
    """Removes what is stored, and returns it if this environment has the same files as the last."""
    pairs = store.run("seen_files", "take", *_identity(environment))
    return dict(zip(pairs[::2], map(json.loads, pairs[1::2]), strict=True))


def _identity(environment: EnvironmentSpec) -> tuple[str, str, str]:
    files = f"{environment.place} {environment.borrowed or ''}"
    return f"{environment.session}.{environment.token}", environment.id, files


def _newest(versions: Sequence[FileVersion], room: int) -> Iterator[str]:
    for text in map(json.dumps, reversed(versions)):
        room -= len(text) + 1
        if room < 0:
            return
        yield text
