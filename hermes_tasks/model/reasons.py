"""The errors of calls that are ended from outside: by a cancel, a deadline, a limit or a lost worker."""

from typing import Any

from hermes_tasks.model.result import CallFailedError, ErrorCode

CHECK_BEFORE_RETRY = "Check what it did before you run it again."
NO_WAY_AROUND = "Do not try to get the same effect in another way."
MOVED_REASONS = ("worker_lost", "handed_over")
"""The call is no longer this worker's. Another may take it over, so its work in the guest must go on."""
_REASONS: dict[str, tuple[ErrorCode, str]] = {
    "requested": ("cancelled", "The call was cancelled."),
    "revoked": ("cancelled", "An operator revoked the call."),
    "session_closed": ("cancelled", "The call was cancelled because its session was closed."),
    "program_ended": ("cancelled", "The call was cancelled because its program ended."),
    "shutdown": ("cancelled", "The call was cancelled because its worker had to stop."),
    "deadline": ("timeout", "The call ran out of the time that its caller allowed."),
    "queue_timeout": ("timeout", "The call waited for its turn for longer than its profile allows."),
    "time_limit": ("timeout", "The tool ran out of time. Ask for less at once."),
    "no_worker": ("no_worker", "No live worker serves this profile. Start one with `hermes-tasks worker`."),
    "workspace_unreachable": (
        "workspace_unreachable",
        "No live worker reaches this session's files. Its calls fail until their worker is back, or until "
        "the session is deleted.",
    ),
    "worker_lost": ("worker_lost", f"The worker was lost while it ran the call. {CHECK_BEFORE_RETRY}"),
    "handed_over": ("worker_lost", f"The worker stopped while it ran the call. {CHECK_BEFORE_RETRY}"),
    "broker_reset": ("broker_reset", f"The broker has lost its record of the call. {CHECK_BEFORE_RETRY}"),
    "store_error": (
        "broker_reset",
        f"The broker failed on the call, and the log has why. {CHECK_BEFORE_RETRY}",
    ),
}
"""The error code and the message for each reason."""
_LIMIT_UNITS = {
    "calls_per_minute": "calls in a minute",
    "queued_calls": "calls waiting for their turn",
    "environments": "environments",
    "argument_megabytes": "MiB of arguments in unfinished calls",
    "stored_megabytes": "MiB of unread results and other stored data",
}


def overloaded_error(limit: str, maximum: int, retry_after: int) -> CallFailedError:
    """Return the error for a call that exceeds a load limit. `limit` is the limit's key in the profile."""
    subject = "session" if ".session." in limit else "profile"
    what = _LIMIT_UNITS[limit.rpartition(".")[2]]
    message = (
        f"The {subject} is at its limit of {maximum:,} {what}. Nothing was run. Retry in {retry_after} s."
    )
    return CallFailedError("overloaded", message, limit=limit, retry_after=retry_after, started=False)


def call_error(reason: str, *, started: bool = True, value: dict[str, Any] | None = None) -> CallFailedError:
    """Return the error for a call that was ended for `reason`. `started` says whether its tool had begun."""
    code, message = _REASONS.get(reason, _REASONS["requested"])
    if not started:
        message += " Nothing was run."
    return CallFailedError(code, message, value=value, reason=reason, started=started)


def refusal_error(code: ErrorCode, reasons: str) -> CallFailedError:
    """Return the error `approval_denied` or `approval_timeout`. `reasons` says why approval is needed."""
    what = "Approval was denied" if code == "approval_denied" else "Nobody answered the request for approval"
    message = f"{what}, so the call did not run. It needs approval: {reasons} {NO_WAY_AROUND}"
    return CallFailedError(code, message, started=False)


def unknown_outcome_error() -> CallFailedError:
    """Return the error for a call that an earlier worker had begun, and that this one cannot continue."""
    message = f"The worker was lost while it ran the call, so its outcome is unknown. {CHECK_BEFORE_RETRY}"
    return CallFailedError("worker_lost", message, reason="worker_lost", started=True)


def tool_changed_error(*, started: bool) -> CallFailedError:
    """Return the error for a call whose tool, policy or directory changed after the call was made."""
    message = (
        f"The tool was changed or disabled while it ran, so its result is not accepted. {CHECK_BEFORE_RETRY}"
        if started
        else "What the call would do has changed since it was made, so it did not run. Try again."
    )
    return CallFailedError("tool_unavailable", message, started=started)
