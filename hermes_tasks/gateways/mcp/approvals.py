"""Asks an MCP client's user for approvals through elicitation, and forwards the answers to the fleet."""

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
    """Return whether the client can show a form to its user."""
    modes = capabilities.elicitation if capabilities else None
    # A client that declares elicitation without naming a mode supports forms.
    return modes is not None and (modes.form is not None or modes.url is None)


@dataclass(frozen=True)
class Approver:
    """Builds the approval forms for one MCP session, and answers the requests on its user's behalf."""

    client: AsyncClient
    name: str
    """The approver's name in the audit."""
    choices: tuple[str, ...]
    """The answers, besides `deny`, that this user may give."""
    is_embedded: bool

    async def open_requests(self, call_id: str) -> list[ApprovalRequest]:
        """Return the open requests of a call and of its nested calls."""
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
        """Answer a request with the client's reply. Anything but a clear yes denies it.

        The client supplies `request_id`, so the reply is ignored if that request belongs to another call.
        """
        choice: object = None
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            choice = (reply.content or {}).get("choice", "once")
        if _belongs_to_call(call_id, request_id):
            await self._answer(request_id, str(choice) if choice in self.choices else "deny", self.name)

    async def handle_without_prompt(self, request: ApprovalRequest) -> str:
        """Handle a request that the client cannot show, and return a progress message about it."""
        if self.is_embedded:  # nobody else can reach the broker to answer
            await self._answer(request.id, "deny", f"{self.name} (cannot ask)")
            return self.advice
        command = f"hermes-tasks approve {request.id}"
        logger.warning("The client cannot ask for approval of %s. Answer with: %s", request.tool, command)
        return f"Approval is needed for {request.text}\nAnswer with: {command}"

    @property
    def advice(self) -> str:
        """What to tell the model when a request could not be shown to the user."""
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
        with suppress(UnknownCallError):  # the request has expired, as the call's result will say
            await self.client.answer(request_id, choice, approver=approver)


def _belongs_to_call(call_id: str, request_id: str) -> bool:
    return request_id.partition(".")[0] == call_id
