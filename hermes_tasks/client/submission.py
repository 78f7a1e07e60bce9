"""Storing a call exactly once, when the broker may stand still or go away before it has replied."""

import time

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store import calls
from hermes_tasks.store.calls import NewCall, Submission
from hermes_tasks.store.connection import RETRY_INTERVAL, Store, UnansweredError


class Submitter:
    """A call that arrives after its sender has given up is refused, so that it cannot run unseen."""

    def __init__(self, store: Store, call: NewCall, reply_channel: str) -> None:
        self._store = store
        self._call = call
        self._reply_channel = reply_channel
        self._give_up_at = time.monotonic() + TIMINGS.submit_timeout
        self._unanswered_in = ""
        """The epoch that an attempt with no reply may have reached."""

    def send(self) -> Submission:
        while True:
            clock_sample, began = self._store.clock_sample, time.monotonic()
            not_after = clock_sample.server_time_in(self._give_up_at - began)
            try:
                submission = calls.submit(
                    self._store, self._call, self._reply_channel, not_after, self._unanswered_in
                )
            except BrokerUnavailableError as error:
                if isinstance(error, UnansweredError):
                    self._unanswered_in = self._unanswered_in or clock_sample.epoch
                if not self._unanswered_in:
                    raise
                if time.monotonic() >= self._give_up_at:
                    doubt = f"The call {self._call.id} was stored before that, or never will be."
                    raise BrokerUnavailableError(f"{str(error).rstrip('.')}. {doubt}") from error
                time.sleep(RETRY_INTERVAL)
                continue
            if submission.outcome != "late":
                return submission
            # Nothing is stored, and the reply has set our idea of the broker's clock right.
            # The next attempt may wait as long for a connection as this one did, so it gets that time too.
            now = time.monotonic()
            self._give_up_at, self._unanswered_in = now + (now - began) + TIMINGS.submit_timeout, ""
