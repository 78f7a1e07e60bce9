"""A session's directory, variables, functions and aliases, which each command starts from and may change."""

from __future__ import annotations

import codecs
import os
import re

from . import shell_definitions
from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shell_definitions import Definitions

COMMAND_FD, STATE_FD = 230, 231
MAX_VARIABLE_BYTES = 128 * 1024 - 1  # Linux starts no process that is given a longer one
MAX_ENVIRONMENT_BYTES = 1024 * 1024
PAGERS = {"PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat", "SYSTEMD_PAGER": "cat", "AWS_PAGER": ""}
DEFAULT_VARIABLES = {
    "LANG": "en_US.UTF-8" if os.uname().sysname == "Darwin" else "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    **PAGERS,
}
# The shell's own bookkeeping, and options that would carry strict mode into the next command.
_UNSAVED_VARIABLES = re.compile(r"_|PWD|SHLVL|SHELLOPTS|BASHOPTS|__hermes_\w+")

# The command comes first, then the definitions to restore, each ending in a NUL.
_READ = f"IFS= LC_ALL=C builtin read -r -u {COMMAND_FD} -d ''"
BACKGROUND_SCRIPT = (
    f"{_READ} __hermes_command; "
    f'while {_READ} __hermes_code; do builtin eval "$__hermes_code"; done 2>/dev/null; '
    f'exec {COMMAND_FD}<&-; builtin shopt -s expand_aliases; builtin eval "$__hermes_command"'
)
# Unexported variables are listed only if there is a function or an alias, or no compgen to find that out.
_STATE = (
    "builtin pwd",
    "builtin export -p",
    "builtin alias -p",
    "builtin declare -f",
    "if builtin compgen -A function -a >/dev/null || (($? > 1)); then builtin declare -p; fi",
)
SAVE_STATE = "{ " + "".join(f'{it}; builtin printf "\\0"; ' for it in _STATE) + f"}} >&{STATE_FD}"
# The state is saved after the command, in case it took the EXIT trap, or by that trap, in case it exits.
_FOREGROUND_SCRIPT = (
    f"builtin trap '{{ [[ ${{__hermes_status-}} ]] || {SAVE_STATE}; }} 2>/dev/null' EXIT; "
    f"{BACKGROUND_SCRIPT}; "
    f"{{ __hermes_status=$? __hermes_command=; builtin set +evx; {SAVE_STATE}; }} 2>/dev/null; "
    'builtin exit "$__hermes_status"'
)
# For a command that may do both: its own EXIT trap gets the saving put in front of it.
_SHARE_EXIT_TRAP = (
    f"__hermes_save() {{ local __hermes_status=$?; {SAVE_STATE}; return $__hermes_status; }}; "
    'trap() { builtin trap "$@" || return; local now; now=$(builtin trap -p EXIT); '
    "[[ $BASH_SUBSHELL != 0 || $now == *__hermes_save* ]] || "
    '{ eval "set -- $now"; builtin trap "{ __hermes_save && :; } 2>/dev/null; ${3-}" EXIT; }; }; '
)


def build_foreground_script(command: str) -> str:
    # These traps mean something else inside a function, so a command that uses them keeps the plain builtin.
    shares_trap = "trap" in command and not re.search(r"\b(RETURN|DEBUG)\b|trap\s+(- )?ERR\b", command)
    return _SHARE_EXIT_TRAP * shares_trap + _FOREGROUND_SCRIPT


_QUOTED = rb""" "[^"\\]*(?:\\.[^"\\]*)*" | \$'[^'\\]*(?:\\.[^'\\]*)*' """
_EXPORT = re.compile(rb"^(?:declare\ -\w+|export)\ (\w+)=(%s)$" % _QUOTED, re.M | re.S | re.X)


class ShellSnapshot:
    """What a command starts with."""

    def __init__(self, variables: dict[str, str], defined: Definitions) -> None:
        self.variables = variables
        self.definitions = defined

    def build_script_input(self, command: bytes) -> bytes:
        code = shell_definitions.build_restore_script(self.definitions)
        if code and "POSIXLY_CORRECT" in self.variables:  # in that mode a function named a-b ends the shell
            code.insert(0, b"__hermes_posix=$POSIXLY_CORRECT; builtin set +o posix")
            code.append(b'builtin export POSIXLY_CORRECT="$__hermes_posix"')
        return b"\0".join([command, *code, b""])


