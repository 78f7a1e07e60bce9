"""Tickets, with which a plugin's tool can call built-in tools, as a program does, until its own call ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hermes_tasks.catalog.sources.plugin import Ticket
from hermes_tasks.codemode.nested import NestedCalls
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.tools.context import ToolContext

MAX_CALLS = 50
MAX_CONCURRENT_CALLS = 4


@contextmanager
def issue_ticket(context: ToolContext, limit: CancelScope) -> Iterator[Ticket | None]:
    """Yield a ticket for the call, or None if the call is itself nested."""
    if context.nested:
        yield None
        return
    unanswered: set[Callable[[Result], None]] = set()
    ended = CallFailedError("cancelled", "The ticket's call has ended.").result()
    lock = threading.RLock()

    def answer(reply: Callable[[Result], None], result: Result) -> None:
        with lock:
            if reply in unanswered:
                unanswered.remove(reply)
                reply(result)

    def use(tool: str, arguments: Payload, reply: Callable[[Result], None]) -> None:
        with lock:
            if ticket_scope.reason:
                reply(ended)
            elif nested.count >= MAX_CALLS:
                message = f"A plugin's tool can make at most {MAX_CALLS} calls."
                reply(CallFailedError("limit_exceeded", message, limit="calls").result())
            else:
                unanswered.add(reply)
                nested.start(tool, arguments, lambda result: answer(reply, result))

    with (
        limit.child() as ticket_scope,
        NestedCalls(context, ticket_scope, "plugin", MAX_CALLS, MAX_CONCURRENT_CALLS) as nested,
    ):
        try:
            yield use
        finally:
            # Unlike a program, the plugin keeps running, so its waiting threads must each get a reply.
            with lock:
                ticket_scope.cancel("program_ended")
                for reply in list(unanswered):
                    answer(reply, ended)
