"""Redis's data files under `up`, and the checks that run on them before any client can connect."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError


class Persistence(NamedTuple):
    """The folder in which an embedded Redis keeps its append-only file."""

    folder: str
    lock: int
    """A locked file descriptor, which must stay open as long as anything can write to the folder."""

    @property
    def settings(self) -> dict[str, str]:
        """The Redis settings that write every command to disk."""
        return {
            "dir": self.folder,
            "appendonly": "yes",
            "appendfsync": "always",
            # Redis and Valkey cannot read each other's snapshots, but each can replay the other's commands.
            "aof-use-rdb-preamble": "no",
        }

    @property
    def advice(self) -> str:
        """What to tell the user if Redis does not start."""
        return (
            f"If its append-only file is damaged, copy {self.folder} and run `redis-check-aof --fix "
            f"{self._manifest}`, which drops what follows the damage. Or move that folder away, to start "
            "without the grants and the audit. The sessions' files and the URL are kept either way."
        )

    def check(self) -> None:
        """Create the folder. Raise `ConfigError` if Redis would overwrite data that lacks its manifest."""
        Path(self.folder).mkdir(mode=0o700, exist_ok=True)
        if any(self._sizes().values()) and not self._manifest.exists():
            raise ConfigError(
                f"{self._manifest} is missing. Restore it, or move {self.folder} away, to start without the "
                "grants and the audit. The sessions' files and the URL are kept either way."
            )
        for unfinished in Path(self.folder).glob("temp-*.aof"):
            unfinished.unlink()

    def is_unchanged(self) -> bool:
        """Return whether the files have the sizes that `record_stop` saved, and delete that record."""
        try:
            return bool(json.loads(self._stop_record.read_bytes()) == self._sizes())
        except (OSError, ValueError):
            return False
        finally:
            self._stop_record.unlink(missing_ok=True)

    def record_stop(self) -> None:
        """Save the files' sizes, so that the next run can tell that they are complete."""
        with (
            suppress(OSError),
            open(os.open(self._stop_record, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file,
        ):
            json.dump(self._sizes(), file)

    def open_port(self, socket: str, password: str, port: int, *, is_complete: bool) -> bool:
        """Make Redis listen on its TCP port. Return False if it is still loading its files.

        If the files may be incomplete, they may lack a call's claim. A new epoch is then started, as after a
        failover, so that calls that appear to be queued end as lost instead of running twice.
        """
        # Imported here so that stacks without persistence start faster.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        try:
            with redis.Redis(
                unix_socket_path=socket,
                password=password,
                protocol=2,
                socket_timeout=60,
                retry=Retry(NoBackoff(), 0),
            ) as server:
                server.ping()
                for key in () if is_complete else server.scan_iter("*:broker", 10_000, "hash"):
                    if key.count(b":") == 1:
                        server.hdel(key, "epoch", "replid")
                server.bgrewriteaof()  # this drops expired arguments and results from the file
                server.config_set("port", port)
        except redis.ConnectionError:
            return False
        except redis.RedisError as error:
            raise BrokerUnavailableError(str(error)) from None
        return True

    @property
    def _manifest(self) -> Path:
        return Path(self.folder, "appendonlydir", "appendonly.aof.manifest")

    @property
    def _stop_record(self) -> Path:
        return Path(self.folder, "stopped.json")

    def _sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self._manifest.parent.glob("*.aof")}
