"""What a worker says of its calls, to whoever measures them."""

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.model.result import Result


class Observer:
    """This one does nothing, and is a worker's own until it has metrics. Without a `tool`, none was found."""

    def started(self, call: Invocation, tool: Tool[Invocation] | None, waited_seconds: float) -> None:
        """Only of a top-level call, since a nested one is in no queue."""

    def answered(self, call: Invocation, choice: str, waited_seconds: float) -> None:
        pass

    def ended(self, call: Invocation, tool: Tool[Invocation] | None, result: Result, seconds: float) -> None:
        pass
