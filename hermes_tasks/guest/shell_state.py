"""The shell state that carries over between commands: directory, variables, functions and aliases.

No bash process outlives its command. Each command's bash reads the command and the saved definitions from
`COMMAND_FD`. A foreground command prints its final state to `STATE_FD`.
"""

from __future__ import annotations

import codecs
import os
import re

from . import shell_definitions
from .requests import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .shell_definitions import Definitions

COMMAND_FD, STATE_FD = 230, 231
MAX_VARIABLE_BYTES = 128 * 1024 - 1  # Linux refuses to start a process with a longer variable
MAX_ENVIRONMENT_BYTES = 1024 * 1024
DEFAULT_TERM = "xterm-256color"
PAGERS = {"PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat", "SYSTEMD_PAGER": "cat", "AWS_PAGER": ""}
DEFAULT_VARIABLES = {
    "LANG": "en_US.UTF-8" if os.uname().sysname == "Darwin" else "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    **PAGERS,
}
# bash's own bookkeeping, and options that would carry strict mode into the next command.
_UNSAVED_VARIABLES = re.compile(r"_|PWD|SHLVL|SHELLOPTS|BASHOPTS|__hermes_\w+")
_LOADED_CODE_VARIABLES = frozenset(
    ("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT", "LD_DEBUG", "LD_TRACE_LOADED_OBJECTS", "BASH_ENV")
)
"""These take effect before bash reads a command, so a bad value cannot be unset by one."""

# The input is the command and then the definitions to restore, each terminated by a NUL.
_READ = f"IFS= LC_ALL=C builtin read -r -u {COMMAND_FD} -d ''"
BACKGROUND_SCRIPT = (
    f"{_READ} __hermes_command; "
    f'while {_READ} __hermes_code; do builtin eval "$__hermes_code"; done 2>/dev/null; '
    f'exec {COMMAND_FD}<&-; builtin shopt -s expand_aliases; builtin eval "$__hermes_command"'
)
# Unexported variables are listed only if a function or an alias exists, or if compgen is not available to
# check.
_STATE = (
    "builtin pwd",
    "builtin export -p",
    "builtin alias -p",
    "builtin declare -f",
    "if builtin compgen -A function -a >/dev/null || (($? > 1)); then builtin declare -p; fi",
)
SAVE_STATE = "{ " + "".join(f'{it}; builtin printf "\\0"; ' for it in _STATE) + f"}} >&{STATE_FD}"
# The state is saved right after the command, in case the command replaced the EXIT trap. The trap saves it if
# the command calls `exit`.
_FOREGROUND_SCRIPT = (
    f"builtin trap '{{ [[ ${{__hermes_status-}} ]] || {SAVE_STATE}; }} 2>/dev/null' EXIT; "
    f"{BACKGROUND_SCRIPT}; "
    f"{{ __hermes_status=$? __hermes_command=; builtin set +evx; {SAVE_STATE}; }} 2>/dev/null; "
    'builtin exit "$__hermes_status"'
)
# For a command that may both set an EXIT trap and exit: `trap` is wrapped to save the state before that trap
# runs.
_SHARE_EXIT_TRAP = (
    f"__hermes_save() {{ local __hermes_status=$?; {SAVE_STATE}; return $__hermes_status; }}; "
    'trap() { builtin trap "$@" || return; local now; now=$(builtin trap -p EXIT); '
    "[[ $BASH_SUBSHELL != 0 || $now == *__hermes_save* ]] || "
    '{ eval "set -- $now"; builtin trap "{ __hermes_save && :; } 2>/dev/null; ${3-}" EXIT; }; }; '
)


def build_foreground_script(command: str) -> str:
    # RETURN, DEBUG and ERR traps behave differently inside a function, so a command that uses them gets the
    # plain builtin.
    shares_trap = "trap" in command and not re.search(r"\b(RETURN|DEBUG)\b|trap\s+(- )?ERR\b", command)
    return _SHARE_EXIT_TRAP + _FOREGROUND_SCRIPT if shares_trap else _FOREGROUND_SCRIPT


_QUOTED = rb""" "[^"\\]*(?:\\.[^"\\]*)*" | \$'[^'\\]*(?:\\.[^'\\]*)*' """
_EXPORT = re.compile(rb"^(?:declare\ -\w+|export)\ (\w+)=(%s)$" % _QUOTED, re.M | re.S | re.X)


class StartState:
    """The variables and definitions that a command starts with."""

    def __init__(self, variables: dict[str, str], defined: Definitions) -> None:
        self.variables = variables
        self.definitions = defined

    def build_script_input(self, command: bytes) -> bytes:
        """Return what the wrapper script reads from `COMMAND_FD`."""
        code = shell_definitions.build_restore_script(self.definitions)
        # In POSIX mode, defining a function named a-b ends the shell.
        if code and "POSIXLY_CORRECT" in self.variables:
            code.insert(0, b"__hermes_posix=$POSIXLY_CORRECT; builtin set +o posix")
            code.append(b'builtin export POSIXLY_CORRECT="$__hermes_posix"')
        return b"\0".join([command, *code, b""])


