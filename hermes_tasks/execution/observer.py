"""What a worker says of its calls, to whoever measures them."""

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.model.result import Result
from hermes_tasks.tools.context import ToolContext


class CallObserver:
    """This one does nothing, and is a worker's own until it has metrics. Without a `tool`, none was found."""

    def started(self, context: ToolContext, tool: Tool[ToolContext] | None, waited_seconds: float) -> None:
        """Only of a top-level call, since a nested one is in no queue."""

    def answered(self, context: ToolContext, choice: str, waited_seconds: float) -> None:
        pass

    def ended(
        self, context: ToolContext, tool: Tool[ToolContext] | None, result: Result, seconds: float
    ) -> None:
        pass
