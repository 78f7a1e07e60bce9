"""One conversation of an agent."""

import math
import threading
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hermes_tasks.client.approvals import OnApproval
from hermes_tasks.client.call import Call, OnProposals
from hermes_tasks.client.concurrency import SYNC, ConcurrencyBackend, iterate_sync, run_sync
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.deletion import delete
from hermes_tasks.client.gateway_tools import GatewayTools
from hermes_tasks.client.large_writes import large_write_slot
from hermes_tasks.client.notifications import Waiter
from hermes_tasks.client.submission import Submitter
from hermes_tasks.client.transfers import Download, OnProgress, Path, Transfer, Upload
from hermes_tasks.common.text import shorten
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.arguments import encode_arguments
from hermes_tasks.model.errors import HermesTasksError, IdempotencyError, ScopeError, UnknownProfileError
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import DROPPED_NOTICE, CallFailedError, Result, is_output_dropped
from hermes_tasks.store import calls, events, gateway_tools, sessions, workers
from hermes_tasks.store.calls import NewCall, Operation
from hermes_tasks.store.sessions import SessionRecord
from hermes_tasks.toolsets.definitions import Format, build_definitions
from hermes_tasks.toolsets.scope import Selection

CLOSE_SECONDS = 30
MAX_DEPTH = 16
Arguments = Mapping[str, Any] | str | None


