"""Turns what an operation on snapshots returns or raises into a result."""

import json
from collections.abc import Callable
from typing import Any

from hermes_tasks.common.encoded import Encoded, json_chunks
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.execution.snapshots.failures import to_failure
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.model.reasons import call_error
from hermes_tasks.snapshots.errors import SnapshotStoreError
from hermes_tasks.tools.context import ToolContext


def run_exactly(
    work: Callable[..., Any], call: RunningCall, arguments: dict[str, Any], context: ToolContext
) -> str | Encoded:
    """Return the value of `work` as JSON text. Its escapes keep the paths that are not UTF-8."""
    try:
        text = json.dumps(work(call, context, **arguments), separators=(",", ":"))
    except SnapshotStoreError as error:
        call.dependencies.snapshots.worker_store.report_failure(error)
        raise to_failure(error) from None
    except BrokerUnavailableError:
        raise call_error(call.cancel_scope.reason or "store_error") from None
    return text if len(text) <= INLINE_BYTES else Encoded(Payload(json_chunks(text)))


def summarize(arguments: dict[str, Any]) -> str:
    """Return the summary for a call's audit entry."""
    named = [arguments.get("name"), arguments.get("snapshot"), json.loads(arguments.get("id_json", "null"))]
    return " -> ".join(filter(None, named))
