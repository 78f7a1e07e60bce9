"""Putting a request for approval to the client's user, and passing on the answer."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from mcp import types

from hermes_tasks import AsyncClient
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import UnknownCallError

_MEANINGS = {
    "once": "'once' allows this call",
    "session": "'session' also allows calls like it in this session",
    "always": "'always' allows them in the whole profile",
}
_ALTERNATIVES = (
    "The user can add the command to command_allowlist or change approvals.tools in the profile, "
    "or use a client that supports elicitation."
)
logger = logging.getLogger(__name__)


def can_elicit(capabilities: types.ClientCapabilities | None) -> bool:
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)  # naming none means forms


@dataclass(frozen=True)
class Approver:
    client: AsyncClient
    name: str
    """For the audit."""
    choices: tuple[str, ...]
    is_embedded: bool

    async def open_requests(self, call_id: str) -> list[ApprovalRequest]:
        return [it for it in await self.client.approvals() if _belongs_to_call(call_id, it.id)]

    def form(self, request: ApprovalRequest) -> types.ElicitRequestFormParams:
        choice = {
            "type": "string",
            "title": "Allow it",
            "description": "; ".join(_MEANINGS[it] for it in self.choices) + ".",
            "enum": [*self.choices, "deny"],
            "default": "once",
        }
        return types.ElicitRequestFormParams(
            message=f"Approval is needed for {request.text}",
            requested_schema={"type": "object", "properties": {"choice": choice}},
        )

    async def forward_answer(self, call_id: str, request_id: str, reply: object) -> None:
        """Whatever is not a clear yes denies. The client names the request, so it may be another call's."""
        choice: object = None
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            choice = (reply.content or {}).get("choice", "once")
        if _belongs_to_call(call_id, request_id):
            await self._answer(request_id, str(choice) if choice in self.choices else "deny", self.name)

    async def handle_without_prompt(self, request: ApprovalRequest) -> str:
        """For a client that cannot ask. Gives what to tell it at once."""
        if self.is_embedded:  # nobody else can reach its broker
            await self._answer(request.id, "deny", f"{self.name} (cannot ask)")
            return self.advice
        command = f"hermes-tasks approve {request.id}"
        logger.warning("The client cannot ask for approval of %s. Answer with: %s", request.tool, command)
        return f"Approval is needed for {request.text}\nAnswer with: {command}"

    @property
    def advice(self) -> str:
        if self.is_embedded:
            return (
                "Nobody was asked, because this MCP client cannot show a request for approval. "
                f"{_ALTERNATIVES}"
            )
        return (
            "This MCP client cannot show a request for approval. While a call waits, `hermes-tasks status` "
            f"lists its request and `hermes-tasks approve ID` allows it. {_ALTERNATIVES}"
        )

    async def _answer(self, request_id: str, choice: str, approver: str) -> None:
        with suppress(UnknownCallError):  # it has expired, which the call's result will say
            await self.client.answer(request_id, choice, approver=approver)


def _belongs_to_call(call_id: str, request_id: str) -> bool:
    return request_id.partition(".")[0] == call_id
