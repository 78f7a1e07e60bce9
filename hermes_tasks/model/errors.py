"""Exceptions, for the programmer and the operator. What a model gets wrong is a `Result` instead."""


class HermesTasksError(Exception):
    """The base of every exception that this package raises."""


class BrokerUnavailableError(HermesTasksError):
    """Redis cannot be reached, or refuses to work."""


class StoreError(HermesTasksError):
    """Redis answered with an error that trying again cannot cure, as for a damaged record."""


class UnknownProfileError(HermesTasksError):
    """No worker's configuration has the profile."""


class UnknownCallError(HermesTasksError):
    """There is no such call, approval request or proposal, or it has expired."""


class ScopeError(HermesTasksError):
    """A session was asked for with a toolset or a tool that does not exist."""


class ConfigError(HermesTasksError):
    """A configuration file, an address or an option is wrong."""


class IdempotencyError(HermesTasksError):
    """An idempotency key was used again for another call."""
