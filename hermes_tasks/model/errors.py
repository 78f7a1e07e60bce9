"""The exceptions that the package raises to programmers and operators.

A model's mistake, such as a call of an unknown tool, is never an exception. It comes back as a failed
`Result`.
"""


class HermesTasksError(Exception):
    """The base class of the exceptions that this package raises.

    It is also raised directly, for example when a closed client or session is used, or when `Session.info`
    fails.
    """


class BrokerUnavailableError(HermesTasksError):
    """Redis cannot be reached, or is full.

    Submitting a call raises this within about 15 seconds. Waiting for a call raises it only after 45 seconds
    of outage, and the call may then still run.
    """


class StoreError(HermesTasksError):
    """Redis returned an error that a retry cannot fix, for example because a record is damaged."""


class UnknownProfileError(HermesTasksError):
    """Workers are running, and none of them has the requested profile.

    `Session.definitions` also raises this if no worker has started yet.
    """


class UnknownSessionError(HermesTasksError):
    """The session does not exist: it was never opened, it has been deleted, or it has expired."""


class UnknownCallError(HermesTasksError):
    """The call, approval request or proposal does not exist, or has expired."""


class ScopeError(HermesTasksError):
    """A session asked for a toolset or tool that does not exist, or for something that is not allowed.

    Examples of the latter are a `cwd` or an `image` that the profile does not let sessions choose.
    """


class ConfigError(HermesTasksError):
    """A configuration file, a broker URL or an option is invalid."""


class IdempotencyError(HermesTasksError):
    """An idempotency key was reused with a different tool or different arguments."""