class ShellState:
    """One session's working directory, exported variables, functions and aliases.

    Methods that take `notices` append to it whatever the model should be told.
    """

    def __init__(self, workspace: str, variables: dict[str, str]) -> None:
        self.workspace = workspace
        self.pty_prelude = ""
        """bash code to run before a command that has a terminal."""
        self.variables = {**DEFAULT_VARIABLES, **variables}
        self.definitions: Definitions = {}
        self.startup_notices: list[str] = []
        """Notices about problems in the start-up files. The session's first command reports them."""
        self.session_variables: dict[str, str] = {}
        """The session's `env`, as last applied."""
        self.directory = workspace
        """The working directory, which may be gone. `cwd` checks that."""
        self.loads = 0
        """How often a saved state has been loaded into this shell while it was in use."""
        self._initial_variables = variables
        self._bash = which("bash", variables.get("PATH", "") + ":/bin:/usr/bin")

    def copy(self, workspace: str) -> ShellState:
        shell = ShellState(workspace, self.variables)
        shell.pty_prelude = self.pty_prelude
        shell.definitions = dict(self.definitions)
        shell.startup_notices = list(self.startup_notices)
        return shell

    def reset(self, initial: ShellState) -> None:
        """Undo whatever commands have done."""
        self.directory = self.workspace
        self.variables = {**initial.variables, **self.session_variables}
        self.definitions = dict(initial.definitions)

    def update(
        self,
        variables: dict[str, str | None],
        definitions: dict[tuple[int, bytes], bytes | None],
        notices: list[str],
    ) -> None:
        """Set variables and definitions as far as the limits allow, and remove those that are None."""
        for name in [name for name, value in variables.items() if value is None]:
            self.variables.pop(name, None)
        self._set_variables({name: it for name, it in variables.items() if it is not None}, notices)
        removed = {key: b"" for key, code in definitions.items() if code is None}
        self._merge_definitions(
            {key: it for key, it in definitions.items() if it is not None}, removed, notices
        )

    def list_risky_variables(self) -> list[str]:
        """Return the variables that commands have set, and that can keep bash from starting."""
        names = _LOADED_CODE_VARIABLES & self.variables.keys()
        return sorted(it for it in names if self.variables[it] != self._get_initial_value(it))

    def reset_variables(self, names: list[str]) -> None:
        self.update({it: self._get_initial_value(it) for it in names}, {}, [])

    def _get_initial_value(self, name: str) -> str | None:
        return self.session_variables.get(name, self._initial_variables.get(name))

    def set_session_variables(self, given: dict[str, str], initial: dict[str, str]) -> None:
        """Apply what has changed in the session's `env`, and keep what commands have done to the rest.

        A variable that `env` no longer has goes back to its value in `initial`.
        """
        before, self.session_variables = self.session_variables, given
        for name in before.keys() - given.keys():
            self.variables.pop(name, None)
            if name in initial:
                self.variables[name] = initial[name]
        self.variables.update({name: value for name, value in given.items() if before.get(name) != value})

    def export(self) -> dict[str, Any]:
        """Return the state that `restore` needs after the guest's code has been replaced."""
        return {
            "cwd": self.directory,
            "variables": self.variables,
            "session_variables": self.session_variables,
            "definitions": self.definitions,
            "startup_notices": self.startup_notices,
            "loads": self.loads,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.directory, self.variables = saved["cwd"], saved["variables"]
        self.session_variables, self.loads = saved["session_variables"], saved["loads"]
        self.definitions, self.startup_notices = saved["definitions"], saved["startup_notices"]

    def start_state(self, *, pty: bool) -> StartState:
        return StartState(
            {**({"TERM": DEFAULT_TERM} if pty else {}), **self.variables}, dict(self.definitions)
        )

    def bash(self) -> str:
        if self._bash is None:
            raise RequestError(
                "This environment has no bash. Install it to run commands.", "tool_unavailable"
            )
        return self._bash

    def cwd(self, notices: list[str], *, peek: bool = False) -> str:
        """Return the working directory. If it can no longer be entered, move to the workspace first.

        A request whose notices no model reads must `peek`. The session then stays where it is, so that the
        model's next call still gets the notice.
        """
        if _can_enter(self.directory):
            return self.directory
        os.makedirs(self.workspace, exist_ok=True)
        outcome = f"{self.workspace} is used instead" if peek else f"You are now in {self.workspace}"
        notices.append(f"The directory {self.directory} is gone or closed. {outcome}.")
        if not peek:
            self.directory = self.workspace
        return self.workspace

    def move_to(self, directory: str) -> bool:
        """Make `directory` the working directory if it can be entered. Return whether that is a change."""
        is_change = directory != self.directory and _can_enter(directory)
        if is_change:
            self.directory = directory
        return is_change

    def digest_changes(self, initial: ShellState) -> str:
        """Return a digest of what commands have done to the variables and definitions, or "" if nothing."""
        before = {**initial.variables, **self.session_variables}
        names = (before.keys() | self.variables.keys()) - {"OLDPWD"}
        changes: list[object] = [
            (it, self.variables.get(it)) for it in sorted(names) if self.variables.get(it) != before.get(it)
        ]
        defined, initially_defined = (
            shell_definitions.drop_imported_functions(it.definitions, before) for it in (self, initial)
        )
        if defined != initially_defined:
            changes.append(sorted(defined.items()))
        if not changes:
            return ""
        import hashlib  # few guests need it

        return hashlib.sha256(ascii(changes).encode()).hexdigest()[:32]

    def resolve(self, path: str, notices: list[str], *, peek: bool = False) -> str:
        """Expand `~` in `path`, and make it absolute from the working directory."""
        if path == "~" or path.startswith("~/"):
            path = (self.variables.get("HOME") or os.path.expanduser("~")) + path[1:]
        return path if os.path.isabs(path) else os.path.join(self.cwd(notices, peek=peek), path)

    def workdir(self, workdir: str | None, notices: list[str], *, peek: bool = False) -> str:
        """Return the directory in which a command with this `workdir` argument starts."""
        path = self.resolve(workdir, notices, peek=peek) if workdir else self.cwd(notices, peek=peek)
        if not _can_enter(path):
            raise RequestError(
                f"The workdir {workdir} is not a directory that can be entered.", exit_code=126
            )
        return path

    def apply_saved_state(
        self,
        saved: bytes,
        before: StartState,
        notices: list[str],
        *,
        cwd: str | None,
        all_variables: bool = False,
    ) -> bool:
        """Merge the state that a command saved. Return False if it saved none.

        Only the command's own changes are applied, so concurrent commands do not undo each other's. `before`
        and `cwd` are what the command started with. If `cwd` is None, its final directory is ignored.
        """
        # The last field may be truncated, if the unexported variables were too large.
        fields = saved.split(b"\0")
        end = len(fields) // len(_STATE) * len(_STATE)
        if not end:
            return False
        directory, exports, *printed = fields[end - len(_STATE) : end]
        new_cwd = os.fsdecode(directory[:-1])
        if cwd is not None and new_cwd != cwd and os.path.isabs(new_cwd):
            self.directory = new_cwd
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
            names = ", ".join(too_large[:5]) + (" and more" if len(too_large) > 5 else "")
            notices.append(
                f"{names} could not be kept: "
                "functions, aliases and their variables may take "
                f"{shell_definitions.MAX_BYTES >> 20} MiB in all."
            )

    def _merge_exports(self, exports: bytes, variables: dict[str, str], notices: list[str]) -> None:
        exported = {name.decode(): _unquote(value) for name, value in _EXPORT.findall(exports)}
        for name in variables.keys() - exported.keys():
            if name.isidentifier():
                self.variables.pop(name, None)
        self._set_variables({name: it for name, it in exported.items() if variables.get(name) != it}, notices)

    def _set_variables(self, changed: dict[str, str], notices: list[str]) -> None:
        size = sum(len(os.fsencode(name + value)) for name, value in self.variables.items())
        for name, value in changed.items():
            if _UNSAVED_VARIABLES.fullmatch(name):
                continue
            length = len(os.fsencode(f"{name}={value}"))
            if length > MAX_VARIABLE_BYTES or size + length > MAX_ENVIRONMENT_BYTES:
                notices.append(f"The variable {name} was not kept: no command could start with one so large.")
            else:
                self.variables[name] = value
                size += length


def which(name: str, search_path: str) -> str | None:
    """Return the path of an executable, searching only the absolute folders of `search_path`."""
    candidates = (os.path.join(folder, name) for folder in search_path.split(":") if os.path.isabs(folder))
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _can_enter(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.X_OK)


def _unquote(word: bytes) -> str:
    """Decode a value as `export -p` prints it: "..." or $'...'."""
    if word.startswith(b'"'):
        return os.fsdecode(re.sub(rb'\\([\\"$`])', rb"\1", word[1:-1]) if b"\\" in word else word[1:-1])
    escaped = re.sub(rb"\\(.)", lambda found: b"\\033" if found[1] in b"Ee" else found[0], word[2:-1])
    return os.fsdecode(codecs.escape_decode(escaped)[0])
