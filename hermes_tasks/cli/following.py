"""Follows a call to its end, and prints its output and its result."""

import json

import click

from hermes_tasks import Call
from hermes_tasks.cli.exits import exit_code
from hermes_tasks.cli.printing import EventPrinter

_CANCEL_TIMEOUT = 15


def show_call(call: Call, tool: str, *, as_json: bool) -> int:
    """Print a call's output as it comes, or else its result as JSON. Return the exit code for the result."""
    _follow(call, quietly=as_json)
    result = call.result()
    if as_json:
        click.echo(json.dumps({**result.model_dump(mode="json"), "id": call.id}, ensure_ascii=False))
    return exit_code(result, is_process=tool in ("terminal", "execute_code"))


def _follow(submitted: Call, *, quietly: bool) -> None:
    """Print the call's events until it ends. On Ctrl-C, cancel it and wait briefly for it to stop."""
    printer, cursor = EventPrinter(is_prompting=True), None

    def show_events(timeout: float | None) -> None:
        nonlocal cursor
        if quietly:
            submitted.result(timeout)
            return
        for event in submitted.events(cursor, timeout=timeout):
            cursor = event.cursor
            printer.show(event)

    try:
        show_events(None)
    except BrokenPipeError:
        submitted.cancel()
        raise
    except KeyboardInterrupt as interrupt:
        submitted.cancel()
        try:
            show_events(_CANCEL_TIMEOUT)
        except TimeoutError:
            raise interrupt from None
