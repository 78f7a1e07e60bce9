"""Hands a stopping or draining worker's running calls over to other workers."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import recovery
from hermes_tasks.store.connection import Store

logger = logging.getLogger(__name__)


class Handover:
    """Gives up recoverable calls in Redis, and then stops following them here. Their guests go on."""

    def __init__(self, store: Store, get_lease_id: Callable[[], str], active_calls: ActiveCalls) -> None:
        self._store = store
        self._get_lease_id = get_lease_id
        self._active_calls = active_calls

    def run(self, grace_seconds: float) -> None:
        """Hand each session's calls over as soon as a successor can take them, for up to `grace_seconds`.

        After that, leave the remaining recoverable calls for a worker that has yet to start.
        """
        deadline = time.monotonic() + grace_seconds
        while (time_left := deadline - time.monotonic()) > 0 and not self._active_calls.is_halted:
            with suppress(HermesTasksError):
                self.offer_movable()
            time.sleep(min(time_left, TIMINGS.handover_interval))
        if not self._active_calls.is_halted:
            with suppress(HermesTasksError):
                self.offer_at_once(list(self._active_calls.histories))

    def offer_movable(self) -> None:
        """Hand over the calls that another worker can take now."""
        for call_ids in recovery.list_movable(self._store, self._get_lease_id()):
            self._hand_over(call_ids, at_once=False)

    def offer_at_once(self, call_ids: list[str]) -> None:
        """Give up those of the calls that are recoverable, even if no worker can take them yet."""
        self._hand_over(call_ids, at_once=True)

    def _hand_over(self, call_ids: list[str], *, at_once: bool) -> None:
        histories = {it: history for it in call_ids if (history := self._active_calls.histories.get(it))}
        if len(histories) < len(call_ids) and not at_once:
            return
        # A frozen program stands still while its time runs. So the others go on until the slowest is frozen.
        trackers = sorted((it.nested_calls for it in histories.values()), key=lambda it: it.busy_since)
        if not all(it.freeze(at_once=at_once) for it in trackers):
            return
        for history in histories.values():
            if history.nested_calls.last_started and not at_once:
                history.executions.flush()  # a reply that is still on its way would be lost
        self._active_calls.offered.update(histories)
        last_nested = {it: history.nested_calls.last_started for it, history in histories.items()}
        for call_id in recovery.hand_over(self._store, self._get_lease_id(), last_nested):
            logger.info("The call %s is handed over.", call_id)
            self._active_calls.cancel(call_id, "handed_over")
