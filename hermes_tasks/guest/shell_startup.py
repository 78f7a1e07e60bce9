"""Sources the login profile and `shell_init_files` once, to build the state that each session starts with."""

from __future__ import annotations

import os
import re
import time

from . import shell_definitions
from .commands import ShellCommand
from .job_runner import JobRunner
from .pipes import discard
from .requests import Request, RequestError
from .shell_state import PAGERS, SAVE_STATE, ShellState, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from .job import Job

FILE_TIMEOUT = 10.0
TOTAL_TIMEOUT = 20.0  # a worker waits 30 s for a guest to start
GRACE_SECONDS = 1.0
SYSTEM_PROFILE = "/etc/profile"
USER_PROFILES = ("~/.bash_profile", "~/.bash_login", "~/.profile")
# No EXIT trap runs when a profile ends in `exec zsh`, so a DEBUG trap saves the state just before.
_SOURCE = (
    f"__hermes_save() {{ {SAVE_STATE}; }}; set -T; "
    """trap 'if [[ $BASH_COMMAND == "exec "* && $BASH_SUBSHELL == 0 ]]; then __hermes_save; fi' DEBUG; . """
)


def build_initial_shell(
    runner: JobRunner, settings: dict[str, Any], on_done: Callable[[ShellState], object]
) -> None:
    """Read the start-up files one after another, and pass the resulting shell to `on_done`."""
    variables = {**settings["default_variables"], **os.environ, **settings["variables"]}
    shell = ShellState(settings["workspace"], variables)
    jobs = _read_files(runner, shell, settings)

    def start_next() -> None:
        if (job := next(jobs, None)) is None:
            on_done(shell)
            return

        def on_change() -> None:
            if job.exit_code is not None:
                job.on_change = lambda: None
                runner.loop.call_later(0, start_next)

        job.on_change = on_change

    start_next()


def _read_files(runner: JobRunner, shell: ShellState, settings: dict[str, Any]) -> Iterator[Job]:
    """Yield the job that reads each file, and go on when that job has ended."""
    given: dict[str, str] = settings["variables"]
    if not (settings["login_profile"] or settings["shell_init_files"]):
        return
    _release_standard_streams()
    pagers = {name: shell.variables[name] for name in PAGERS}
    deadline = time.monotonic() + TOTAL_TIMEOUT
    if settings["login_profile"]:
        yield from _source_login_profile(runner, shell, settings["login_profile"], deadline)
        shell.variables.update({name: value for name, value in given.items() if name != "PATH"})
    for name in settings["shell_init_files"]:
        path = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda it: shell.variables.get(it[1] or it[2], it[0]), name)
        yield from _source(runner, shell, shell.resolve(path, []), deadline)
    shell.variables.update(pagers)
    # Drop aliases that shadow a program. `rm='rm -i'` is meant for a person, and would make a command
    # silently do nothing.
    search_path = shell.variables.get("PATH", "")
    shell.definitions = {
        (kind, name): code
        for (kind, name), code in shell_definitions.drop_unused_variables(shell.definitions).items()
        if kind != shell_definitions.ALIAS or not which(os.fsdecode(name), search_path)
    }


def _source_login_profile(
    runner: JobRunner, shell: ShellState, rules: dict[str, Any], deadline: float
) -> Iterator[Job]:
    """Source the system's and the user's profile, and drop the secrets that they define."""
    before = dict(shell.variables)
    own = [path for path in (shell.resolve(name, []) for name in USER_PROFILES) if os.path.isfile(path)]
    for path in (SYSTEM_PROFILE, *own[:1]):
        old = shell.variables.get("PATH", "")
        yield from _source(runner, shell, path, deadline, workdir=os.path.dirname(path))
        new = shell.variables.get("PATH", "")
        # Merge the two. Debian's profile replaces PATH, and a version manager would outrank the worker's own
        # virtual environment.
        if rules["keep_path_order"]:
            shell.variables["PATH"] = _merge_paths(old, new)
        else:
            shell.variables["PATH"] = _merge_paths(new, old)
    if rules["keep_path_order"]:
        _keep_active_environment(shell.variables, before)
    for name, value in list(shell.variables.items()):
        if before.get(name) != value and _is_withheld(rules["withheld"], name, value):
            del shell.variables[name]
    for (kind, word), code in list(shell.definitions.items()):
        value = os.fsdecode(code.partition(b"=")[2].strip(b'"'))
        if kind == shell_definitions.VARIABLE and _is_withheld(rules["withheld"], os.fsdecode(word), value):
            del shell.definitions[kind, word]


