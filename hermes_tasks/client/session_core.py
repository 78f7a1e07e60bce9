"""The implementation of a session, which `Session` and `AsyncSession` share."""

import math
import threading
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hermes_tasks.client.approvals import OnApproval
from hermes_tasks.client.call_core import CallCore, OnProposals
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.deletion import delete_session
from hermes_tasks.client.gateway_tools import GatewayTools
from hermes_tasks.client.large_writes import large_write_slot
from hermes_tasks.client.notifications import Waiter
from hermes_tasks.client.submission import Submitter
from hermes_tasks.common.text import shorten
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.arguments import encode_arguments
from hermes_tasks.model.errors import HermesTasksError, IdempotencyError, ScopeError, UnknownProfileError
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import DROPPED_NOTICE, CallFailedError, Result, is_output_dropped
from hermes_tasks.store import calls, events, gateway_tools, sessions, workers
from hermes_tasks.store.calls import NewCall
from hermes_tasks.store.sessions import SessionRecord
from hermes_tasks.toolsets.definitions import Format, build_definitions
from hermes_tasks.toolsets.scope import Selection

MAX_DEPTH = 16
Arguments = Mapping[str, Any] | str | None


class SessionCore:
    """Keeps a session open in Redis, and submits its calls.

    A method that waits for a worker is a coroutine and takes a `ConcurrencyBackend`. The other methods block
    only for a few Redis commands, and `AsyncSession` runs them in a thread.
    """

    def __init__(
        self,
        context: ClientContext,
        requested: SessionRecord,
        parent: "SessionCore | None" = None,
        on_approval: OnApproval | None = None,
        on_proposals: OnProposals | None = None,
        gateway_tools: GatewayTools | None = None,
        *,
        create: bool = True,
    ) -> None:
        """Open or resume the session in Redis, and register its callbacks with the client."""
        self.id = requested.name
        self.profile = requested.profile
        self.context = context
        self.record = requested
        """The session's record as Redis last returned it."""
        self.root: SessionCore = self if parent is None else parent.root
        """The top-level session of this one's tree, which has the environment and the gateway tools."""
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.on_proposals: OnProposals | None = on_proposals if parent is None else parent.on_proposals
        self._parent = parent
        self._closed = self._deleted = False
        self.reopen(create=create)
        if gateway_tools is not None:
            context.callbacks.gateway_tools[self.record.key] = gateway_tools
            self._publish_gateway_tools()
        if on_approval is not None:
            context.callbacks.on_approval[self.record.key] = on_approval
            context.callbacks.start_dispatchers()

    @property
    def is_closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent.is_closed)

    def submit(
        self, tool: str, arguments: Arguments, idempotency_key: str | None, timeout: float | None
    ) -> CallCore:
        """Store a call in Redis for a worker to run, and return without waiting for it."""
        new_call = self._build_new_call(str(uuid.uuid4()), tool, arguments, idempotency_key, timeout)
        call, _ = self._send(new_call)
        return call

    async def call(
        self,
        concurrency: ConcurrencyBackend,
        tool: str,
        arguments: Arguments = None,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        operation: str = "tool",
        is_audited: bool = True,
        while_running: Callable[[CallCore, Waiter], Awaitable[str]] | None = None,
    ) -> Result:
        """Submit a call and wait for its result. If the caller is interrupted, cancel the call.

        The submission asks Redis to push the result to this client's channel, so a quick call needs no read.
        A call with byte channels passes `while_running`, which carries them until the call ends, and returns
        the result if the notification had it.
        """
        listener = self.context.connection.listener
        # The call has its id before it is sent, so that it can be subscribed to and cancelled at any time.
        call = CallCore(self.context, str(uuid.uuid4()))
        send_lock = threading.Lock()
        is_interrupted = False

        def send() -> float | None:
            """Submit the call. Return how long to wait for a pushed result, or None if none will come."""
            nonlocal call
            new_call = self._build_new_call(
                call.id, tool, arguments, idempotency_key, timeout, operation, is_audited
            )
            with send_lock:
                if is_interrupted:
                    return None
                call, is_new = self._send(new_call, listener.channel)
            if not is_new:  # it was refused, or is an earlier call with the same key, so nothing is pushed
                return None
            return min(
                TIMINGS.result_poll_interval, math.inf if new_call.timeout is None else new_call.timeout
            )

        def cancel() -> None:
            with send_lock:  # under asyncio, `send` may still be running in another thread
                call.cancel_with_retries()

        try:
            topic = events.result_topic(self.context.store, call.id)
            with listener.subscribe(topic, concurrency.new_waiter()) as waiter:
                push_timeout = await concurrency.run_io(send)
                if while_running is not None:
                    result_json = await while_running(call, waiter) if push_timeout is not None else ""
                else:
                    result_json = await concurrency.wait(waiter, push_timeout) if push_timeout else ""
                if result_json:
                    return await call.accept_result(concurrency, Result.model_validate_json(result_json))
            return await call.wait_for_result(concurrency, None)
        except (HermesTasksError, ValueError):
            raise
        except BaseException:  # such as Ctrl-C, or the cancellation of an asyncio task
            is_interrupted = True
            concurrency.run_detached(cancel)
            raise

    def _build_new_call(
        self,
        call_id: str,
        tool: str,
        arguments: Arguments,
        idempotency_key: str | None,
        timeout: float | None,
        operation: str = "tool",
        is_audited: bool = True,
    ) -> NewCall:
        self._check_open()
        if timeout is not None and math.isnan(timeout):
            raise ValueError("The timeout must be a number of seconds.")
        try:
            arguments_json, refusal = encode_arguments(arguments), None
        except CallFailedError as error:
            # Bad arguments are a model's mistake, so the call is stored as one that has already failed.
            arguments_json, refusal, idempotency_key = "", error.result(), None
        has_gateway_tools = self.context.callbacks.gateway_tools.get(self.root.record.key)
        return NewCall(
            id=call_id,
            session=self.record.key,
            profile=self.profile,
            tool=str(tool),
            arguments=arguments_json,
            operation=operation,
            is_audited=is_audited,
            timeout=None if timeout is None else min(max(timeout, 0), calls.MAX_TIMEOUT),
            idempotency_key=None if idempotency_key is None else str(idempotency_key),
            refusal=refusal,
            gateway=self.context.connection.listener.channel if has_gateway_tools else "",
        )

    def _send(self, new_call: NewCall, reply_channel: str = "") -> tuple[CallCore, bool]:
        """Store the call in Redis. Return it, and whether this submission created and accepted it."""
        self.context.callbacks.start_dispatchers()  # their threads do not survive a fork
        with large_write_slot(new_call.arguments):
            submitter = Submitter(self.context.store, new_call, reply_channel)
            while (submission := submitter.send()).outcome == "no_session":
                self.reopen()
        if submission.outcome == "conflict":
            raise IdempotencyError(
                f"The idempotency key {new_call.idempotency_key!r} was used for call {submission.id}, "
                "which has another tool or other arguments."
            )
        call = CallCore(self.context, submission.id, submission.refusal, self.on_proposals)
        return call, submission.outcome == "sent"

    def delegate(
        self,
        id: str,
        toolsets: Iterable[str] | None,
        disabled_toolsets: Iterable[str] | None,
        additional_tools: Iterable[str] | None,
        plan_mode: bool,
    ) -> "SessionCore":
        self._check_open()
        if self.depth >= MAX_DEPTH:
            raise ScopeError(f"Sessions can be delegated at most {MAX_DEPTH} levels deep.")
        selection = Selection.of(
            toolsets, disabled_toolsets, additional_tools, plan_mode=plan_mode, depth=self.depth + 1
        )
        manifest = workers.read_tool_manifest(self.context.store, self.profile, self.record.key)
        selection.check(manifest, self.record.has_gateway_tools)
        requested = SessionRecord(self.profile, str(id), [selection], self.record.key)
        return SessionCore(self.context, requested, self)

    def definitions(self, format: Format) -> list[dict[str, Any]]:
        manifest = workers.read_tool_manifest(self.context.store, self.profile, self.record.key)
        if manifest is None:
            raise UnknownProfileError(f"No worker has published the profile {self.profile!r}. Start one.")
        record = self.reopen()
        scope = manifest.scope(record.selections, record.has_gateway_tools)
        return build_definitions(manifest, scope, format)

    async def run_operation(
        self,
        concurrency: ConcurrencyBackend,
        operation: str,
        label: str,
        arguments: Arguments = None,
        is_audited: bool = True,
    ) -> Any:
        """Run an operation and return its value. Raise `HermesTasksError` if it fails or its value is gone.

        `label` is shown in place of a tool's name, in the audit and in Flower.
        """
        result = await self.call(concurrency, label, arguments, operation=operation, is_audited=is_audited)
        if result.error is not None:
            raise HermesTasksError(result.error.message)
        if is_output_dropped(result):
            raise HermesTasksError(DROPPED_NOTICE)
        return result.value

    async def info(self, concurrency: ConcurrencyBackend) -> dict[str, Any]:
        return dict(await self.run_operation(concurrency, "info", "session.info", is_audited=False))

    async def events(
        self, concurrency: ConcurrencyBackend, after: str | None, timeout: float | None
    ) -> AsyncGenerator[Event, None]:
        key, token = self.record.key, self.record.token

        def read(channel: str, cursor: str) -> events.EventPage:
            return events.read_session_events(self.context.store, key, token, channel, cursor)

        topic = events.session_topic(self.context.store, key)
        async with aclosing(self.context.poller.follow(concurrency, topic, read, after, timeout)) as pages:
            async for page in pages:
                for event in page.events:
                    yield event

    async def close(self, concurrency: ConcurrencyBackend) -> None:
        if self.is_closed:
            return
        # If a live worker holds the session, Redis sends it one last call, which cleans up there.
        close_call_id = str(uuid.uuid4())
        was_sent = await concurrency.run_io(
            partial(sessions.close_session, self.context.store, self.record.key, close_call_id)
        )
        self._mark_closed()
        if was_sent:
            await self._wait_for_last_call(concurrency, close_call_id)

    async def close_if_provisional(self, concurrency: ConcurrencyBackend) -> bool:
        """Undo a provisional opening. Return False if the session has also been opened in the usual way."""
        close_call_id = str(uuid.uuid4())
        is_provisional, was_sent = await concurrency.run_io(
            partial(sessions.close_provisional_session, self.context.store, self.record.key, close_call_id)
        )
        self._mark_closed()
        if was_sent:
            await self._wait_for_last_call(concurrency, close_call_id)
        return is_provisional

    async def _wait_for_last_call(self, concurrency: ConcurrencyBackend, call_id: str) -> None:
        with suppress(TimeoutError):  # the worker runs that call whether or not anyone waits
            await CallCore(self.context, call_id).wait_for_result(concurrency, TIMINGS.close_timeout)

    async def delete(self, concurrency: ConcurrencyBackend) -> None:
        if self._deleted:  # the id may belong to a new session by now
            return
        await delete_session(self.context, concurrency, self.record.key, self.root.record.key, self.profile)
        self._deleted = True
        self._mark_closed()

    def reopen(self, *, create: bool = True) -> SessionRecord:
        """Refresh `record` from Redis, and recreate the session and its ancestors if Redis has lost them.

        The record holds every selection that the session has had, so a recreated session's scope is no wider.
        """
        self._check_open()
        while (opened := sessions.open_session(self.context.store, self.record, create=create)) is None:
            assert self._parent is not None
            self._parent.reopen()
        was_recreated = self.record.token not in ("", opened.token)
        self.record = opened
        has_gateway_tools = self.context.callbacks.gateway_tools.get(opened.key)
        if was_recreated and has_gateway_tools and not opened.has_gateway_tools:
            self._publish_gateway_tools()
        return self.record

    def _publish_gateway_tools(self) -> None:
        """Tell the workers which gateway tools this session has, and on which channel to call them."""
        context, key = self.context, self.record.key
        listings = [tool.listing for tool in context.callbacks.gateway_tools[key].values()]
        context.callbacks.start_dispatchers()
        gateway_tools.set_tools(context.store, key, context.connection.listener.channel, listings)
        self.record = replace(self.record, has_gateway_tools=bool(listings))

    def _mark_closed(self) -> None:
        self._closed = True
        self.context.callbacks.remove(self.record.key)

    def _check_open(self) -> None:
        if self.is_closed:
            raise HermesTasksError(f"The session {shorten(self.id)!r} is closed. Open it again to use it.")
