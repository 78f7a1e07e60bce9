"""Runs in the first process of an `exec` job: switches to the requested user, and becomes the program."""

from __future__ import annotations

import os
import pwd
import re
from contextlib import suppress

from ..protocol import process_tree
from ..protocol.argv import split_argv

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REFUSAL_FD = 231
"""If the job may not start, the reason is written here. It closes when the program starts."""
FIXED_USER = 125
"""The exit code after a refusal, if its reason is that this environment cannot switch users."""
CANNOT_RUN, NOT_FOUND = 126, 127
# Without KILL, a timeout could not end another user's process.
_CAPABILITIES = {"KILL": 5, "SETGID": 6, "SETUID": 7}


class _FixedUserError(ValueError):
    """The environment cannot switch users."""


def launch(job: dict[str, Any]) -> None:
    """Replace this process with the job's program, or exit with the code and message that a shell would."""
    os.set_inheritable(REFUSAL_FD, False)
    try:
        argv = split_argv(job["line"])
        identity = {} if job["user"] is None else _become(job["user"], job["may_switch_user"])
    except ValueError as error:
        os.write(REFUSAL_FD, os.fsencode(str(error)))
        os._exit(FIXED_USER if isinstance(error, _FixedUserError) else CANNOT_RUN)
    try:
        os.execvpe(argv[0], argv, {**job["session_variables"], **identity, **job["own_variables"]})
    except OSError as error:
        is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        cause = "command not found" if is_missing and b"/" not in argv[0] else error.strerror
        os.write(2, argv[0] + f": {cause}\n".encode())
        os._exit(NOT_FOUND if is_missing else CANNOT_RUN)


def _become(spec: str, may_switch: bool) -> dict[str, str]:
    """Switch to `user` or `user:group`, each a name or a number. Return the variables that describe it."""
    user, _, group = spec.partition(":")
    account = _find_account(user)
    uid = account.pw_uid if account else _parse_id(user)
    gid = _find_group(group) if group else account.pw_gid if account else uid
    if uid == os.geteuid() and (not group or gid == os.getegid()):
        return {}
    if obstacle := _find_obstacle(may_switch):
        raise _FixedUserError(f"It cannot run as '{spec}', because {obstacle}.")
    if uid is None or gid is None:
        missing = f"user '{user}'" if uid is None else f"group '{group}'"
        raise ValueError(f"This environment has no {missing}.")
    for fd in (0, 1, 2):  # or the user could not open /dev/stdout and the like
        with suppress(OSError):
            os.fchown(fd, uid, gid)
    try:
        os.setgroups(os.getgrouplist(account.pw_name, gid) if account and not group else [gid])
        os.setgid(gid)
        os.setuid(uid)
    except OSError as error:
        raise _FixedUserError(f"It cannot run as '{spec}', because the system refuses: {error}.") from None
    name, home = (account.pw_name, account.pw_dir) if account else (str(uid), "/")
    return {"HOME": home, "USER": name, "LOGNAME": name}


def _find_obstacle(may_switch: bool) -> str | None:
    """Return why this process cannot change its user, or None if it can."""
    if not may_switch:
        return "the sandbox has only one user"
    if os.geteuid():
        return "the environment's commands do not run as root"
    status = re.search(rb"CapEff:\s*(\w+)", process_tree.read_proc_file(os.getpid(), "status"))
    missing = [name for name, bit in _CAPABILITIES.items() if status and not int(status[1], 16) >> bit & 1]
    return f"the environment lacks the capability {missing[0]}" if missing else None


def _find_account(user: str) -> pwd.struct_passwd | None:
    with suppress(KeyError):
        uid = _parse_id(user)
        return pwd.getpwnam(user) if uid is None else pwd.getpwuid(uid)
    return None


def _find_group(group: str) -> int | None:
    import grp

    with suppress(KeyError):
        return grp.getgrnam(group).gr_gid
    return _parse_id(group)


def _parse_id(text: str) -> int | None:
    # The highest value means "leave unchanged" to the kernel.
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) and int(text) < 2**32 - 1 else None
