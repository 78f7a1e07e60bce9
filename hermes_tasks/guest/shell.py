"""A session's directory and exported variables, which each command starts from and may change."""

from __future__ import annotations

import codecs
import os
import re

from .requests import RefusalError

COMMAND_FD, STATE_FD = 230, 231
MAX_VARIABLE = 128 * 1024 - 1  # Linux starts no process that is given a longer one
MAX_VARIABLES = 1024 * 1024
DEFAULT_VARIABLES = {
    "LANG": "en_US.UTF-8" if os.uname().sysname == "Darwin" else "C.UTF-8",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "SYSTEMD_PAGER": "cat",
    "AWS_PAGER": "",
    "PYTHONUNBUFFERED": "1",
}
# The shell's own bookkeeping, and options that would carry strict mode into the next command.
_NOT_KEPT = re.compile(r"_|PWD|SHLVL|SHELLOPTS|BASHOPTS|__hermes_\w+")

_READ = f"IFS= LC_ALL=C read -r -d '' __hermes_command <&{COMMAND_FD}; exec {COMMAND_FD}<&-"
BACKGROUND_SCRIPT = f'{_READ}; eval "$__hermes_command"'
# The state is saved after the command, in case it took the EXIT trap, and by that trap, in case it exits.
_SAVE = f'{{ builtin pwd; builtin printf "\\0"; builtin export -p; builtin printf "\\0"; }} >&{STATE_FD}'
_FOREGROUND_SCRIPT = (
    f"builtin trap '{{ {_SAVE}; }} 2>/dev/null' EXIT; {BACKGROUND_SCRIPT}; "
    f'{{ __hermes_status=$?; builtin set +evx; {_SAVE}; }} 2>/dev/null; builtin exit "$__hermes_status"'
)
# For a command that may do both: its own EXIT trap gets the saving put in front of it.
_SHARE_EXIT_TRAP = (
    f"__hermes_save() {{ local status=$?; {_SAVE}; return $status; }}; "
    'trap() { builtin trap "$@" || return; local now; now=$(builtin trap -p EXIT); '
    "[[ $BASH_SUBSHELL != 0 || $now == *__hermes_save* ]] || "
    '{ eval "set -- $now"; builtin trap "{ __hermes_save && :; } 2>/dev/null; ${3-}" EXIT; }; }; '
)


def foreground_script(command: str) -> str:
    # These traps mean something else inside a function, so a command that uses them keeps the plain builtin.
    shares = "trap" in command and not re.search(r"\b(RETURN|DEBUG)\b|trap\s+(- )?ERR\b", command)
    return _SHARE_EXIT_TRAP * shares + _FOREGROUND_SCRIPT


_QUOTED = rb""" "[^"\\]*(?:\\.[^"\\]*)*" | \$'[^'\\]*(?:\\.[^'\\]*)*' """
_EXPORT = re.compile(rb"^(?:declare\ -\w+|export)\ (\w+)=(%s)$" % _QUOTED, re.M | re.S | re.X)


class Shell:
    def __init__(self, workspace: str, variables: dict[str, str], terminal_prelude: str) -> None:
        self.workspace = workspace
        self.terminal_prelude = terminal_prelude
        """Run before a command that has a terminal."""
        self.variables = {**DEFAULT_VARIABLES, **variables}
        self._cwd = workspace
        self._bash = which("bash", variables.get("PATH", "") + ":/bin:/usr/bin")

    def bash(self) -> str:
        if self._bash is None:
            raise RefusalError(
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
            raise RefusalError(
                f"The workdir {workdir} is not a directory that can be entered.", exit_code=126
            )
        return path

    def absorb(self, saved: bytes, cwd: str | None, variables: dict[str, str], notices: list[str]) -> bool:
        """Takes what a command changed, and only that, so that concurrent commands do not undo each other.

        `cwd` and `variables` are what it started with. With no `cwd`, its directory is ignored.
        Says whether the command saved its state at all.
        """
        fields = saved.split(b"\0")[:-1]
        if len(fields) < 2:
            return False
        directory, exports = fields[len(fields) // 2 * 2 - 2 :][:2]
        new_cwd = os.fsdecode(directory[:-1])
        if cwd is not None and new_cwd != cwd and os.path.isabs(new_cwd):
            self._cwd = new_cwd
        exported = {name.decode(): _unquote(value) for name, value in _EXPORT.findall(exports)}
        for name in variables.keys() - exported.keys():
            if name.isidentifier():
                self.variables.pop(name, None)
        size = sum(len(os.fsencode(name + value)) for name, value in self.variables.items())
        for name, value in exported.items():
            if variables.get(name) == value or _NOT_KEPT.fullmatch(name):
                continue
            length = len(os.fsencode(f"{name}={value}"))
            if length > MAX_VARIABLE or size + length > MAX_VARIABLES:
                notices.append(f"The variable {name} was not kept: no command could start with one so large.")
            else:
                self.variables[name] = value
                size += length
        return True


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
