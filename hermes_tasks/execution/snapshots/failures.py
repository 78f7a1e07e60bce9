"""Builds the errors of the operations on snapshots."""

from hermes_tasks.model.result import CallFailedError, ErrorCode
from hermes_tasks.model.snapshots import FailureReason
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError

_CODES: dict[FailureReason, ErrorCode] = {
    "unknown_snapshot": "invalid_arguments",
    "store_unavailable": "workspace_unreachable",
    "damaged_object": "tool_failed",
    "files_changing": "tool_failed",
    "borrowed_folder": "blocked",
    "session_exists": "invalid_arguments",
}


def build_failure(reason: FailureReason, message: str) -> CallFailedError:
    return CallFailedError(_CODES[reason], message, reason=reason)


def to_failure(error: SnapshotStoreError | CallFailedError, outcome: str = "") -> CallFailedError:
    """Return the error that ends the call. `outcome` is a sentence about what has become of the files."""
    if isinstance(error, CallFailedError):
        message = error.message.removesuffix(" Nothing was run.")
        return CallFailedError(error.code, f"{message} {outcome}".strip(), **error.details)
    message = f"{str(error).rstrip('.')}. {outcome}".strip()
    if isinstance(error, DamagedObjectError):
        failure = build_failure("damaged_object", message)
        failure.details["object"] = error.key
        return failure
    return build_failure("store_unavailable", message)
