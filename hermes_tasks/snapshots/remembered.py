"""Remembers which store a worker found at a location, so that a missing mount does not pass for a new one."""

import hashlib
import os
import secrets
from pathlib import Path

from hermes_tasks.snapshots.errors import StoreUnavailableError


class RememberedId:
    """A file in the state folder with the id of the store at one location."""

    def __init__(self, state_folder: Path, location: str) -> None:
        self._file = state_folder / "store-ids" / hashlib.sha256(os.fsencode(location)).hexdigest()[:16]

    def read(self) -> str | None:
        try:
            return self._file.read_text(errors="replace").strip() or None
        except FileNotFoundError:
            return None

    def write(self, store_id: str) -> None:
        self._file.parent.mkdir(mode=0o700, exist_ok=True)
        temporary = self._file.with_suffix(f".{secrets.token_hex(8)}")
        with temporary.open("w", encoding="ascii") as file:
            file.write(f"{store_id}\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.rename(self._file)

    def check(self, found: str | None) -> None:
        """Raise `StoreUnavailableError` if another store is remembered. The message is for an operator."""
        if self.read() not in (None, found):
            raise StoreUnavailableError(
                f"It {'holds another store' if found else 'is empty'}, as when a mount is missing. If the "
                f"earlier store is gone for good, delete the worker's file {self._file}"
            )
