"""The one gate. Every call, top-level or nested, takes these steps and no others."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Catalog, Tool
from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.model.arguments import decode_arguments
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.policy.scope import check_scope
from hermes_tasks.worker.bounds import within_bounds

logger = logging.getLogger(__name__)


@dataclass
class Request:
    """A call that is in scope and has valid arguments."""

    call: Invocation
    tool: Tool[Invocation]
    arguments: Arguments


Check = Callable[[Request], None]
"""Refuses a request by raising `CallFailedError`."""


class Gate:
    def __init__(self, catalog: Catalog[Invocation], checks: Sequence[Check] = ()) -> None:
        """`checks` run in order between validation and the tool: the place for policy and approvals."""
        self._catalog = catalog
        self._checks = checks

    def run(self, call: Invocation, name: str, arguments: str) -> Result:
        shape: dict[str, Any] = {}
        try:
            check_scope(name, call.scope.helpers if call.nested else call.scope.tools)
            tool = self._catalog.tools[name]
            shape = tool.failure
            request = Request(
                call, tool, tool.schema.accept(decode_arguments(arguments), partial(tool.rules, call))
            )
            for check in self._checks:
                check(request)
            call.cancellation.check()
            result = Result(status="ok", value=tool.run(call, request.arguments))
        except CallFailedError as error:
            result = error.result(shape)
        except Exception as error:
            result = unexpected(call.id, error).result(shape)
        return within_bounds(result, call)


def unexpected(call_id: str, error: Exception) -> CallFailedError:
    logger.error("Call %s failed unexpectedly", call_id, exc_info=error)
    # Its text stays in the log, since it may hold something of the worker's.
    return CallFailedError("tool_failed", f"The worker failed with {type(error).__name__}. Its log has more.")
