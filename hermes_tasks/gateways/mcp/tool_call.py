"""Handles one `tools/call` request, from its arrival to its reply.

How approval is asked for depends on the protocol version:

- Up to 2025-11-25, the server sends an elicitation request while the `tools/call` request stays open.
- From 2026-07-28, the server replies with the question and a `RequestState`. The client then repeats the
  request with the answer and that state. The call waits on its worker meanwhile, so the repeated request does
  not submit it again, but resumes following its events.
"""

import asyncio
import logging
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ValidationError

from hermes_tasks import AsyncCall, AsyncSession
from hermes_tasks.client import internal
from hermes_tasks.gateways.mcp.approvals import Approver, can_elicit
from hermes_tasks.gateways.mcp.results import error_result, progress_message, tool_result
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.events import ApprovalAnswered, ApprovalRequested, Event, Finished
from hermes_tasks.model.reasons import CHECK_BEFORE_RETRY

KEEPALIVE_INTERVAL = 5
"""How often to report progress on a silent call, since clients give up on a request that shows none."""
Reply = types.CallToolResult | types.InputRequiredResult
logger = logging.getLogger(__name__)


class RequestState(BaseModel):
    """The call that a request belongs to, and how far its events have been reported."""

    call_id: str
    cursor: str | None = None
    progress: int = 0


class ToolCallHandler:
    """Submits one call, reports its events as progress, asks for its approvals and returns its result."""

    def __init__(
        self, approver: Approver, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> None:
        self._approver = approver
        self._peer = context.session
        self._request_id = context.request_id
        self._params = params
        self._state = RequestState(call_id="")
        self._prompts: dict[str, asyncio.Task[None]] = {}
        self._prompt_lock = asyncio.Lock()
        self._unasked: set[str] = set()
        """Requests that the user could not be shown, and that nobody else has answered."""

    async def serve(self, session: AsyncSession) -> Reply:
        try:
            # Shield the submission. If it were interrupted, the call might run with no handle to cancel it.
            with anyio.CancelScope(shield=True):
                call = await self._submit_or_resume(session)
        except HermesTasksError as error:
            return error_result(str(error))
        try:
            for request_id, reply in (self._params.input_responses or {}).items():
                await self._approver.forward_answer(call.id, request_id, reply)
            return await self._follow(call)
        except HermesTasksError as error:
            return error_result(f"The call {call.id} may still run. {error} {CHECK_BEFORE_RETRY}")
        except BaseException:
            internal.cancel_with_retries(call)
            raise
        finally:
            await _cancel_prompts(*self._prompts.values())

    async def _submit_or_resume(self, session: AsyncSession) -> AsyncCall:
        if self._params.request_state is not None:
            self._state = RequestState.model_validate_json(self._params.request_state)
            return await self._approver.client.get_call(self._state.call_id)
        if self._params.input_responses is not None:
            raise MCPError(
                types.INVALID_PARAMS, "Send inputResponses with the requestState that asked for them."
            )
        call = await session.submit(self._params.name, self._params.arguments)
        self._state = RequestState(call_id=call.id)
        return call

    async def _follow(self, call: AsyncCall) -> Reply:
        while True:
            reported = self._state.progress
            try:
                async for event in call.events(self._state.cursor, timeout=KEEPALIVE_INTERVAL):
                    if reply := await self._handle_event(event):
                        return reply
                    self._state.cursor = event.cursor
            except TimeoutError:
                if self._state.progress == reported:
                    await self._report("Not finished yet.")

    async def _handle_event(self, event: Event) -> Reply | None:
        """Act on one event. Return the reply if the event ends this request."""
        match event:
            case Finished():
                notes = [self._approver.advice] if self._unasked else []
                return tool_result(self._params, event.result, notes)
            case ApprovalRequested():
                return await self._ask(event.request)
            case ApprovalAnswered():
                if prompt := self._prompts.pop(event.request_id, None):
                    await _cancel_prompts(prompt)
                if event.choice != "timeout" and not self._approver.is_embedded:
                    self._unasked.discard(event.request_id)
        if message := progress_message(event):
            await self._report(message)
        return None

    async def _ask(self, request: ApprovalRequest) -> types.InputRequiredResult | None:
        if not can_elicit(self._peer.client_capabilities):
            await self._handle_without_prompt(request)
        elif self._peer.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._prompts[request.id] = asyncio.create_task(self._prompt(request))
        elif waiting := await self._approver.open_requests(self._state.call_id):
            # Ask all open requests together, because clients allow only a few rounds. The saved cursor is
            # before this event, so a request that the client leaves unanswered is asked again.
            return types.InputRequiredResult(
                input_requests={it.id: types.ElicitRequest(params=self._approver.form(it)) for it in waiting},
                request_state=self._state.model_dump_json(),
            )
        return None

    async def _prompt(self, request: ApprovalRequest) -> None:
        """Ask the user while the request stays open, as the older protocol does, and forward the answer."""
        form = self._approver.form(request)
        try:
            try:
                async with self._prompt_lock:
                    reply = await self._peer.elicit_form(
                        form.message, form.requested_schema, self._request_id
                    )
            except (MCPError, ValidationError):
                await self._handle_without_prompt(request)
            else:
                await self._approver.forward_answer(self._state.call_id, request.id, reply)
        except HermesTasksError as error:
            logger.warning("The request %s was not answered. %s", request.id, error)

    async def _handle_without_prompt(self, request: ApprovalRequest) -> None:
        self._unasked.add(request.id)
        await self._report(await self._approver.handle_without_prompt(request))

    async def _report(self, message: str) -> None:
        self._state.progress += 1
        await self._peer.report_progress(self._state.progress, message=message)


async def _cancel_prompts(*prompts: asyncio.Task[None]) -> None:
    """Cancel open prompts, and wait until their cancellation notifications are sent.

    Over HTTP, the reply closes the stream that carries those notifications.
    """
    for prompt in prompts:
        prompt.cancel()
    with anyio.CancelScope(shield=True):
        await asyncio.gather(*prompts, return_exceptions=True)
