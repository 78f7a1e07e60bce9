"""The hooks through which the gate reports calls to the metrics."""

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.model.result import Result
from hermes_tasks.tools.context import ToolContext


class CallObserver:
    """Observes the start and end of calls. This base class does nothing, and is used when metrics are off.

    `tool` is None if the call names no tool that its session has.
    """

    def started(self, context: ToolContext, tool: Tool[ToolContext] | None, waited_seconds: float) -> None:
        """Record that a top-level call has left its queue. Nested calls are never queued."""

    def answered(self, context: ToolContext, choice: str, waited_seconds: float) -> None:
        pass

    def ended(
        self, context: ToolContext, tool: Tool[ToolContext] | None, result: Result, seconds: float
    ) -> None:
        pass
