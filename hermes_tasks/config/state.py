"""The state folder, where a machine's workers keep workspaces and find each other's guests."""

import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PosixPath

from hermes_tasks.model.errors import ConfigError

_ENTRIES = {"id", "known_hosts", "guests", "homes", "mcp", "up", "workers", "workspaces"}
_ENTRIES |= {"store", "store-cache", "store-ids"}


@dataclass(frozen=True)
class StateFolder:
    """An opened state folder."""

    path: Path
    id: str
    """Workers that see the same id see the same files, whatever their host names and paths are."""

    @staticmethod
    def locate(given: str | os.PathLike[str] | None) -> Path:
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "hermes-tasks")
        return Path(given or default).expanduser().absolute()

    @classmethod
    def open(cls, given: str | os.PathLike[str] | None) -> "StateFolder":
        path = cls.locate(given)
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return cls(path, _read_or_create_id(path / "id"))
        except OSError as error:
            raise ConfigError(f"The state folder {path} cannot be used: {error.strerror}.") from None

    @property
    def default_store(self) -> Path:
        """The folder that keeps snapshots if no store is given."""
        return self.path / "store"

    def make_private(self) -> None:
        """Remove other users' access. A folder that also holds other files, as /srv may, keeps its mode."""
        names = set(os.listdir(self.path))
        paths = [self.path / name for name in names & _ENTRIES]
        if names <= _ENTRIES and self.path.stat().st_uid == os.geteuid():
            paths.append(self.path)
        for path in paths:
            info = path.stat()
            if info.st_uid != os.geteuid():
                raise ConfigError(
                    f"{path} belongs to another user. Run as that user, or give another --state-dir."
                )
            path.chmod(stat.S_IMODE(info.st_mode) & ~0o077)

    def folder(self, *parts: str) -> Path:
        """Create and return a subfolder that only this user can enter."""
        path = self.path
        for part in parts:
            path /= part
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path


class MountedFolder(PosixPath):
    """The resolved path of a folder on a mount that may hang. These methods answer without touching it."""

    def resolve(self, strict: bool = False) -> "MountedFolder":
        return self

    def exists(self, **_options: bool) -> bool:
        return True

    def is_dir(self, **_options: bool) -> bool:
        return True


def _read_or_create_id(file: Path) -> str:
    if not file.exists():
        # Write the id first and then link it into place, so that workers that start together agree on it.
        temporary = file.with_name(f"id.{secrets.token_hex(8)}")
        temporary.touch(0o600)
        temporary.write_text(secrets.token_hex(16), encoding="ascii")
        with suppress(FileExistsError):
            os.link(temporary, file)
        temporary.unlink()
    return file.read_text(encoding="ascii").strip()