def _keep_active_environment(variables: dict[str, str], before: dict[str, str]) -> None:
    """If the worker was started in a virtual or conda environment, keep that Python first on PATH."""
    first = before.get("PATH", "").partition(":")[0]
    markers = (os.path.join(first, os.pardir, name) for name in ("pyvenv.cfg", "conda-meta"))
    if os.path.isabs(first) and any(map(os.path.exists, markers)):
        variables["PATH"] = ":".join(dict.fromkeys([first, *variables["PATH"].split(":")]))
        for name in {"VIRTUAL_ENV", "CONDA_PREFIX"} - before.keys():
            variables.pop(name, None)


def _is_withheld(pattern: str, name: str, value: str) -> bool:
    """Return whether `name=value` matches `pattern`. A value that is a path is treated as empty."""
    # A key in base64 can also start with a slash, but not with the name of an existing folder.
    top = re.match(r"/[^/:]+", value)
    is_path = value.startswith("~/") or (top is not None and os.path.isdir(top[0]))
    return name != "PATH" and bool(re.match(pattern, f"{name}={'' if is_path else value}"))


def _merge_paths(first: str, second: str) -> str:
    """Merge two PATH values, keeping the order of `first`.

    A folder that only `second` has is inserted before the folder that follows it there.
    """
    merged = list(dict.fromkeys(filter(None, first.split(":"))))
    index = len(merged)
    for folder in reversed(list(dict.fromkeys(filter(None, second.split(":"))))):
        if folder in merged:
            index = merged.index(folder)
        else:
            merged.insert(index, folder)
    return ":".join(merged)


def _source(
    runner: JobRunner, shell: ShellState, path: str, deadline: float, workdir: str | None = None
) -> Iterator[Job]:
    """Source one file, and merge its changes into `shell` when the job that this yields has ended.

    Each file gets its own bash, so a file that exits or hangs does not affect the others.
    """
    if not os.path.isfile(path):
        return
    timeout = min(FILE_TIMEOUT, deadline - time.monotonic())
    if timeout <= 0:
        shell.startup_notices.append(f"{path} was not read, because earlier start-up files took too long.")
        return
    code = _SOURCE + "'" + path.replace("'", "'\\''") + "'"
    request = Request({"command": code, "workdir": workdir, "pty": False}, "", lambda *_: None)
    try:
        command = ShellCommand(runner, shell, request, discard, foreground=True)
    except RequestError:  # there is no bash, and the first command will report that
        return
    shell.startup_notices = request.notices  # `ShellCommand` has moved the earlier notices to the request
    loop, job = runner.loop, command.job
    job.counts_as_activity = False

    def stop() -> None:
        shell.startup_notices.append(f"{path} was stopped after {timeout:.0f} s, so part of it was not read.")
        job.terminate()  # unlike SIGKILL, this lets bash save the state so far

    timers = [loop.call_later(timeout, stop), loop.call_later(timeout + GRACE_SECONDS, job.kill)]
    yield job
    for timer in timers:
        timer.cancel()
    shell.apply_saved_state(
        command.read_saved_state(), command.start_state, shell.startup_notices, cwd=None, all_variables=True
    )


def _release_standard_streams() -> None:
    """Point the standard streams at /dev/null.

    A subreaper would otherwise inherit them, and keep an SSH channel or the guest's listener open.
    """
    devnull = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(devnull, fd)
    os.close(devnull)
