"""The plugin for Hermes Agent, which sends Hermes' terminal, file and code tools to the fleet.

If a plugin fails to load, Hermes keeps its own tools, which run on the gateway's host. To prevent that, this
module imports only the standard library, and blocks those tools before it tries anything that can fail.

A call passes through `_FailClosedMiddleware`, `Router.route`, Hermes' own dispatcher, and `Router._handle`.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

ROUTED_TOOLS = ("terminal", "process", "read_file", "write_file", "patch", "search_files", "execute_code")
logger = logging.getLogger(__name__)


def register(ctx: Any) -> None:
    """Install the plugin. Hermes calls this with its plugin context."""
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
    """Return a failed tool result in the JSON form that Hermes expects."""
    shape = {"output": "", "exit_code": -1} if tool == "terminal" else {}
    return json.dumps({**shape, "status": status, "error": message}, ensure_ascii=False)


class _FailClosedMiddleware:
    """Refuses the routed tools unless the plugin has started, so that they never run on this host."""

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
        except Exception as error:  # if a middleware raises, Hermes runs the tool without it
            logger.exception("The call of %s failed", tool_name)
            return error_result(tool_name, f"{type(error).__name__}: {error}")
