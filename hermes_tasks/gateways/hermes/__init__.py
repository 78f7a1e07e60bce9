"""The plugin for Hermes Agent.

Hermes keeps its own tools when a plugin fails to load. So this module needs only the standard library, and
shuts the gateway's host off before it tries anything that can fail.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

ROUTED_TOOLS = ("terminal", "process", "read_file", "write_file", "patch", "search_files", "execute_code")
logger = logging.getLogger(__name__)


def register(ctx: Any) -> None:
    middleware = _FailClosedMiddleware()
    ctx.register_middleware("tool_execution", middleware.intercept)
    try:
        from hermes_tasks.gateways.hermes.routing import Router

        router = Router(ctx)
        router.install()
        middleware.route = router.route
    except Exception as error:
        middleware.problem = f"The plugin hermes-tasks could not start: {type(error).__name__}: {error}"
        logger.error(
            "%s Until that is mended, these are refused: %s.", middleware.problem, ", ".join(ROUTED_TOOLS)
        )


def error_result(tool: str, message: str, status: str = "error") -> str:
    shape = {"output": "", "exit_code": -1} if tool == "terminal" else {}
    return json.dumps({**shape, "status": status, "error": message}, ensure_ascii=False)


class _FailClosedMiddleware:
    def __init__(self) -> None:
        self.route: Callable[..., Any] | None = None
        self.problem = "The plugin hermes-tasks is still starting."

    def intercept(self, tool_name: str, args: Any, next_call: Callable[[Any], Any], **metadata: Any) -> Any:
        if tool_name not in ROUTED_TOOLS:
            return next_call(args)
        if self.route is None:
            return error_result(tool_name, f"Nothing ran. {self.problem}")
        try:
            return self.route(tool_name, args, next_call, metadata)
        except Exception as error:  # Hermes answers a middleware's exception by running the tool without it
            logger.exception("The call of %s failed", tool_name)
            return error_result(tool_name, f"{type(error).__name__}: {error}")
