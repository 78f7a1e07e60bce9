"""The format version of everything that is stored in Redis or sent through it."""

from hermes_tasks.model.errors import HermesTasksError

FORMAT = 2


class NewerFormatError(HermesTasksError):
    """A record was written by a newer version of hermes-tasks than this one."""

    def __init__(self, what: str, found: object) -> None:
        super().__init__(
            f"{what} has format {found}, and this version of hermes-tasks reads up to {FORMAT}. Upgrade it."
        )


class OlderWorkersError(HermesTasksError):
    """Workers that use an older format are running on the same broker."""

    def __init__(self) -> None:
        super().__init__(
            f"Workers of an earlier format than {FORMAT} are running on this broker. "
            "Stop them all, and start them again with this version of hermes-tasks."
        )
