"""The notices that tell a model that its session has a new environment, what was kept, and what was not."""

from datetime import UTC, datetime

from hermes_tasks.backends.base import Backend, ImageBackend
from hermes_tasks.environments.environment import Environment
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.environments import Checkout

_OTHER_FILES = "It has another workspace, so do not count on the earlier files."
_MOVED = f"The session now runs somewhere else than when it was last open. {_OTHER_FILES}"
_VANISHED = "The workspace is empty, though it had files before. Something outside the session removed them."
_FORGOTTEN = "The session had been closed, or the broker had lost it. Check that its files are still there."
_SHELLS = {
    "kept": "{} are kept.",
    "older": "{} are as they were at the last save, so later changes to them are missing.",
    "pending": "{} are reset for now, because the store cannot be reached. They come back when it can.",
    "reset": "{} are reset.",
}
_WHY_REPLACED = {
    "age": "The environment had reached its maximum age, and was restarted.",
    "drained": "The environment was restarted, because its worker was taken out of service.",
    "expired": "The environment had expired while idle, and was restarted.",
    "lost": "The environment was lost, and was restarted.",
    "memory": "The environment ran out of memory, and was restarted.",
    "protocol": "The environment was restarted, because another version of hermes-tasks had started it.",
    "settings": "The environment was restarted, because its settings have changed.",
    "stale": "The environment was restarted, because the store had newer files than its worker.",
    "stopped": "The environment was restarted, because its worker had been stopped.",
}


def new_environment_notices(call: ClaimedCall, environment: Environment) -> list[str]:
    """Return the notices for a session's first call in `environment`."""
    session, record = call.session, environment.record
    checkout = record.checkout or Checkout()
    if session.last_environment is None:  # the session has run nothing since it was opened
        is_root = session.session_ref.startswith(session.key)
        return [*_describe_surprises(environment, checkout), *checkout.notices] if is_root else []
    if session.last_environment == "forgotten":
        sentences = [_FORGOTTEN, _describe_loss(checkout)]
    else:
        why = _WHY_REPLACED.get(record.reason, _WHY_REPLACED["lost"])
        sentences = [why, _describe_files(environment, checkout)]
    sentences += [_describe_shells(environment.backend, checkout), _describe_the_rest(environment.backend)]
    return [" ".join(filter(None, sentences)), *checkout.notices]


def _describe_surprises(environment: Environment, checkout: Checkout) -> list[str]:
    """Return what a session that has just been opened would not expect."""
    notices = [_describe_shells(environment.backend, checkout)] if checkout.has_pending_head else []
    if loss := _describe_loss(checkout):
        return [loss, *notices]
    if environment.has_lost_files:
        return [_VANISHED, *notices]
    has_left_files = environment.record.has_moved and not (
        checkout.has_restored_files or checkout.is_portable
    )
    return [_MOVED, *notices] if has_left_files else notices


def _describe_files(environment: Environment, checkout: Checkout) -> str:
    if loss := _describe_loss(checkout):
        return loss
    if environment.has_lost_files:
        return _VANISHED
    if environment.record.files_kept or checkout.has_restored_files or checkout.is_portable:
        return "The workspace's files are kept."
    return _OTHER_FILES


def _describe_loss(checkout: Checkout) -> str:
    if checkout.missing_since is None:
        return ""
    if not checkout.missing_since:
        return "The session's worker was lost before any files had been saved, so they are missing."
    saved_at = datetime.fromtimestamp(checkout.missing_since, UTC)
    return f"The files are from the save at {saved_at:%F %T} UTC, and any later changes are missing."


def _describe_shells(backend: Backend, checkout: Checkout) -> str:
    if checkout.has_other_cwd:
        return "The directory and exported variables are reset, because the session has another cwd."
    has_ephemeral_home = isinstance(backend, ImageBackend) or backend.terminal.confine
    if has_ephemeral_home or (backend.terminal.is_sandboxed and checkout.shells == "kept"):
        return _SHELLS[checkout.shells].format("The home folder, directory and exported variables")
    return _SHELLS[checkout.shells].format("The directory and exported variables")


def _describe_the_rest(backend: Backend) -> str:
    """Return a sentence about what never outlasts an environment."""
    if isinstance(backend, ImageBackend):
        return (
            "Background processes are gone, and so is what was added elsewhere in the container, such as "
            "system packages."
        )
    if backend.terminal.is_sandboxed:
        return "Background processes are gone, and the temporary folder is emptied."
    return "Background processes are gone."


def diverged_notice(workers: str) -> str:
    """Return the notice that `workers` have older copies of the session's workspace."""
    return (
        "This session's files have diverged: more than one worker holds a copy. The newest is used, so some "
        f"earlier changes may be missing. Nothing was deleted, and an operator finds the rest on {workers}."
    )