class ShellState:
    def __init__(self, workspace: str, variables: dict[str, str]) -> None:
        self.workspace = workspace
        self.pty_prelude = ""
        """Run before a command that has a terminal."""
        self.variables = {**DEFAULT_VARIABLES, **variables}
        self.definitions: Definitions = {}
        self.startup_notices: list[str] = []
        """What went wrong in the start-up files. The shell's first command reports it."""
        self._cwd = workspace
        self._bash = which("bash", variables.get("PATH", "") + ":/bin:/usr/bin")

    def copy(self, workspace: str) -> ShellState:
        shell = ShellState(workspace, self.variables)
        shell.pty_prelude = self.pty_prelude
        shell.definitions = dict(self.definitions)
        shell.startup_notices = list(self.startup_notices)
        return shell

    def snapshot(self, *, pty: bool) -> ShellSnapshot:
        return ShellSnapshot(
            {**({"TERM": "xterm-256color"} if pty else {}), **self.variables}, dict(self.definitions)
        )

    def bash(self) -> str:
        if self._bash is None:
            raise RequestError(
                "This environment has no bash. Install it to run commands.", "tool_unavailable"
            )
        return self._bash

    def cwd(self, notices: list[str]) -> str:
        if not _can_enter(self._cwd):
            os.makedirs(self.workspace, exist_ok=True)
            notices.append(f"The directory {self._cwd} is gone or closed. You are now in {self.workspace}.")
            self._cwd = self.workspace
        return self._cwd

    def resolve(self, path: str, notices: list[str]) -> str:
        if path == "~" or path.startswith("~/"):
            path = (self.variables.get("HOME") or os.path.expanduser("~")) + path[1:]
        return path if os.path.isabs(path) else os.path.join(self.cwd(notices), path)

    def workdir(self, workdir: str | None, notices: list[str]) -> str:
        path = self.resolve(workdir, notices) if workdir else self.cwd(notices)
        if not _can_enter(path):
            raise RequestError(
                f"The workdir {workdir} is not a directory that can be entered.", exit_code=126
            )
        return path

    def apply_saved_state(
        self,
        saved: bytes,
        before: ShellSnapshot,
        notices: list[str],
        *,
        cwd: str | None,
        all_variables: bool = False,
    ) -> bool:
        """Takes what a command changed, and only that, so that concurrent commands do not undo each other.

        `before` and `cwd` are what it started with. With no `cwd`, its directory is ignored.
        Says whether the command saved its state at all.
        """
        # The last field may be cut short, if the unexported variables were too large to take.
        fields = saved.split(b"\0")
        end = len(fields) // len(_STATE) * len(_STATE)
        if not end:
            return False
        directory, exports, *printed = fields[end - len(_STATE) : end]
        new_cwd = os.fsdecode(directory[:-1])
        if cwd is not None and new_cwd != cwd and os.path.isabs(new_cwd):
            self._cwd = new_cwd
        self._merge_exports(exports, before.variables, notices)
        defined = shell_definitions.parse(*printed, all_variables=all_variables)
        if defined != before.definitions:
            self._merge_definitions(defined, before.definitions, notices)
        return True

    def _merge_definitions(self, after: Definitions, before: Definitions, notices: list[str]) -> None:
        for key in before.keys() - after.keys():
            self.definitions.pop(key, None)
        size = sum(map(len, self.definitions.values()))
        too_large = []
        for key, code in after.items():
            if before.get(key) == code:
                continue
            size -= len(self.definitions.pop(key, b""))
            if size + len(code) > shell_definitions.MAX_BYTES:
                too_large.append(key[1].decode(errors="replace"))
            else:
                self.definitions[key] = code
                size += len(code)
        if too_large:
            notices.append(
                f"{', '.join(too_large[:5])}{' and more' * (len(too_large) > 5)} could not be kept: "
                "functions, aliases and their variables may take "
                f"{shell_definitions.MAX_BYTES >> 20} MiB in all."
            )

    def _merge_exports(self, exports: bytes, variables: dict[str, str], notices: list[str]) -> None:
        exported = {name.decode(): _unquote(value) for name, value in _EXPORT.findall(exports)}
        for name in variables.keys() - exported.keys():
            if name.isidentifier():
                self.variables.pop(name, None)
        size = sum(len(os.fsencode(name + value)) for name, value in self.variables.items())
        for name, value in exported.items():
            if variables.get(name) == value or _UNSAVED_VARIABLES.fullmatch(name):
                continue
            length = len(os.fsencode(f"{name}={value}"))
            if length > MAX_VARIABLE_BYTES or size + length > MAX_ENVIRONMENT_BYTES:
                notices.append(f"The variable {name} was not kept: no command could start with one so large.")
            else:
                self.variables[name] = value
                size += length


def which(name: str, search_path: str) -> str | None:
    candidates = (os.path.join(folder, name) for folder in search_path.split(":") if os.path.isabs(folder))
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _can_enter(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.X_OK)


def _unquote(word: bytes) -> str:
    if word.startswith(b'"'):
        return os.fsdecode(re.sub(rb'\\([\\"$`])', rb"\1", word[1:-1]) if b"\\" in word else word[1:-1])
    escaped = re.sub(rb"\\(.)", lambda found: b"\\033" if found[1] in b"Ee" else found[0], word[2:-1])
    return os.fsdecode(codecs.escape_decode(escaped)[0])
