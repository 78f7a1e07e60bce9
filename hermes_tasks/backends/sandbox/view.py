"""Decides which of the worker's files a sandbox can read. Anything not listed here is out of its reach."""

import glob
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hermes_tasks.backends import variables
from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.sandbox import programs
from hermes_tasks.config.network import certificates, proxies
from hermes_tasks.config.terminal import Terminal

_SYSTEM = "/bin /sbin /lib /lib32 /lib64 /libx32"
# What programs need in order to run. The rest of /etc has the machine's secrets, and maybe our configuration.
_FROM_ETC = (
    "alternatives ld.so.* passwd group nsswitch.conf hosts resolv.conf localtime timezone os-release "
    "protocols services mime.types terminfo fonts python3* java-* ssl/certs ssl/openssl.cnf ca-certificates "
    "pki/ca-trust pki/tls/certs"
)
# The default sandbox replaces running without one, so more programs have to work in it.
_MORE_FROM_ETC = (
    "gai.conf host.conf hostname debian_version *-release shells magic* locale.alias inputrc perl R php mono "
    "texmf ImageMagick-* libreoffice chromium* papersize groff manpath.config xml crypto-policies gnutls "
    "ssl/cert.pem pki/tls/cert.pem pki/tls/openssl.cnf ssh/ssh_known_hosts maven/m2.conf maven/logging"
)
_HARDWARE_AND_PACKAGES = "/sys/devices /sys/class /sys/bus /sys/module /sys/kernel/mm /nix/store /gnu/store"
# The rest of /usr and /usr/local may be an application or a server, with its settings and data.
_FROM_USR = (
    "bin sbin lib lib32 lib64 libx32 libexec include share games man *-linux-* *-mingw32 cuda* texlive "
    "*ssl*/lib* *ssl*/cert* *ssl*/openssl.cnf"
)
# Folders that only a package manager fills.
_PACKAGED = re.compile(r"^(/usr)?/(s?bin|lib\w*)(/|$)|/(lib|lib64|include|share|node_modules)$")
# Where people set variables, and so secrets, in a virtual environment's `bin` and in conda.
_ACTIVATION_FILES = "*activate activate.*"
_CONDA_SETTINGS = (
    "bin/*activate .condarc condarc condarc.d/* conda-meta/state etc/conda/*activate.d/* "
    "etc/conda/env_vars.d/*"
)
_PACKAGE_SETTINGS = "pip.conf xdg/pip/* uv/uv.toml npmrc gitconfig gitattributes maven/*.xml conda/*condarc"
_CREDENTIAL = re.compile(
    rb"(?i)://[^/\s]{1,999}@|/t/[\w-]{8}"
    rb"|(?-i:(KEY|TOKEN|SECRET|PASSW(OR)?D|_PASS|CREDENTIALS?)\b)"
    rb"|(password|token|_auth|secret|authorization|extraheader)\w{0,9} *[=:>]"
)
_SHIMS = re.compile(r"(?P<root>/.*/\.?(?P<manager>pyenv|rbenv|nodenv))/shims/?")
_XML_COMMENT = re.compile(rb"<!--.*?-->", re.S)
_SECRET_NAME = re.compile(r"(?i)^\.env|\.(env|pem|key)$|secret|credential|token")


