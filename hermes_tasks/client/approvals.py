"""Brings approval requests to the `on_approval` callbacks of a client's sessions."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import get_args

from hermes_tasks.client.notifications import NotificationListener
from hermes_tasks.model.approvals import ApprovalRequest, Choice
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.store import approvals
from hermes_tasks.store.connection import Store, retry_while_unavailable

POLL_INTERVAL = 1
OnApproval = Callable[[ApprovalRequest], str | None]
logger = logging.getLogger(__name__)


def default_approver() -> str:
    return f"{os.environ.get('USER') or os.getuid()}@{socket.gethostname()}"


class ApprovalDispatcher:
    """Each callback runs in a thread of its own, so that it may take long and make calls itself."""

    def __init__(
        self, store: Store, listener: NotificationListener, callbacks: dict[str, OnApproval]
    ) -> None:
        """`callbacks` are by session key, and may change."""
        self._store = store
        self._listener = listener
        self._callbacks = callbacks
        self._askers: dict[str, list[str]] = {}
        """Of the open requests. One that has been handed over has none."""
        threading.Thread(target=self._attend, name="hermes-tasks-approvals", daemon=True).start()

    def _attend(self) -> None:
        with self._listener.subscribe(approvals.topic(self._store)) as waiter:
            while not self._listener.is_closed:
                with suppress(HermesTasksError):  # whoever waits for the call is told
                    if self._callbacks:
                        self._look()
                waiter.wait(POLL_INTERVAL)

    def _look(self) -> None:
        ids = approvals.open_request_ids(self._store, self._listener.channel)
        self._askers = {it: self._askers[it] for it in ids if it in self._askers}
        self._askers |= approvals.requesting_sessions(
            self._store, [it for it in ids if it not in self._askers]
        )
        for request_id, sessions in self._askers.items():
            callbacks = [it for it in map(self._callbacks.get, sessions) if it is not None]
            if callbacks:
                for request in approvals.open_requests(self._store, [request_id]):
                    threading.Thread(target=self._consult, args=(callbacks[0], request), daemon=True).start()
                sessions.clear()

    def _consult(self, callback: OnApproval, request: ApprovalRequest) -> None:
        try:
            choice = None if (given := callback(request)) is None else parse_choice(given)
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
