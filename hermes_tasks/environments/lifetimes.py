"""Applies the settings that do not shape an environment to the ones that are running."""

from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from hermes_tasks.config.fingerprint import live_values
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.environments.environment import Environment, short_deadline
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.provisioner import lifetime_fields
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.environments import EnvironmentSpec


class LifetimeUpdater:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._applied: WeakKeyDictionary[Environment, ProfileSettings] = WeakKeyDictionary()

    def follow_settings(self) -> None:
        """Starts an update of each held environment whose profile has been reloaded. It does not wait."""
        served = self._lifecycle.places.served()
        for environment in list(self._lifecycle.held.values()):
            record = environment.record
            if record.profile in served and self._applied.get(environment) is not served[record.profile]:
                update = partial(self.update, environment)
                self._lifecycle.jobs.add(record.place, f"{record.id} lifetimes", update)

    def update(self, environment: Environment) -> None:
        """Brings an environment's record, guest and backend up to date."""
        record, backend, provisioner = environment.record, environment.backend, self._lifecycle.provisioner
        if (settings := self._lifecycle.places.served().get(record.profile)) is None:
            return
        terminal = settings.profile.terminal
        if record.fingerprint.startswith(settings.fingerprint):  # a session's overrides add to it
            backend.terminal = backend.terminal.model_copy(update=live_values(terminal))
        updated = record.model_copy(update=lifetime_fields(terminal))
        if updated != record:
            provisioner.set_lifetimes(updated)
        # The record of one that was taken over may have been updated while its guest was out of reach.
        if updated != record or record.id not in provisioner.created:
            with suppress(CallFailedError):  # it has died
                environment.request(
                    "linger", {"seconds": provisioner.linger_seconds(updated)}, Message, short_deadline()
                )
        environment.record, self._applied[environment] = updated, settings


def reconcile_with_current_lifetimes(lifecycle: Lifecycle, environment_spec: EnvironmentSpec) -> None:
    """Reviews an environment that is due, which a worker with other settings may have left."""
    if settings := lifecycle.places.served().get(environment_spec.profile):
        updated = environment_spec.model_copy(update=lifetime_fields(settings.profile.terminal))
        if updated != environment_spec:
            lifecycle.provisioner.set_lifetimes(updated)
    lifecycle.reconcile(environment_spec)
