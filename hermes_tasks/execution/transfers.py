"""The worker's side of a transfer: it relays the bytes between the client and the guest."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from pydantic import Field

from hermes_tasks.execution.relay import relay
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.tools.context import ToolContext


@dataclass(frozen=True)
class TransferPaths:
    """The arguments of a transfer. The gateway's end is empty if it is a file object or bytes."""

    source: str
    destination: str
    name: str

    def __str__(self) -> str:
        return " -> ".join(filter(None, [self.source, self.destination]))


class _TransferReply(Message):
    path: Any = ""
    """Not `str`, because pydantic would then refuse a name that is not UTF-8."""
    skipped: list[str] = Field([], max_length=100)


def decode_paths(arguments: dict[str, str]) -> TransferPaths:
    """Decode a transfer's arguments. They are percent-encoded, because a path need not be UTF-8."""
    decoded = {key: unquote(value, errors="surrogateescape") for key, value in arguments.items()}
    return TransferPaths(decoded["source"], decoded["destination"], decoded["name"])


def transfer(
    call: RunningCall, request: str, paths: TransferPaths, context: ToolContext, *, writes: bool
) -> dict[str, Any]:
    """Send the guest that request, relay bytes until it replies, and return the result's value.

    A failure on a file has the errno's name in its details, which outlast the storage budget.
    """
    path, gateway_path = (paths.destination, paths.source) if writes else (paths.source, paths.destination)
    arguments = {
        "path": path,
        "name": paths.name,
        "is_file": not gateway_path,
        "path_rules": context.path_rules,
    }
    timeout = context.profile.terminal.timeout
    try:
        reply = relay(call, context, request, arguments, _TransferReply, stall_timeout=timeout)
    except CallFailedError as error:
        name = error.value.pop("errno", "EDQUOT" if error.code == "limit_exceeded" else None)
        if isinstance(name, str):
            error.details["errno"] = name[:20]
        raise
    return {"path": quote(str(reply.path).encode(errors="surrogateescape")), "skipped": reply.skipped}
