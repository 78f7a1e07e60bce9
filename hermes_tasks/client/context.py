"""The state that a client shares with its sessions and calls."""

from hermes_tasks.client.callbacks import CallbackRegistry
from hermes_tasks.client.connection import BrokerConnection
from hermes_tasks.client.polling import EventPoller
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.store.connection import Store


class ClientContext:
    """Groups a client's connection, callbacks and poller, so that each session and call can reach them."""

    def __init__(self, address: BrokerAddress) -> None:
        self.connection = BrokerConnection(address)
        self.callbacks = CallbackRegistry(self.connection)
        self.poller = EventPoller(self.connection)

    @property
    def store(self) -> Store:
        return self.connection.store
