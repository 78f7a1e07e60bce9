"""Cancels a call when its Celery task is revoked, with or without `terminate`."""

import logging

from hermes_tasks.broker.messages import control_channel, parse_revoked_ids
from hermes_tasks.broker.revokes import on_task_revoked
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.store import calls, recovery
from hermes_tasks.store.connection import Store
from hermes_tasks.store.subscription import Subscription

DEFAULT_CELERY_EXCHANGE = "celery"
logger = logging.getLogger(__name__)


class RevokeListener:
    """Subscribes to Celery's control broadcasts, and cancels the calls that they revoke.

    Celery's own handling is not enough: it does not tell a running task about a plain revoke, and a worker
    that is shutting down receives no broadcasts. This also listens on Celery's default exchange, so that a
    revoke from an unconfigured Celery application works. It never replies there.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        exchanges = {store.address.namespace, DEFAULT_CELERY_EXCHANGE}
        channels = [control_channel(store.address, exchange) for exchange in exchanges]
        self._subscription = Subscription(store, channels, self._on_broadcast)
        # Celery discards a revoked task's message each time it is resent, so the call could never run. One
        # that is still unfinished after its cancel is orphaned, and a worker must take it over to stop it.
        on_task_revoked(self._cancel)

    def close(self) -> None:
        self._subscription.close()

    def _on_broadcast(self, message: str) -> None:
        for task_id in parse_revoked_ids(message):
            self._cancel(task_id)

    def _cancel(self, call_id: str) -> bool:
        """Cancel a call, and return whether it may still need a worker."""
        try:
            if calls.exists(self._store, call_id) and calls.cancel(self._store, call_id, "revoked"):
                return not recovery.find_ended(self._store, [call_id])
        except HermesTasksError as error:
            logger.warning("A revoke was not recorded. %s", error)
        return False
