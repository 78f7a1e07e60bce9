"""The implementation of a call, which `Call` and `AsyncCall` share."""

import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from functools import partial

from pydantic_core import to_jsonable_python

from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.context import ClientContext
from hermes_tasks.common.encoded import with_proposals
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError, UnknownCallError
from hermes_tasks.model.events import Event, Finished
from hermes_tasks.model.reasons import call_error
from hermes_tasks.model.result import Proposal, Result
from hermes_tasks.store import calls, events
from hermes_tasks.store.connection import retry_while_unavailable
from hermes_tasks.store.events import EventPage

OnProposals = Callable[[list[Proposal]], object]
logger = logging.getLogger(__name__)


class CallCore:
    """Waits for one call's result and events, cancels the call, and caches its result."""

    def __init__(
        self,
        context: ClientContext,
        call_id: str,
        result: Result | None = None,
        on_proposals: OnProposals | None = None,
    ) -> None:
        """`result` is given if the call was refused when it was submitted."""
        self.id = call_id
        self._context = context
        self._result = result
        self._last_seen_unfinished = time.time()
        self._on_proposals = on_proposals
        self._result_lock = threading.RLock()

    async def wait_for_result(self, concurrency: ConcurrencyBackend, timeout: float | None) -> Result:
        if self._result is not None:
            return await self.accept_result(concurrency, self._result)

        def read(channel: str, _cursor: str) -> EventPage:
            return self._note_state(events.read_result(self._context.store, self.id, channel))

        topic = events.result_topic(self._context.store, self.id)
        try:
            # `read_result` returns no events before the end, so there is exactly one page.
            (page,) = [
                it async for it in self._context.poller.follow(concurrency, topic, read, None, timeout)
            ]
        except BrokerUnavailableError as error:
            # A caller of `Session.call` has no other way to learn the call's id.
            raise BrokerUnavailableError(f"The call {self.id} may still run. {error}") from error
        return await self.accept_result(concurrency, page.result or self._result_for_missing_record())

    def has_ended(self) -> bool:
        """Read the call's state once. If it is unfinished, Redis will notify this client of its result."""
        page = events.read_result(self._context.store, self.id, self._context.connection.listener.channel)
        return self._note_state(page).state != "unfinished"

    async def events(
        self, concurrency: ConcurrencyBackend, after: str | None, timeout: float | None
    ) -> AsyncGenerator[Event, None]:
        def read(channel: str, cursor: str) -> EventPage:
            return self._note_state(events.read_call_events(self._context.store, self.id, channel, cursor))

        topic = events.call_topic(self._context.store, self.id)
        async with aclosing(self._context.poller.follow(concurrency, topic, read, after, timeout)) as pages:
            async for page in pages:
                if page.result is not None:
                    accepted = await self.accept_result(concurrency, page.result)
                    # The last event must show what `on_proposals` returned. With no proposals it keeps the
                    # result that was just read, whose notices say whether earlier events have been dropped.
                    if page.result.proposals:
                        page.events[-1] = page.events[-1].model_copy(update={"result": accepted})
                for event in page.events:
                    yield event
                if page.state == "gone":
                    self._result = result = self._result_for_missing_record()
                    now = datetime.now(UTC)
                    cursor = f"{int(now.timestamp() * 1000)}-0"
                    yield Finished(type="finished", call_id=self.id, time=now, cursor=cursor, result=result)

    async def accept_result(self, concurrency: ConcurrencyBackend, result: Result) -> Result:
        """Cache the call's result and return it. The first time, pass any proposals to `on_proposals`."""
        if result.proposals:
            return await concurrency.run_callback(partial(self._cache_result, result))
        return self._cache_result(result)

    def cancel(self) -> bool:
        return calls.cancel(self._context.store, self.id, "requested", revoke=True)

    def cancel_with_retries(self) -> None:
        """Cancel the call without raising. If Redis is unavailable, keep trying in a background thread.

        This is for a caller that has been interrupted, and so cannot retry.
        """

        def keep_trying() -> None:
            with suppress(HermesTasksError):
                retry_while_unavailable(self.cancel)

        try:
            self.cancel()
        except HermesTasksError as error:
            logger.warning("The call %s is not cancelled yet, and may still run. %s", self.id, error)
            threading.Thread(target=keep_trying, name="hermes-tasks-cancel", daemon=True).start()

    def _cache_result(self, result: Result) -> Result:
        with self._result_lock:
            if self._result is None:
                self._result = result  # set first, in case the callback asks for this call's result
                if result.proposals and self._on_proposals is not None:
                    self._result = _apply_on_proposals(self._on_proposals, result)
            return self._result

    def _note_state(self, page: EventPage) -> EventPage:
        if page.state == "unfinished":
            self._last_seen_unfinished = time.time()
        return page

    def _result_for_missing_record(self) -> Result:
        """Decide why Redis has no record of the call. If it cannot have expired yet, Redis has lost it."""
        if self._result is None and time.time() - self._last_seen_unfinished >= calls.RESULT_TTL:
            raise UnknownCallError(f"The result of call {self.id} has expired.")
        return self._result or call_error("broker_reset").result()


def _apply_on_proposals(callback: OnProposals, result: Result) -> Result:
    """Call the gateway's callback, and put what it returns where the model sees the proposals."""
    try:
        shown = to_jsonable_python(callback(list(result.proposals)))
    except Exception:  # the call has run, so a failing callback must not lose its result
        logger.exception("on_proposals failed")
        return result
    return result if shown is None else with_proposals(result, shown)
