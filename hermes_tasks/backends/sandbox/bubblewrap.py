"""Builds the command for a bubblewrap sandbox, which has its own file tree and sees no other processes."""

import os
import pwd
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import Path

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.bundle import CONTAINER_WORKSPACE
from hermes_tasks.backends.sandbox.folders import SandboxFolders
from hermes_tasks.backends.sandbox.view import SandboxView
from hermes_tasks.protocol.folder_links import make_link

HOME = "/home/session"
TMP = "/var/tmp"
"""The temporary folder. It is also mounted at /tmp, but a `cwd` there would cover it."""
SCRATCH = (HOME, TMP, "/dev/shm")
_GPUS = ("/dev/nvidia*", "/dev/dri", "/dev/kfd")
_PROBE_TIMEOUT = 10
# What bwrap says when AppArmor lets it make a user namespace but denies it every capability there.
_APPARMOR_SYMPTOMS = ("loopback: Failed RTM_NEW", "setting up uid map: Permission denied")
_APPARMOR_FIX = (
    "On Ubuntu 24.04, AppArmor keeps bubblewrap from using user namespaces. On the worker's machine, run: "
    "sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)


def add_advice(error: str) -> str:
    """Append the fix to a bwrap error whose cause is known."""
    return f"{error}. {_APPARMOR_FIX}" if any(it in error for it in _APPARMOR_SYMPTOMS) else error


def unavailable_reason() -> str | None:
    """Return why bubblewrap cannot be used here, or None if it can."""
    if (program := shutil.which("bwrap")) is None:
        return "bwrap is not on the worker's PATH"
    try:
        _probe(program)
    except BackendError as error:
        return add_advice(str(error))
    return None


@cache
def _probe(program: str) -> None:
    """Start a trivial sandbox. A failure is not cached, so a fix takes effect without a restart."""
    argv = [
        program,
        *_isolation_arguments(network=True),
        "--ro-bind",
        "/",
        "/",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ]
    try:
        done = subprocess.run(
            [*argv, "/bin/sh", "-c", ":"], capture_output=True, env={}, timeout=_PROBE_TIMEOUT, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendError(f"bwrap cannot be run ({type(error).__name__})") from None
    if done.returncode:
        raise BackendError(done.stderr.decode(errors="replace").strip()[-300:] or "bwrap failed")


def command(view: SandboxView, folders: SandboxFolders, *, network: bool) -> list[str]:
    """Prepare the sandbox's folders, and return the bwrap command to put before the guest's."""
    if (program := shutil.which("bwrap")) is None:
        raise BackendError(
            "terminal.confine needs bubblewrap. Install it, so that bwrap is on the worker's PATH"
        )
    override = not view.is_strict and folders.needs_override(view.readable)
    argv = [program, *_isolation_arguments(network=network, override=override)]
    # The root is a folder of the worker's, so that `link_folders` can add to it while the sandbox runs.
    _root(folders.guest).mkdir()
    argv += ["--bind", str(_root(folders.guest)), "/", "--proc", "/proc", "--dev", "/dev"]
    if not view.is_strict:
        for device in (path for pattern in _GPUS for path in glob(pattern)):
            argv += ["--dev-bind", device, device]
    # /dev/shm is kept on disk, because a tmpfs would have no size limit and killing would not free it.
    shared = folders.guest / "shm"
    shared.mkdir()
    for folder, seen_as in (
        (folders.tmp, "/tmp"),
        *zip((folders.home, folders.tmp, shared), SCRATCH, strict=True),
    ):
        argv += ["--bind", str(folder), seen_as]
    work = CONTAINER_WORKSPACE if view.is_strict and not folders.is_borrowed else folders.work
    argv += [*_readable_arguments(view, work), *_passwd_arguments(folders.guest / "passwd")]
    if folders.is_borrowed:
        argv += _bind_arguments("--bind", work, work, view.private, work)
    elif view.is_strict:
        argv += ["--bind", folders.work, work]
    else:
        # The workspace keeps its outside path, so that what was built there without a sandbox still works.
        mount_point = _mount_points(folders.guest) / os.path.basename(folders.work)
        mount_point.mkdir(parents=True)
        argv += ["--ro-bind", str(mount_point.parent), os.path.dirname(folders.work)]
        argv += ["--bind", folders.work, folders.work]
    # Otherwise a write anywhere else would succeed, and the file would be lost with the environment.
    return [*argv, "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def rename_workspace(guest: Path, old: str, new: str) -> None:
    """Rename a workspace inside a running sandbox, by renaming its mount point from outside."""
    with suppress(FileNotFoundError):  # it is another kind of sandbox
        (_mount_points(guest) / old).rename(_mount_points(guest) / new)


def link_folders(guest: Path, workspaces: Path, links: Mapping[str, str]) -> None:
    """Add links to a running sandbox's read-only folders. `workspaces` has the place's workspaces."""
    for path, target in links.items():
        folder, name = os.path.split(path)
        if folder == str(workspaces.resolve()) and _mount_points(guest).exists():
            make_link(str(_mount_points(guest)), f"/{name}", target)
        else:
            make_link(str(_root(guest)), path, target)


def _root(guest: Path) -> Path:
    return guest / "root"


def _mount_points(guest: Path) -> Path:
    return guest / "mounts"


def _isolation_arguments(*, network: bool, override: bool = False) -> list[str]:
    """Return the options for namespaces and capabilities. `override` keeps `CAP_DAC_OVERRIDE`."""
    argv = ["--unshare-ipc", "--unshare-pid", "--unshare-uts", "--unshare-cgroup-try"]
    if not override:  # in a user namespace, root's capabilities would not apply to another user's files
        argv.append("--unshare-user-try")
    if not network:
        argv.append("--unshare-net")
    # With the guest as process 1, the kernel kills all other processes when the guest ends.
    argv += ["--as-pid-1", "--cap-drop", "ALL"]
    return [*argv, "--cap-add", "CAP_DAC_OVERRIDE"] if override else argv


def _passwd_arguments(file: Path) -> list[str]:
    """Mount an /etc/passwd that names the session's home, since Java and ssh ignore `HOME`."""
    name = "session"
    with suppress(KeyError):
        name = pwd.getpwuid(os.getuid()).pw_name
    others = (
        it for it in Path("/etc/passwd").read_bytes().splitlines(True) if it.split(b":")[0] != name.encode()
    )
    file.write_bytes(f"{name}:x:{os.getuid()}:{os.getgid()}::{HOME}:/bin/bash\n".encode() + b"".join(others))
    return ["--ro-bind", str(file), "/etc/passwd"]


def _readable_arguments(view: SandboxView, work: str) -> list[str]:
    # Sorted, so that no folder is mounted over one inside it.
    return [
        word
        for it in sorted(view.readable)
        for word in _bind_arguments("--ro-bind", it, it, view.hidden, work)
    ]


def _bind_arguments(option: str, folder: str, seen_as: str, hidden: Iterable[Path], work: str) -> list[str]:
    """Return the options that mount a folder and cover the hidden files inside it."""
    root = os.path.realpath(folder)
    inside = {it.relative_to(root) for it in hidden if str(it).startswith(f"{root}/") and it.exists()}
    outermost = sorted(path for path in inside if inside.isdisjoint(path.parents))
    argv = [option, folder, seen_as]
    # Make each parent of a hidden file a mount point. That cannot be renamed, and so cannot be swapped.
    for path in sorted({parent for it in outermost for parent in it.parents[:-1]}):
        argv += [option, str(root / path), str(seen_as / path)]
    for path in outermost:
        target = str(seen_as / path)
        if (root / path).is_dir():
            # The workspace is mounted inside the hidden state folder later, when the cover is read-only.
            mount_point = ["--dir", work] if Path(work).is_relative_to(target) else []
            argv += ["--tmpfs", target, *mount_point, "--remount-ro", target]
        else:
            argv += ["--ro-bind", os.devnull, target]
    return argv