class SandboxView:
    """The files that a sandbox can read, and the environment variables that go with them."""

    def __init__(self, terminal: Terminal, private: Iterable[Path], cwd: str | None) -> None:
        """`private` lists the worker's own files, which stay hidden wherever they are."""
        self._terminal = terminal
        self.is_strict = bool(terminal.confine)
        self.private = [path.resolve() for path in private]
        # The worker's own Python, without its virtual environment.
        self.python = os.path.expanduser(terminal.python or "") or os.path.realpath(sys.executable)
        self._toolchain_variables: dict[str, str] = {}
        self.hidden = list(self.private)
        """The files and folders to hide, even where they are inside a readable folder."""
        self._confine_paths = [os.path.abspath(os.path.expanduser(path)) for path in terminal.confine_paths]
        for path in (*self._confine_paths, *filter(None, [cwd])):
            if self._is_private(path):
                raise BackendError(f"A sandbox cannot be given {path}, which has the worker's own files")
        self.readable = [*_glob_existing(_SYSTEM), *_glob_existing(_FROM_ETC, "/etc"), *self._confine_paths]
        if self.is_strict:
            self._add_strict()
        else:
            self._add_default()
        if terminal.sandbox_has_network:
            self._add(filter(_is_ca_file, certificates().values()))

    def variables(self, home: str) -> dict[str, str]:
        """Return the guest's environment variables, without those that point at what it cannot reach."""
        given = variables.scrubbed()
        python = [os.path.dirname(self.python)] if os.path.isabs(self.python) else []
        folders = given["PATH"].split(":")
        if self.is_strict:
            folders = [*python, *filter(self.is_readable, folders)]
        dropped = {name for name, path in certificates().items() if not self.is_readable(path)}
        if not self._terminal.sandbox_has_network:
            dropped |= proxies().keys()
        kept = {
            name: value
            for name, value in given.items()
            if not name.startswith(("XDG_", "TMPDIR")) and name not in dropped
        }
        if os.geteuid() == 0:  # as root, tar would try to chown files, which needs a capability
            kept["TAR_OPTIONS"] = "--no-same-owner"
        search_path = ":".join(dict.fromkeys([*folders, "/usr/bin", "/bin"]))
        return kept | self._toolchain_variables | {"PATH": search_path, "HOME": home}

    def init_files(self) -> list[str]:
        """Return `shell_init_files` with `~` as the worker's home, since the session's home starts empty."""
        names = self._terminal.shell_init_files
        return [os.path.expanduser(re.sub(r"^\$(HOME|\{HOME\})/", "~/", name)) for name in names]

    def is_readable(self, path: str) -> bool:
        return any(path == it or path.startswith(f"{it}/") for it in self.readable)

    def _add_strict(self) -> None:
        self.readable.insert(0, "/usr")
        if not self._terminal.python and not self.is_readable(self.python):
            # Not the whole prefix, which may be a home folder's `.local`.
            self._add([os.path.dirname(self.python), *_glob_existing("lib include", sys.base_prefix)])

    def _add_default(self) -> None:
        self._add([*_glob_existing(_FROM_USR, "/usr"), *_glob_existing(_FROM_USR, "/usr/local")])
        self._add(_library_folders())
        self._add([*_glob_existing(_MORE_FROM_ETC, "/etc"), *_glob_existing(_HARDWARE_AND_PACKAGES)])
        self._add(filter(_has_no_credential, _glob_existing(_PACKAGE_SETTINGS, "/etc")))
        init_files = [it for it in self.init_files() if os.path.isabs(it) and os.path.isfile(it)]
        self._add(init_files)
        needed = programs.find_required_paths(
            variables.scrubbed()["PATH"], filter(os.path.isabs, [self.python])
        )
        self._add(sorted(map(str, needed)))
        asked_for = {Path(it).resolve() for it in (*init_files, *self._confine_paths)}
        for folder in map(str, needed):
            if not _PACKAGED.search(folder):
                self.hidden += (it for it in _find_secret_files(folder) if it not in asked_for)
        with suppress(OSError):  # a gateway that starts its own worker has its .env there
            self.hidden += Path.cwd().glob(".env*")
        self._add_toolchains()

    def _add_toolchains(self) -> None:
        """Point toolchains at their files. They would look under `HOME`, which differs in the sandbox."""
        rustup = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
        if os.path.isdir(f"{rustup}/toolchains"):
            self._add([rustup])
            self._toolchain_variables["RUSTUP_HOME"] = rustup
        for shims in filter(None, map(_SHIMS.fullmatch, variables.scrubbed()["PATH"].split(":"))):
            self._toolchain_variables[f"{shims['manager'].upper()}_ROOT"] = shims["root"]
            # Disable rehashing. The shims are read-only, so pip and gem would fail after each install.
            self._toolchain_variables[f"BASH_FUNC_{shims['manager']}-rehash%%"] = "() { :; }"
        user_base = os.path.expanduser("~/.local")
        if self.is_readable(f"{user_base}/lib") and _glob_existing("lib/python*/site-packages/*", user_base):
            self._toolchain_variables["PYTHONUSERBASE"] = user_base
        if os.path.exists("/etc/gitconfig") and not self.is_readable("/etc/gitconfig"):
            self._toolchain_variables["GIT_CONFIG_NOSYSTEM"] = "1"  # git stops at a file that it cannot read

    def _add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not (self.is_readable(path) or self._is_private(path)):
                self.readable.append(path)

    def _is_private(self, path: str) -> bool:
        real = os.path.join(os.path.realpath(path), "")
        return real == "/" or any(real.startswith(f"{it}/") for it in self.private)


def _glob_existing(patterns: str, folder: str = "/") -> list[str]:
    """Return the existing paths under `folder` that match any of the space-separated `patterns`."""
    found = (glob.glob(os.path.join(glob.escape(folder), it)) for it in patterns.split())
    return [path for paths in found for path in sorted(paths) if os.path.exists(path)]


def _library_folders() -> list[str]:
    """Return the folders that the dynamic linker searches, such as a GPU driver's."""
    lines: list[str] = []
    for file in _glob_existing("ld.so.conf ld.so.conf.d/*.conf", "/etc"):
        with suppress(OSError):
            lines += Path(file).read_text(errors="replace").splitlines()
    return [os.path.normpath(it) for it in map(str.strip, lines) if os.path.isabs(it) and os.path.isdir(it)]


def _find_secret_files(folder: str) -> list[Path]:
    """Return the files in a program folder that are named like a secret, or that set one."""
    named: list[Path] = []
    with suppress(OSError):
        named = [Path(folder, name) for name in os.listdir(folder) if _SECRET_NAME.search(name)]
    settings = _glob_existing(_ACTIVATION_FILES, folder)
    if os.path.isdir(f"{folder}/conda-meta"):
        for prefix in (folder, *_glob_existing("envs/*", folder)):
            settings += _glob_existing(_CONDA_SETTINGS, prefix)
    found = [it for it in named if os.path.isfile(it) and not _is_code(it)]
    found += (Path(it) for it in settings if os.path.isfile(it) and not _has_no_credential(it))
    return [it.resolve() for it in found]


def _is_code(path: Path) -> bool:
    return (".so" in path.suffixes or os.access(path, os.X_OK)) and programs.has_program_header(path)


def _is_ca_file(path: str) -> bool:
    with suppress(OSError):
        return os.path.isabs(path) and os.path.isfile(path) and b"PRIVATE KEY" not in Path(path).read_bytes()
    return False


def _has_no_credential(path: str) -> bool:
    with suppress(OSError):
        return not _CREDENTIAL.search(_XML_COMMENT.sub(b"", Path(path).read_bytes()))
    return False
