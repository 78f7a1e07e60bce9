"""The worker's side of an upload or a download: it relays the bytes between the client and the guest."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from pydantic import Field

from hermes_tasks.execution.relay import relay
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.model.result import Message
from hermes_tasks.tools.context import ToolContext


@dataclass(frozen=True)
class TransferPaths:
    """The arguments of an upload or a download."""

    source: str
    destination: str
    name: str

    def __str__(self) -> str:
        return f"{self.source} -> {self.destination}"


class _TransferReply(Message):
    path: Any = ""
    """Not `str`, because pydantic would then refuse a name that is not UTF-8."""
    skipped: list[str] = Field([], max_length=100)


def decode_paths(arguments: dict[str, str]) -> TransferPaths:
    """Decode a transfer's arguments. They are percent-encoded, because a path need not be UTF-8."""
    decoded = {key: unquote(value, errors="surrogateescape") for key, value in arguments.items()}
    return TransferPaths(decoded["source"], decoded["destination"], decoded["name"])


def upload(call: RunningCall, paths: TransferPaths, context: ToolContext) -> dict[str, Any]:
    return _transfer(call, context, "upload", paths.destination, paths.name)


def download(call: RunningCall, paths: TransferPaths, context: ToolContext) -> dict[str, Any]:
    return _transfer(call, context, "download", paths.source, paths.name)


def _transfer(call: RunningCall, context: ToolContext, request: str, path: str, name: str) -> dict[str, Any]:
    """Send the guest that request, relay bytes until it replies, and return the result's value."""
    arguments = {"path": path, "name": name, "path_rules": context.path_rules}
    timeout = context.profile.terminal.timeout
    reply = relay(call, context, request, arguments, _TransferReply, stall_timeout=timeout)
    return {"path": quote(str(reply.path).encode(errors="surrogateescape")), "skipped": reply.skipped}
