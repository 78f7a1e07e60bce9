"""Stores a call in Redis exactly once, even if Redis stalls or disconnects before it replies."""

import time

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store import calls
from hermes_tasks.store.calls import NewCall, Submission
from hermes_tasks.store.connection import RETRY_INTERVAL, Store, UnansweredError


class Submitter:
    """Sends one call to Redis, and retries while it is unknown whether the call was stored.

    A retry is safe because it has the same call id. Each attempt also carries a deadline on Redis's clock.
    Redis refuses an attempt that arrives later, so a call cannot start after its caller was told that the
    submission failed.
    """

    def __init__(self, store: Store, call: NewCall, reply_channel: str) -> None:
        """If `reply_channel` is not empty, Redis notifies that channel when the call ends."""
        self._store = store
        self._call = call
        self._reply_channel = reply_channel
        self._deadline = time.monotonic() + TIMINGS.submit_timeout
        self._unanswered_epoch = ""
        """The broker's epoch when an attempt first got no reply, and so may have stored the call."""

    def send(self) -> Submission:
        """Store the call and return Redis's answer, or raise `BrokerUnavailableError`."""
        while True:
            clock_sample, started_at = self._store.clock_sample, time.monotonic()
            not_after = clock_sample.server_time_in(self._deadline - started_at)
            try:
                submission = calls.submit(
                    self._store, self._call, self._reply_channel, not_after, self._unanswered_epoch
                )
            except BrokerUnavailableError as error:
                if isinstance(error, UnansweredError):
                    self._unanswered_epoch = self._unanswered_epoch or clock_sample.epoch
                if not self._unanswered_epoch:  # no attempt can have reached Redis
                    raise
                if time.monotonic() >= self._deadline:
                    advice = f"The call {self._call.id} was stored before that, or never will be."
                    raise BrokerUnavailableError(f"{str(error).rstrip('.')}. {advice}") from error
                time.sleep(RETRY_INTERVAL)
                continue
            if submission.outcome != "late":
                return submission
            # Nothing was stored, and the reply has corrected the store's estimate of Redis's clock. The next
            # attempt may wait for a connection as long as this one did, so it gets that much extra time.
            now = time.monotonic()
            self._deadline = now + (now - started_at) + TIMINGS.submit_timeout
            self._unanswered_epoch = ""
