"""Confinement on the local backend: a sandbox with what is listed here, and no more of the machine."""

import glob
import os
import shutil
import sys
from pathlib import Path

from hermes_tasks.backends import variables
from hermes_tasks.backends.base import BackendError
from hermes_tasks.config.terminal import Terminal

HOME = "/home/session"
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# What programs need in order to run. The rest of /etc has the machine's secrets, and maybe our configuration.
_FROM_ETC = (
    "alternatives ld.so.* passwd group nsswitch.conf hosts resolv.conf localtime timezone os-release "
    "protocols services mime.types terminfo fonts python3* java-* ssl/certs ssl/openssl.cnf ca-certificates "
    "pki/ca-trust pki/tls/certs"
)
_PATH_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class Sandbox:
    def __init__(self, terminal: Terminal, private: list[Path]) -> None:
        self._network = terminal.confine_network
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
        kept = {
            name: value
            for name, value in given.items()
            if not name.startswith(("XDG_", "TMPDIR"))
            and (name not in _PATH_VARIABLES or self._is_visible(value))
        }
        return kept | {"PATH": ":".join(dict.fromkeys(folders)), "HOME": HOME}

    def _is_visible(self, path: str) -> bool:
        return any(Path(path).is_relative_to(readable) for readable in self._readable)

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
