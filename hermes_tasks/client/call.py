"""A submitted call."""

import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from functools import partial

from pydantic_core import to_jsonable_python

from hermes_tasks.client.concurrency import SYNC, ConcurrencyBackend, iterate_sync, run_sync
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


class Call:
    """Made by `Session.submit` and `Client.get_call`."""

    def __init__(
        self,
        context: ClientContext,
        call_id: str,
        result: Result | None = None,
        on_proposals: OnProposals | None = None,
    ) -> None:
        self.id = call_id
        self._context = context
        self._result = result
        self._seen_at = time.time()
        self._on_proposals = on_proposals
        self._concluding = threading.RLock()

    def __repr__(self) -> str:
        return f"Call({self.id!r})"

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. `TimeoutError` and Ctrl-C stop the waiting, not the call."""
        return run_sync(self._await_result(SYNC, timeout))

    def events(self, after: str | None = None, *, timeout: float | None = None) -> Iterator[Event]:
        """Its events from the start, or after a cursor, up to and including `run_sync`."""
        return iterate_sync(self._events(SYNC, after, timeout))

    def cancel(self) -> bool:
        """Asks for the call to stop, and says whether it was still unfinished. `result()` waits for that."""
        return calls.cancel(self._context.store, self.id, "requested", revoke=True)

    async def _await_result(self, concurrency: ConcurrencyBackend, timeout: float | None) -> Result:
        if self._result is not None:
            return await self._concluded(concurrency, self._result)

        def read(channel: str, _after: str) -> EventPage:
            return self._seen(events.read_result(self._context.store, self.id, channel))

        topic = events.result_topic(self._context.store, self.id)
        try:
            (page,) = [it async for it in self._context.follow(concurrency, topic, read, None, timeout)]
        except BrokerUnavailableError as error:
            # Whoever came by `session.call` has no other way to learn its id.
            raise BrokerUnavailableError(f"The call {self.id} may still run. {error}") from error
        return await self._concluded(concurrency, page.result or self._forgotten())

    async def _events(
        self, concurrency: ConcurrencyBackend, after: str | None, timeout: float | None
    ) -> AsyncGenerator[Event, None]:
        def read(channel: str, cursor: str) -> EventPage:
            return self._seen(events.read_call_events(self._context.store, self.id, channel, cursor))

        topic = events.call_topic(self._context.store, self.id)
        async with aclosing(self._context.follow(concurrency, topic, read, after, timeout)) as pages:
            async for page in pages:
                if page.result is not None:
                    kept = await self._concluded(concurrency, page.result)
                    # Otherwise the stored one is given, since it says whether earlier events are gone.
                    if page.result.proposals:
                        page.events[-1] = page.events[-1].model_copy(update={"result": kept})
                for event in page.events:
                    yield event
                if page.state == "gone":
                    self._result = result = self._forgotten()
                    now = datetime.now(UTC)
                    cursor = f"{int(now.timestamp() * 1000)}-0"
                    yield Finished(type="finished", call_id=self.id, time=now, cursor=cursor, result=result)

    async def _concluded(self, concurrency: ConcurrencyBackend, result: Result) -> Result:
        return (
            await concurrency.run_callback(partial(self._conclude, result))
            if result.proposals
            else self._conclude(result)
        )

    def _cancel_in_background(self) -> None:
        """Cancels it for a caller who is leaving, and so cannot be told that this has to be tried again."""

        def keep_trying() -> None:
            with suppress(HermesTasksError):
                retry_while_unavailable(self.cancel)

        try:
            self.cancel()
        except HermesTasksError as error:
            logger.warning("The call %s is not cancelled yet, and may still run. %s", self.id, error)
            threading.Thread(target=keep_trying, name="hermes-tasks-cancel", daemon=True).start()

    def _conclude(self, result: Result) -> Result:
        """Keeps the result, and shows its proposals to the gateway once."""
        with self._concluding:
            if self._result is None:
                self._result = result
                if result.proposals and self._on_proposals is not None:
                    self._result = _as_shown_by(self._on_proposals, result)
            return self._result

    def _seen(self, page: EventPage) -> EventPage:
        if page.state == "unfinished":
            self._seen_at = time.time()
        return page

    def _forgotten(self) -> Result:
        if self._result is None and time.time() - self._seen_at >= calls.RESULT_TTL:
            raise UnknownCallError(f"The result of call {self.id} has expired.")
        return self._result or call_error("broker_reset").result()


def _as_shown_by(callback: OnProposals, result: Result) -> Result:
    try:
        shown = to_jsonable_python(callback(list(result.proposals)))
    except Exception:  # the call has run, so its result must not be lost with this
        logger.exception("on_proposals failed")
        return result
    return result if shown is None else with_proposals(result, shown)
