"""Collects the proposals of one top-level call. They are stored only if that call succeeds."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, Self

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import with_proposals
from hermes_tasks.common.payload import CHUNK_BYTES, INLINE_BYTES, Payload
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, MIB
from hermes_tasks.model.result import CallFailedError, Message, Proposal, Result
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.store.calls import ProposedCall
from hermes_tasks.tools.context import ToolContext

MAX_RENDERED_BYTES = 8 * MIB
"""The limit on the descriptions and masked arguments of all proposals in one result."""
_BYTES_PER_CONTAINER = 8


class ProposalBinding(Message):
    """What must be the same when a proposal is applied: the tool, the directory and the rules approved."""

    identity: str = ""
    cwd: str = ""
    rules: list[str] = []

    # Pydantic's own JSON cannot hold a directory whose name is not UTF-8.

    def encode(self) -> str:
        return json.dumps(self.model_dump())

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls.model_validate(json.loads(text))


class _BufferedProposal(NamedTuple):
    id: str
    tool: str
    binding: str
    arguments_size: int
    rendered_size: int


class ProposalBuffer:
    """Holds proposals in a temporary file while the call that makes them is running.

    The file and the reserved memory are released by `cleanup`, which is closed after the result is stored.
    """

    def __init__(self, recorder: CallRecorder, cleanup: ExitStack) -> None:
        self._recorder = recorder
        self._cleanup = cleanup
        self._entries: dict[str, tuple[int, _BufferedProposal]] = {}
        """Each proposal by its id, with the position of its contents in the file."""
        self._file = cleanup.enter_context(SpooledTemporaryFile(INLINE_BYTES))  # noqa: SIM115
        self._argument_bytes = self._rendered_bytes = 0
        self._lock = threading.Lock()

    def add(self, accepted: AcceptedCall, rendered: Payload, binding: ProposalBinding) -> Result:
        """Buffer a proposal, and return the result that the proposing call gets instead of running."""
        call = accepted.call
        self._store(call.call_id, call.tool, binding.encode(), accepted.encoded(), rendered)
        return Result(status="proposed", value={"proposed": True, "id": call.call_id})

    def export(self, call_id: str) -> list[str | Payload] | None:
        """Return a call's proposal for `restore` on another worker, or None if it has made none."""
        with self._lock:
            if call_id not in self._entries:
                return None
            position, it = self._entries[call_id]
            self._file.seek(position)
            contents = [Payload(self._read_chunks(size)) for size in (it.arguments_size, it.rendered_size)]
            self._file.seek(0, os.SEEK_END)
        return [it.id, it.tool, it.binding, *contents]

    def restore(self, exported: list[str]) -> None:
        call_id, tool, binding, arguments, rendered = exported
        self._store(call_id, tool, binding, Payload(arguments.encode()), Payload(rendered.encode()))

    def _read_chunks(self, size: int) -> Iterator[bytes]:
        return (self._file.read(min(CHUNK_BYTES, size - done)) for done in range(0, size, CHUNK_BYTES))

    def _store(self, call_id: str, tool: str, binding: str, arguments: Payload, rendered: Payload) -> None:
        # Parsed lists and objects take far more memory than their brackets do.
        containers = sum(it.count(b"[") + it.count(b"{") for it in rendered.chunks())
        rendered_bytes = rendered.size + _BYTES_PER_CONTAINER * containers
        with self._lock:
            if (
                self._argument_bytes + arguments.size > MAX_ARGUMENT_BYTES
                or self._rendered_bytes + rendered_bytes > MAX_RENDERED_BYTES
            ):
                message = (
                    f"One call can propose at most {MAX_ARGUMENT_BYTES // MIB} MiB, of which "
                    f"{MAX_RENDERED_BYTES // MIB} MiB can be shown. Split the work."
                )
                raise CallFailedError("limit_exceeded", message, limit="proposals")
            self._argument_bytes += arguments.size
            self._rendered_bytes += rendered_bytes
            entry = _BufferedProposal(call_id, tool, binding, arguments.size, rendered.size)
            self._entries[call_id] = self._file.tell(), entry
            for chunk in chain(arguments.chunks(), rendered.chunks()):
                self._file.write(chunk)

    def attach(self, result: Result, context: ToolContext) -> Result:
        """Add the proposals to a successful result, and give them to the recorder to store."""
        if not self._entries:
            return result
        if result.status not in ("ok", "proposed"):
            notice = "The program did not succeed, so none of its calls is proposed."
            return result.model_copy(update={"notices": [*result.notices, notice]})
        size = 3 * self._argument_bytes + 15 * self._rendered_bytes
        # The program has succeeded, so a late cancellation must not lose its proposals.
        self._cleanup.enter_context(reserve(size, CancelScope.shielded(context.cancel_scope.root_session)))
        self._cleanup.callback(self._recorder.proposed.clear)  # the recorder can outlive the call
        self._file.seek(0)
        proposals = []
        for _, it in self._entries.values():
            arguments, rendered = self._file.read(it.arguments_size), self._file.read(it.rendered_size)
            self._recorder.proposed.append(ProposedCall(it.id, it.tool, arguments, it.binding, rendered))
            proposals.append(Proposal(id=it.id, tool=it.tool, **json.loads(rendered)))
        if result.status == "ok":
            result = with_proposals(result, [{"id": it.id, "tool": it.tool} for it in proposals])
        return result.model_copy(update={"proposals": proposals})
