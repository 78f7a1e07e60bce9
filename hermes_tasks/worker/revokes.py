"""Turns Celery's revoke, with or without terminate, into the cancellation of a call."""

import logging
from typing import Any

from celery.signals import task_revoked

from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import calls
from hermes_tasks.store.celery_control import control_channel, parse_revoked_ids
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription

STOCK_EXCHANGE = "celery"
logger = logging.getLogger(__name__)


class Revokes:
    """Listens to the broadcasts itself: Celery tells no running task of a plain revoke, and a worker that is
    draining hears none at all. It listens to those of stock Celery too, and answers nothing there.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        exchanges = {store.address.namespace, STOCK_EXCHANGE}
        channels = [control_channel(store.address, exchange) for exchange in exchanges]
        self._subscription = Subscription(store, channels, self._hear)
        # Celery drops a revoked task's message each time that it is sent, so its call has to end too.
        task_revoked.connect(self._on_revoked)
        # At each revoke Celery would warn that it has no result backend to record it in.
        logging.getLogger("celery.worker.control").addFilter(lambda it: "in backend" not in str(it.msg))

    def close(self) -> None:
        self._subscription.close()

    def _hear(self, envelope: str) -> None:
        for task_id in parse_revoked_ids(envelope):
            self._cancel(task_id)

    def _on_revoked(self, request: Any, **_: Any) -> None:
        self._cancel(request.id)

    def _cancel(self, call_id: str) -> None:
        try:
            if calls.exists(self._store, call_id):
                calls.cancel(self._store, call_id, "revoked")
        except HermesTasksError as error:
            logger.warning("A revoke was not recorded. %s", error)
