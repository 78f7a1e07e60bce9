"""The public, blocking handle on a submitted call."""

from collections.abc import Iterator

from hermes_tasks.client.call_core import CallCore
from hermes_tasks.client.concurrency import SYNC, iterate_sync, run_sync
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import Result


class Call:
    """A submitted tool call. Get one from `Session.submit`, `Client.get_call` or `Client.apply`.

    Attributes:
        id (str): The call's id, which is also the id of its Celery task.
    """

    def __init__(self, core: CallCore) -> None:
        self.id = core.id
        self._core = core

    def __repr__(self) -> str:
        return f"Call({self.id!r})"

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the call to end, and return its result.

        A timeout or Ctrl-C stops only the waiting. The call keeps running.

        Args:
            timeout: How many seconds to wait. By default there is no limit.

        Returns:
            The result, whether the call succeeded or failed.

        Raises:
            TimeoutError: The call did not end within `timeout`.
            UnknownCallError: The result has expired. Results are kept for an hour.
            BrokerUnavailableError: Redis has been unreachable for 45 seconds.
        """
        return run_sync(self._core.wait_for_result(SYNC, timeout))

    def events(self, after: str | None = None, *, timeout: float | None = None) -> Iterator[Event]:
        """Iterate over the call's events as they happen, up to and including `finished`.

        Args:
            after: The `cursor` of the event to resume after. By default, start with the first event.
            timeout: How many seconds the whole iteration may wait. By default there is no limit.

        Returns:
            An iterator, which may be started in one thread and continued in another.

        Raises:
            TimeoutError: The call did not end within `timeout`.
            ValueError: `after` is not a cursor.
            UnknownCallError: The call's record has expired.
            BrokerUnavailableError: Redis has been unreachable for 45 seconds.
        """
        return iterate_sync(self._core.events(SYNC, after, timeout))

    def cancel(self) -> bool:
        """Ask for the call to be stopped, without waiting for that.

        To wait, call `result`. When the result arrives, the call's processes are dead.

        Returns:
            Whether the call was still unfinished.
        """
        return self._core.cancel()
