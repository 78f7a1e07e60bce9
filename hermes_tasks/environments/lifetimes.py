"""Applies the settings that do not shape an environment to the ones that are running."""

from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from hermes_tasks.config.settings import Settings
from hermes_tasks.config.shaping import live_values
from hermes_tasks.environments.environment import Environment, briefly
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.provisioner import lifetimes_of
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.store.environments import EnvironmentSpec


class Lifetimes:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._applied: WeakKeyDictionary[Environment, Settings] = WeakKeyDictionary()

    def follow_settings(self) -> None:
        """Starts an update of each held environment whose profile has been reloaded. It does not wait."""
        served = self._lifecycle.places.served()
        for environment in list(self._lifecycle.held.values()):
            record = environment.record
            if record.profile in served and self._applied.get(environment) is not served[record.profile]:
                update = partial(self.update, environment)
                self._lifecycle.chores.add(record.place, f"{record.id} lifetimes", update)

    def update(self, environment: Environment) -> None:
        """Brings an environment's record, guest and backend up to date."""
        record, backend, maker = environment.record, environment.backend, self._lifecycle.maker
        if (settings := self._lifecycle.places.served().get(record.profile)) is None:
            return
        terminal = settings.profile.terminal
        if record.fingerprint.startswith(settings.fingerprint):  # a session's overrides add to it
            backend.terminal = backend.terminal.model_copy(update=live_values(terminal))
        updated = record.model_copy(update=lifetimes_of(terminal))
        if updated != record:
            maker.set_lifetimes(updated)
        # The record of one that was taken over may have been updated while its guest was out of reach.
        if updated != record or record.id not in maker.made:
            with suppress(CallFailedError):  # it has died
                environment.request("linger", {"seconds": maker.lingering(updated)}, Message, briefly())
        environment.record, self._applied[environment] = updated, settings


def review_with_current_lifetimes(lifecycle: Lifecycle, facts: EnvironmentSpec) -> None:
    """Reviews an environment that is due, which a worker with other settings may have left."""
    if settings := lifecycle.places.served().get(facts.profile):
        updated = facts.model_copy(update=lifetimes_of(settings.profile.terminal))
        if updated != facts:
            lifecycle.maker.set_lifetimes(updated)
    lifecycle.review(facts)