class Session:
    """Made by `Client.session` and `Session.delegate`."""

    def __init__(
        self,
        context: ClientContext,
        asked: SessionRecord,
        parent: "Session | None" = None,
        on_approval: OnApproval | None = None,
        on_proposals: OnProposals | None = None,
        gateway_tools: GatewayTools | None = None,
    ) -> None:
        self.id = asked.name
        self.profile = asked.profile
        self._context = context
        self._parent = parent
        self._depth: int = 0 if parent is None else parent._depth + 1
        self._closed = self._deleted = False
        self._record = asked
        self._on_proposals: OnProposals | None = on_proposals if parent is None else parent._on_proposals
        self._root: Session = self if parent is None else parent._root
        self._reopen()
        if gateway_tools is not None:
            context.gateway_tools[self._record.key] = gateway_tools
            self._give_tools()
        if on_approval is not None:
            context.on_approval[self._record.key] = on_approval
            context.start_dispatchers()

    def __repr__(self) -> str:
        return f"Session({self.id!r}, profile={self.profile!r})"

    def submit(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Call:
        """Starts a call. `timeout` bounds its queueing plus its running."""
        return self._send(self._build_request(tool, arguments, idempotency_key, timeout))[0]

    def call(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Submits a call and waits for its result. Ctrl-C cancels it."""
        return run_sync(
            self._call(SYNC, partial(self._build_request, tool, arguments, idempotency_key, timeout))
        )

    def delegate(
        self,
        id: str,
        *,
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
    ) -> "Session":
        """Opens or resumes a child, which shares this session's environment and has a shell of its own.

        Its scope is never wider than this one's, and its id has to be unique only among this one's children.
        """
        self._check_open()
        if self._depth >= MAX_DEPTH:
            raise ScopeError(f"Sessions can be delegated at most {MAX_DEPTH} levels deep.")
        selection = Selection.of(
            toolsets, disabled_toolsets, additional_tools, plan_mode=plan_mode, depth=self._depth + 1
        )
        offer = workers.read_tool_manifest(self._context.store, self.profile, self._record.key)
        selection.check(offer, self._record.has_gateway_tools)
        return Session(
            self._context, SessionRecord(self.profile, str(id), [selection], self._record.key), self
        )

    def definitions(self, format: Format = "openai") -> list[dict[str, Any]]:
        """The session's tools, in the form of `openai`, `openai-responses`, `anthropic` or `mcp`."""
        offer = workers.read_tool_manifest(self._context.store, self.profile, self._record.key)
        if offer is None:
            raise UnknownProfileError(f"No worker has published the profile {self.profile!r}. Start one.")
        record = self._reopen()
        return build_definitions(offer, offer.scope(record.selections, record.has_gateway_tools), format)

    def info(self) -> dict[str, Any]:
        """The environment's backend, OS, Python and directory. It starts the environment if need be."""
        return run_sync(self._info(SYNC))

    def events(self, after: str | None = None, *, timeout: float | None = None) -> Iterator[Event]:
        """The events of its background processes, from the start or after a cursor, until it is closed."""
        return iterate_sync(self._events(SYNC, after, timeout))

    def upload(
        self, source: Path, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        """Copies a file or a folder into the environment, by default into the session's directory.

        It goes inside a `destination` that is a folder or ends in `/`, and otherwise takes that name.
        `progress` is given the bytes done and their total.
        """
        return run_sync(Upload(self, SYNC, source, destination, progress).run())

    def download(
        self, source: Path, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        """Like `upload`, but out of the environment, and by default into this process's directory."""
        return run_sync(Download(self, SYNC, source, destination, progress).run())

    def close(self) -> None:
        """Closes its children, cancels its calls and kills its processes. A persistent workspace is kept."""
        run_sync(self._close(SYNC))

    def delete(self) -> None:
        """Closes it, and removes its files and results everywhere. It works on a closed session too.

        A worker that is away removes its files when it is back. A child's files are its parent's, and stay.
        """
        run_sync(self._delete(SYNC))

    async def _info(self, concurrency: ConcurrencyBackend) -> dict[str, Any]:
        result = await self._call(
            concurrency, partial(self._build_request, "session.info", None, None, None, "info")
        )
        if result.error is not None:
            raise HermesTasksError(result.error.message)
        if is_output_dropped(result):
            raise HermesTasksError(DROPPED_NOTICE)
        return dict(result.value)

    async def _events(
        self, concurrency: ConcurrencyBackend, after: str | None, timeout: float | None
    ) -> AsyncGenerator[Event, None]:
        key, token = self._record.key, self._record.token

        def read(channel: str, cursor: str) -> events.EventPage:
            return events.read_session_events(self._context.store, key, token, channel, cursor)

        topic = events.session_topic(self._context.store, key)
        async with aclosing(self._context.follow(concurrency, topic, read, after, timeout)) as pages:
            async for page in pages:
                for event in page.events:
                    yield event

    async def _close(self, concurrency: ConcurrencyBackend) -> None:
        if self._is_closed:
            return
        last_call, key = str(uuid.uuid4()), self._record.key
        worth_waiting = await concurrency.run_io(
            partial(sessions.close_session, self._context.store, key, last_call)
        )
        self._note_closed()
        if worth_waiting:
            with suppress(TimeoutError):  # the worker still gets to it
                await Call(self._context, last_call)._await_result(concurrency, CLOSE_SECONDS)

    async def _delete(self, concurrency: ConcurrencyBackend) -> None:
        if not self._deleted:  # its id may be another session's by now
            await delete(self._context, concurrency, self._record.key, self._root._record.key, self.profile)
            self._deleted = True
            self._note_closed()

    def _note_closed(self) -> None:
        self._closed = True
        self._context.on_approval.pop(self._record.key, None)
        self._context.gateway_tools.pop(self._record.key, None)

    def _reopen(self) -> SessionRecord:
        """With every selection that it has had, so that a session which was forgotten comes back no wider."""
        self._check_open()
        while (opened := sessions.open_session(self._context.store, self._record)) is None:
            assert self._parent is not None
            self._parent._reopen()
        was_forgotten, self._record = self._record.token not in ("", opened.token), opened
        if was_forgotten and not opened.has_gateway_tools and self._context.gateway_tools.get(opened.key):
            self._give_tools()
        return self._record

    def _give_tools(self) -> None:
        context, key = self._context, self._record.key
        listings = [it.listing for it in context.gateway_tools[key].values()]
        context.start_dispatchers()
        gateway_tools.set_tools(context.store, key, context.listener.channel, listings)
        self._record = replace(self._record, has_gateway_tools=bool(listings))

    def _check_open(self) -> None:
        if self._is_closed:
            raise HermesTasksError(f"The session {shorten(self.id)!r} is closed. Open it again to use it.")

    @property
    def _is_closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent._is_closed)

    def _build_request(
        self,
        tool: str,
        arguments: Arguments,
        key: str | None,
        timeout: float | None,
        operation: Operation = "tool",
    ) -> NewCall:
        self._check_open()
        if timeout is not None and math.isnan(timeout):
            raise ValueError("The timeout must be a number of seconds.")
        try:
            text, refusal = encode_arguments(arguments), None
        except CallFailedError as error:
            text, refusal, key = "", error.result(), None
        has_tools = self._context.gateway_tools.get(self._root._record.key)
        return NewCall(
            id=str(uuid.uuid4()),
            session=self._record.key,
            profile=self.profile,
            tool=str(tool),
            arguments=text,
            operation=operation,
            timeout=None if timeout is None else min(max(timeout, 0), calls.MAX_TIMEOUT),
            idempotency_key=None if key is None else str(key),
            refusal=refusal,
            gateway=self._context.listener.channel if has_tools else "",
        )

    def _send(self, new: NewCall, reply_channel: str = "") -> tuple[Call, bool]:
        """Gives the call, and whether this is what put it on its way."""
        self._context.start_dispatchers()  # anew after a fork
        with large_write_slot(new.arguments):
            sender = Submitter(self._context.store, new, reply_channel)
            while (submission := sender.send()).outcome == "no_session":
                self._reopen()
        if submission.outcome == "conflict":
            raise IdempotencyError(
                f"The idempotency key {new.idempotency_key!r} was used for call {submission.id}, "
                "which has another tool or other arguments."
            )
        call = Call(self._context, submission.id, submission.refusal, self._on_proposals)
        return call, submission.outcome == "sent"

    async def _call(
        self,
        concurrency: ConcurrencyBackend,
        describe: Callable[[], NewCall],
        meanwhile: Callable[[Call, Waiter], Awaitable[None]] | None = None,
    ) -> Result:
        """Sends a call and waits for it. If the waiter is interrupted, the call is cancelled."""
        listener, call = self._context.listener, Call(self._context, str(uuid.uuid4()))
        sending, is_wanted = threading.Lock(), True

        def send() -> float | None:
            """Gives how long to wait for the result to ride in, if this is what put the call on its way."""
            nonlocal call
            new = replace(describe(), id=call.id)
            with sending:
                call, is_new = self._send(new, listener.channel) if is_wanted else (call, False)
            return (
                min(TIMINGS.result_poll_interval, math.inf if new.timeout is None else new.timeout)
                if is_new
                else None
            )

        def abandon() -> None:
            with sending:  # another thread may still be at it
                call._cancel_in_background()

        try:
            # The waiter is left with the call itself, so a quick call costs this side one round trip.
            with listener.subscribe(
                events.result_topic(self._context.store, call.id), concurrency.new_waiter()
            ) as waiter:
                timeout_left = await concurrency.run_io(send)
                if meanwhile is not None:
                    await meanwhile(call, waiter)
                elif timeout_left and (payload := await concurrency.wait(waiter, timeout_left)):
                    return await call._concluded(concurrency, Result.model_validate_json(payload))
            return await call._await_result(concurrency, None)
        except (HermesTasksError, ValueError):
            raise
        except BaseException:
            is_wanted = False
            concurrency.run_detached(abandon)
            raise
