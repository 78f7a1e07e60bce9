"""Stops a program from overwriting a file of which it has read only a part.

A program that calls `read_file`, edits the text and calls `write_file` would otherwise lose the rest.
"""

import hashlib
from typing import Literal

from hermes_tasks.model.result import CallFailedError

ReadState = Literal["unfinished", "cut", "whole"]


class PartialReads:
    """The files of which one program has read only a part."""

    def __init__(self) -> None:
        self.changes: list[tuple[str, ReadState]] = []
        """Each change of a file version's state, in order, for the program's checkpoints."""
        self._states: dict[str, ReadState] = {}

    def set(self, version: str, state: ReadState) -> None:
        if self._states.get(version, "whole") != state:
            self._states[version] = state
            self.changes.append((version, state))

    def record(
        self, path: str, size: int, *, has_cut_lines: bool, is_truncated: bool, wants_all: bool
    ) -> None:
        """Remember whether a read left out part of its file. `wants_all` is false for deliberate paging."""
        version = _identify(path, size)
        if has_cut_lines:
            self.set(version, "cut")
        elif self._states.get(version) != "cut" and (wants_all or not is_truncated):
            self.set(version, "unfinished" if is_truncated else "whole")

    def check(self, name: str, path: str, size: int) -> None:
        """Raise `CallFailedError` if the program has read only part of this version of the file."""
        state = self._states.get(_identify(path, size), "whole")
        if state != "whole":
            advice = "open the file directly" if state == "cut" else "read on until `truncated` is false"
            message = (
                f"Nothing was written: this program has read only part of {name}, so the rest would be lost. "
                f"Use patch, or {advice}. To replace the file anyway, first write it empty."
            )
            raise CallFailedError("tool_failed", message, value={"resolved_path": path})


def _identify(path: str, size: int) -> str:
    """Return a digest, because the guest could send a path of any length."""
    return hashlib.blake2s(ascii((path, size)).encode(), digest_size=8).hexdigest()
