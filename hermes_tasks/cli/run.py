"""The `run` and `call` commands, which make one call, print its output and exit with its code."""

import gc
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import decode_source
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import interrupt_on_signals
from hermes_tasks.model.errors import HermesTasksError

if TYPE_CHECKING:
    from hermes_tasks import Session

_TOOL_BY_SUFFIX = dict.fromkeys((".ts", ".mts", ".js", ".mjs"), "run_code")
_call_options = options.combine(
    options.profile,
    click.option("--session", metavar="ID", help="A session to use and leave open. By default, a new one."),
    click.option(
        "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Time allowed."
    ),
    options.as_json,
    options.broker_options,
    options.worker_files,
)


@dataclass(frozen=True)
class _CallOptions:
    profile: str
    session: str | None
    timeout: float | None
    as_json: bool
    broker: str | None
    namespace: str
    config: str | None
    state_dir: str | None
    store: str | None


@click.command()
@click.argument("file", type=click.File("rb"))
@_call_options
def run(file: BinaryIO, **settings: Any) -> None:
    """Run a Python, TypeScript or JavaScript program that can call tools, and show its output as it comes.

    With no broker set, it starts an embedded one and works in the current folder.
    """
    from hermes_tasks.model.arguments import MAX_PROGRAM_BYTES

    try:
        data = file.read(MAX_PROGRAM_BYTES + 1)
        if len(data) > MAX_PROGRAM_BYTES:
            raise click.BadParameter(
                f"A program can be at most {MAX_PROGRAM_BYTES >> 20} MiB.", param_hint="FILE"
            )
        code = decode_source(data)  # honours a BOM or an encoding declaration, as Python does
    except (SyntaxError, UnicodeError) as error:
        raise click.BadParameter(f"Save {file.name} as UTF-8 text ({error}).", param_hint="FILE") from None
    _make_call(
        _TOOL_BY_SUFFIX.get(os.path.splitext(file.name)[1].lower(), "execute_code"),
        {"code": code},
        _CallOptions(**settings),
    )


@click.command()
@click.argument("tool")
@click.argument("arguments", metavar="JSON", default="{}")
@_call_options
def call(tool: str, arguments: str, **settings: Any) -> None:
    """Run one tool call. Give '-' to read its JSON from standard input.

    With no broker set, it starts an embedded one and works in the current folder.
    """
    from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES

    if arguments == "-":
        with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as stdin:
            arguments = stdin.read(MAX_ARGUMENT_BYTES + 1)
    _make_call(tool, arguments, _CallOptions(**settings))


def _make_call(tool: str, arguments: dict[str, str] | str, settings: _CallOptions) -> None:
    interrupt_on_signals()
    with _open_session(settings) as session:
        from hermes_tasks.cli.following import show_call  # only now, so that it does not delay the stack

        submitted = session.submit(tool, arguments, timeout=settings.timeout)
        code = show_call(submitted, tool, as_json=settings.as_json)
    sys.exit(code)


@contextmanager
def _open_session(settings: _CallOptions) -> Iterator["Session"]:
    """Open the session, on an embedded stack if no broker is set. Close it unless it can be used again."""
    from hermes_tasks.embedded.stack import EmbeddedStack

    # Start the stack before importing the client, so that the two processes load in parallel.
    stack = None
    if not settings.broker:
        stack = EmbeddedStack(settings.config, settings.state_dir, store=settings.store, is_personal=True)
    from hermes_tasks import Client
    from hermes_tasks.cli.approval_prompt import ApprovalPrompt
    from hermes_tasks.client import internal
    from hermes_tasks.embedded.folders import get_default_cwd

    cwd = get_default_cwd(settings.config, settings.profile) if stack else None
    client = (
        internal.client_from_stack(stack) if stack else Client(settings.broker, namespace=settings.namespace)
    )
    gc.freeze()  # so that the exit does not first scan every imported object for garbage
    with client:
        name = settings.session or f"cli-{uuid.uuid4()}"
        session = client.session(name, profile=settings.profile, cwd=cwd, on_approval=ApprovalPrompt(client))
        try:
            yield session
        finally:
            if settings.session is None or not settings.broker:
                with suppress(HermesTasksError):
                    session.close()
