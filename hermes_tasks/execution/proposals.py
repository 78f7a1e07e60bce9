"""The calls that one top-level call proposes. They come to exist only if it succeeds."""

import json
import threading
from contextlib import ExitStack
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import with_proposals
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, MIB
from hermes_tasks.model.result import CallFailedError, Message, Proposal, Result
from hermes_tasks.policy.calls import AcceptedCall
from hermes_tasks.store.calls import ProposedCall
from hermes_tasks.tools.context import ToolContext

MAX_SHOWN_BYTES = 8 * MIB
"""Of all the texts and masked arguments that the result carries."""
_BYTES_PER_CONTAINER = 8


class ProposalBinding(Message):
    """What was so when a call was proposed, and still has to be when it is applied."""

    identity: str = ""
    cwd: str = ""
    rules: list[str] = []


class _BufferedProposal(NamedTuple):
    id: str
    tool: str
    binding: str
    arguments_size: int
    shown_size: int


class ProposalBuffer:
    """Keeps them in one file while the program runs. `cleanup` is closed once the result is stored."""

    def __init__(self, recorder: CallRecorder, cleanup: ExitStack) -> None:
        self._recorder = recorder
        self._cleanup = cleanup
        self._entries: list[_BufferedProposal] = []
        self._file = cleanup.enter_context(SpooledTemporaryFile(INLINE_BYTES))  # noqa: SIM115
        self._argument_bytes = self._shown_bytes = 0
        self._lock = threading.Lock()

    def add(self, accepted: AcceptedCall, shown: Payload, binding: ProposalBinding) -> Result:
        call, arguments = accepted.call, accepted.encoded()
        containers = sum(it.count(b"[") + it.count(b"{") for it in shown.chunks())
        shown_bytes = shown.size + _BYTES_PER_CONTAINER * containers
        with self._lock:
            if (
                self._argument_bytes + arguments.size > MAX_ARGUMENT_BYTES
                or self._shown_bytes + shown_bytes > MAX_SHOWN_BYTES
            ):
                message = (
                    f"One call can propose at most {MAX_ARGUMENT_BYTES // MIB} MiB, of which "
                    f"{MAX_SHOWN_BYTES // MIB} MiB can be shown. Split the work."
                )
                raise CallFailedError("limit_exceeded", message, limit="proposals")
            self._argument_bytes += arguments.size
            self._shown_bytes += shown_bytes
            for chunk in chain(arguments.chunks(), shown.chunks()):
                self._file.write(chunk)
            entry = _BufferedProposal(
                call.call_id, call.tool, binding.model_dump_json(), arguments.size, shown.size
            )
            self._entries.append(entry)
        return Result(status="proposed", value={"proposed": True, "id": call.call_id})

    def attach(self, result: Result, context: ToolContext) -> Result:
        if not self._entries:
            return result
        if result.status not in ("ok", "proposed"):
            notice = "The program did not succeed, so none of its calls is proposed."
            return result.model_copy(update={"notices": [*result.notices, notice]})
        size = 3 * self._argument_bytes + 12 * self._shown_bytes
        never = CancelScope.shielded(
            context.cancel_scope.root_session
        )  # the program has succeeded, whatever comes now
        self._cleanup.enter_context(reserve(size, never))
        self._cleanup.callback(self._recorder.proposed.clear)  # the journal can outlive the call
        self._file.seek(0)
        shown = []
        for it in self._entries:
            self._recorder.proposed.append(
                ProposedCall(it.id, it.tool, self._file.read(it.arguments_size), it.binding)
            )
            shown.append(Proposal(id=it.id, tool=it.tool, **json.loads(self._file.read(it.shown_size))))
        if result.status == "ok":
            result = with_proposals(result, [{"id": it.id, "tool": it.tool} for it in shown])
        return result.model_copy(update={"proposals": shown})
