"""The notices that tell a model that its session has a new environment, and what was lost with the old."""

from hermes_tasks.backends.base import Backend, ImageBackend
from hermes_tasks.environments.environment import Environment
from hermes_tasks.store.calls import ClaimedCall

_OTHER_FILES = "It has another workspace, so do not count on the earlier files."
_MOVED = f"The session now runs somewhere else than when it was last open. {_OTHER_FILES}"
_VANISHED = "The workspace is empty, though it had files before. Something outside the session removed them."
_FORGOTTEN = (
    "The session had been closed, or the broker had lost it. Its directory, exported variables and "
    "background processes are reset. Check that its files are still there."
)
_WHY_REPLACED = {
    "age": "The environment had reached its maximum age, and was restarted.",
    "expired": "The environment had expired while idle, and was restarted.",
    "lost": "The environment was lost, and was restarted.",
    "memory": "The environment ran out of memory, and was restarted.",
    "protocol": "The environment was restarted, because another version of hermes-tasks had started it.",
    "settings": "The environment was restarted, because its settings have changed.",
    "stopped": "The environment was restarted, because its worker had been stopped.",
}


def new_environment_notices(call: ClaimedCall, environment: Environment) -> list[str]:
    """Return the notices for a session's first call in `environment`."""
    session, record = call.session, environment.record
    if session.last_environment is None:  # the session has run nothing since it was opened
        is_root = session.session_ref.startswith(session.key)
        if is_root and environment.has_lost_files:
            return [_VANISHED]
        if is_root and record.has_moved:
            return [_MOVED]
        return []
    if session.last_environment == "forgotten":
        return [_FORGOTTEN]
    if environment.has_lost_files:
        files = _VANISHED
    elif record.files_kept:
        files = f"The workspace's files are kept.{_describe_lost_files(environment.backend)}"
    else:
        files = _OTHER_FILES
    why = _WHY_REPLACED.get(record.reason, _WHY_REPLACED["lost"])
    return [f"{why} {files} The directory, exported variables and background processes are reset."]


def _describe_lost_files(backend: Backend) -> str:
    """Return a sentence about the files outside the workspace that end with an environment, if any do."""
    if isinstance(backend, ImageBackend):
        return " What was added elsewhere in the container, such as installed packages, is gone."
    if backend.terminal.is_sandboxed:
        folders = "home and temporary folders are" if backend.terminal.confine else "temporary folder is"
        return f" The {folders} emptied."
    return ""


def diverged_notice(workers: str) -> str:
    """Return the notice that `workers` have older copies of the session's workspace."""
    return (
        "This session's files have diverged: more than one worker holds a copy. The newest is used, so some "
        f"earlier changes may be missing. Nothing was deleted, and an operator finds the rest on {workers}."
    )
