"""Confinement on the local backend: a sandbox with what is listed here, and no more of the machine."""

import glob
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from hermes_tasks.backends import variables
from hermes_tasks.backends.base import BackendError
from hermes_tasks.config.network import certificates, proxies
from hermes_tasks.config.terminal import Terminal

HOME = "/home/session"
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# What programs need in order to run. The rest of /etc has the machine's secrets, and maybe our configuration.
_FROM_ETC = (
    "alternatives ld.so.* passwd group nsswitch.conf hosts resolv.conf localtime timezone os-release "
    "protocols services mime.types terminfo fonts python3* java-* ssl/certs ssl/openssl.cnf ca-certificates "
    "pki/ca-trust pki/tls/certs"
)
# What bwrap says when AppArmor lets it make a user namespace but denies it every capability there.
_APPARMOR_SYMPTOMS = ("loopback: Failed RTM_NEW", "setting up uid map: Permission denied")
_APPARMOR_FIX = (
    "On Ubuntu 24.04, AppArmor keeps bubblewrap from using user namespaces. On the worker's machine, run: "
    "sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)


def with_advice(error: str) -> str:
    """Adds the fix to an error of bwrap's whose cause is known."""
    return f"{error}. {_APPARMOR_FIX}" if any(it in error for it in _APPARMOR_SYMPTOMS) else error


class Sandbox:
    def __init__(self, terminal: Terminal, private: list[Path]) -> None:
        self._network = terminal.sandbox_has_network
        self._private = [path.resolve() for path in private]
        # The worker's own Python, without its virtual environment.
        self.python = os.path.expanduser(terminal.python or "") or os.path.realpath(sys.executable)
        self._readable = [
            *filter(os.path.exists, _PROGRAMS),
            *(
                path
                for name in _FROM_ETC.split()
                for path in glob.glob(f"/etc/{name}")
                if os.path.exists(path)
            ),
            *(os.path.abspath(os.path.expanduser(path)) for path in terminal.confine_paths),
        ]
        if not terminal.python and not self._is_visible(self.python):
            self._readable += _installation(Path(self.python))
        if self._network:
            self._readable += filter(self._is_ca_file_to_show, set(certificates().values()))

    def command(self, folder: str, seen_as: str) -> list[str]:
        program = shutil.which("bwrap")
        if program is None:
            raise BackendError(
                "terminal.confine needs bubblewrap. Install it, so that bwrap is on the worker's PATH"
            )
        for given in (*self._readable, *[folder] * (folder == seen_as)):
            real = Path(given).resolve()
            if real == Path("/") or any(map(real.is_relative_to, self._private)):
                raise BackendError(
                    f"A confined session cannot be given {given}, which has the worker's own files"
                )
        # As the first process, the guest takes every other with it however it ends.
        argv = [program, "--unshare-all", *["--share-net"] * self._network, "--as-pid-1", "--cap-drop", "ALL"]
        argv += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--tmpfs",
            "/tmp",
            "--tmpfs",
            "/var/tmp",
            "--tmpfs",
            HOME,
        ]
        for path in self._readable:
            argv += ["--ro-bind", path, path, *self._masks(path, path, "--ro-bind")]
        return [*argv, "--bind", folder, seen_as, *self._masks(folder, seen_as, "--bind"), "--"]

    def variables(self) -> dict[str, str]:
        given = variables.scrubbed()
        folders = [*filter(self._is_visible, given["PATH"].split(":")), "/usr/bin", "/bin"]
        if os.path.isabs(self.python):
            folders.insert(0, os.path.dirname(self.python))
        dropped = {name for name, path in certificates().items() if not self._is_visible(path)}
        if not self._network:
            dropped |= proxies().keys()
        kept = {
            name: value
            for name, value in given.items()
            if not name.startswith(("XDG_", "TMPDIR")) and name not in dropped
        }
        return kept | {"PATH": ":".join(dict.fromkeys(folders)), "HOME": HOME}

    def _is_visible(self, path: str) -> bool:
        return any(Path(path).is_relative_to(readable) for readable in self._readable)

    def _is_ca_file_to_show(self, path: str) -> bool:
        file = Path(path)
        if not file.is_absolute() or self._is_visible(path):
            return False
        with suppress(OSError):
            is_private = any(map(file.resolve().is_relative_to, self._private))
            return file.is_file() and not is_private and b"PRIVATE KEY" not in file.read_bytes()
        return False

    def _masks(self, folder: str, seen_as: str, bind: str) -> list[str]:
        """Covers the worker's own files where they lie inside a folder that the sandbox gets."""
        root = Path(folder).resolve()
        inside = {
            path.relative_to(root) for path in self._private if path.is_relative_to(root) and path.exists()
        }
        outermost = sorted(path for path in inside if inside.isdisjoint(path.parents))
        # A mount point cannot be renamed, so no folder on the way can be swapped for one with another file.
        on_the_way = sorted({parent for path in outermost for parent in path.parents[:-1]})
        argv = [word for path in on_the_way for word in (bind, str(root / path), str(seen_as / path))]
        for path in outermost:
            argv += ["--tmpfs"] if (root / path).is_dir() else ["--ro-bind", os.devnull]
            argv.append(str(seen_as / path))
        return argv


def _installation(python: Path) -> list[str]:
    """Not the whole prefix, which may be a home folder's `.local`."""
    folders = (python.parent, Path(sys.base_prefix, "lib"), Path(sys.base_prefix, "include"))
    return [str(folder) for folder in folders if folder.is_dir()]
