"""Delivers approval requests to the `on_approval` callbacks of a client's sessions."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import get_args

from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.approvals import ApprovalRequest, Choice, default_approver
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.store import approvals
from hermes_tasks.store.connection import Store, retry_while_unavailable

OnApproval = Callable[[ApprovalRequest], str | None]
logger = logging.getLogger(__name__)


class ApprovalDispatcher:
    """Watches for approval requests in a background thread, and answers them with the callbacks.

    Each callback runs in a thread of its own, so it may take a long time and may make calls itself.
    """

    def __init__(
        self, store: Store, listener: NotificationListener, callbacks: dict[str, OnApproval]
    ) -> None:
        """Start the thread. `callbacks` is keyed by session key, and the client keeps updating it."""
        self._store = store
        self._listener = listener
        self._callbacks = callbacks
        self._sessions_by_request: dict[str, list[str]] = {}
        """For each open request, the keys of its session and that session's ancestors.

        The list is emptied when the request is dispatched, so that a callback sees it only once.
        """
        threading.Thread(target=self._run, name="hermes-tasks-approvals", daemon=True).start()

    def _run(self) -> None:
        with self._listener.subscribe(approvals.topic(self._store)) as waiter:
            while not self._listener.is_closed:
                with suppress(HermesTasksError):  # the thread that waits for the call reports an outage
                    if self._callbacks:
                        self._dispatch_new_requests()
                waiter.wait(TIMINGS.approval_poll_interval)

    def _dispatch_new_requests(self) -> None:
        open_ids = approvals.open_request_ids(self._store, self._listener.channel)
        known = {it: self._sessions_by_request[it] for it in open_ids if it in self._sessions_by_request}
        new_ids = [it for it in open_ids if it not in known]
        self._sessions_by_request = known | approvals.requesting_sessions(self._store, new_ids)
        for request_id, sessions in self._sessions_by_request.items():
            callbacks = [it for it in map(self._callbacks.get, sessions) if it is not None]
            if callbacks:
                for request in approvals.open_requests(self._store, [request_id]):
                    threading.Thread(
                        target=self._answer_with, args=(callbacks[0], request), daemon=True
                    ).start()
                sessions.clear()

    def _answer_with(self, callback: OnApproval, request: ApprovalRequest) -> None:
        try:
            given = callback(request)
            choice = None if given is None else parse_choice(given)
        except Exception:
            logger.exception("on_approval failed, so the request %s is denied", request.id)
            choice = "deny"
        if choice and not self._listener.is_closed:
            answer = partial(approvals.answer, self._store, request.id, choice, default_approver())
            with suppress(BrokerUnavailableError):
                retry_while_unavailable(answer, lambda: not self._listener.is_closed)


def parse_choice(given: object) -> Choice:
    choices: tuple[Choice, ...] = get_args(Choice)
    if given not in choices:
        raise ValueError(f"An answer is one of {', '.join(choices)}, and not {given!r}.")
    return choices[choices.index(given)]
