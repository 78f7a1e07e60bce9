"""The backends that a worker has, by the name in `terminal.backend`."""

from hermes_tasks.backends.base import Backend
from hermes_tasks.backends.local import LocalBackend
from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.address import BrokerAddress


def available_backends(state: StateFolder, address: BrokerAddress) -> dict[str, Backend]:
    return {"local": LocalBackend(state, address)}
