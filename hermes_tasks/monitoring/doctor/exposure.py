"""Checks whether others can connect to the broker or read its files."""

import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from redis.exceptions import ResponseError

from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.monitoring.doctor.findings import CheckResult
from hermes_tasks.store.connection import Store

PASSWORD_FIX = "Give it the users of broker_config/users.acl, or set requirepass."
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def needs_no_password(address: BrokerAddress) -> bool:
    """Return whether the broker accepts a connection with no login.

    A password in the URL does not rule that out, because Redis's default user may be enabled as well.
    """
    with suppress(BrokerUnavailableError), closing(Store(address.without_login())) as anonymous:
        anonymous.ping()
        return True
    return False


def check_exposure(store: Store, info: dict[str, Any]) -> Iterator[CheckResult]:
    if needs_no_password(store.address):
        message = "It needs no password, and whoever can write to it can run commands on the workers."
        yield CheckResult("warning", message, PASSWORD_FIX)
    with suppress(OSError, psutil.Error):  # this user cannot inspect the server's process or files
        if (folder := _data_folder(store, info)) and (file := _readable_file(folder)):
            message = f"Other users can read {file}, which holds calls' arguments and results."
            yield CheckResult(
                "warning", message, f"Run `chmod -R go= {folder}`, and start Redis with `umask 077`."
            )


def _data_folder(store: Store, info: dict[str, Any]) -> Path | None:
    """Return the server's folder if the server is a process of this machine."""
    if not (store.address.socket_path or urlsplit(store.address.url).hostname in _LOOPBACK):
        return None
    # If Redis is behind a tunnel or in a container, its PID may belong to another process here.
    process = psutil.Process(int(info.get("process_id", 0)))
    if not process.name().startswith(("redis", "valkey")):
        return None
    with store.commands() as commands, suppress(ResponseError, KeyError):
        return Path(commands.config_get("dir")["dir"])
    return Path(process.cwd())


def _readable_file(folder: Path) -> Path | None:
    """Return a data file in `folder` that its group or other users can reach and read, if there is one."""
    for file in (
        *folder.glob("*.rdb"),
        *folder.glob("*.aof"),
        *folder.glob("*/*.aof"),
        *folder.glob("*/*.rdb"),
    ):
        for read, enter in ((stat.S_IROTH, stat.S_IXOTH), (stat.S_IRGRP, stat.S_IXGRP | stat.S_IXOTH)):
            if file.stat().st_mode & read and all(it.stat().st_mode & enter for it in file.parents):
                return file
    return None
