"""Applies reloaded settings to running environments, where a change needs no restart."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from hermes_tasks.config.fingerprint import live_values
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.environment import Environment
from hermes_tasks.environments.guest_connection import short_deadline
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.provisioner import Provisioner, lifetime_fields
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentRecord, EnvironmentStore
from hermes_tasks.store.lifetimes import set_lifetimes


class LifetimeUpdater:
    """Keeps a running environment's lifetime, maximum age and retention equal to its profile's."""

    def __init__(
        self,
        store: Store,
        provider: BackendProvider,
        records: EnvironmentStore,
        jobs: BackgroundJobs,
        provisioner: Provisioner,
    ) -> None:
        self._store = store
        self._provider = provider
        self._records = records
        self._jobs = jobs
        self._provisioner = provisioner
        self._applied: WeakKeyDictionary[Environment, ProfileSettings] = WeakKeyDictionary()

    def schedule_updates(self, environments: Iterable[Environment]) -> None:
        """Start a background update of each environment whose profile has been reloaded."""
        served = self._provider.served()
        for environment in environments:
            record = environment.record
            if record.profile in served and self._applied.get(environment) is not served[record.profile]:
                self._jobs.add(record.place, f"{record.id} lifetimes", partial(self.update, environment))

    def update(self, environment: Environment) -> None:
        """Bring a held environment's backend, record and guest up to date."""
        record, backend = environment.record, environment.backend
        if (settings := self._provider.served().get(record.profile)) is None:
            return
        if record.fingerprint.startswith(settings.fingerprint):  # a session's overrides add a suffix
            backend.terminal = backend.terminal.model_copy(update=live_values(settings.profile.terminal))
        updated = self._store_lifetimes(record, settings)
        # After a takeover the guest may be behind its record, which can be updated while no one is attached.
        if updated != record or record.id not in self._provisioner.created:
            arguments = {"seconds": self._provisioner.linger_seconds(updated)}
            with suppress(CallFailedError):  # the guest has died
                environment.request("linger", arguments, Message, short_deadline())
        environment.record, self._applied[environment] = updated, settings

    def update_record(self, record: EnvironmentRecord) -> None:
        """Update only the record in Redis, which a worker with other settings may have written."""
        if settings := self._provider.served().get(record.profile):
            self._store_lifetimes(record, settings)

    def _store_lifetimes(self, record: EnvironmentRecord, settings: ProfileSettings) -> EnvironmentRecord:
        updated = record.model_copy(update=lifetime_fields(settings.profile.terminal))
        if updated != record:
            set_lifetimes(self._store, self._records.lease(), updated)
        return updated
