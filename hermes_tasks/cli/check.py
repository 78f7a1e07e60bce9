"""The `check` command, which shows the command guard's decision without running anything."""

import json
import sys
from collections.abc import Iterator
from typing import BinaryIO

import click

from hermes_tasks.cli import options


@click.command()
@click.argument("command", required=False)
@click.option(
    "--jsonl", is_flag=True, help="Read one JSON string a line, and print one JSON object for each."
)
@options.profile
@options.config
def check(command: str | None, jsonl: bool, profile: str, config: str | None) -> None:
    """Say whether a profile allows a shell command, asks about it or blocks it. It is not run."""
    from hermes_tasks.common.cancellation import CancelScope
    from hermes_tasks.common.payload import Payload
    from hermes_tasks.config.worker_config import load_worker_config
    from hermes_tasks.policy.commands.bounded import BoundedGuard, GuardInput
    from hermes_tasks.policy.findings import most_severe

    if jsonl == (command is not None):
        raise click.UsageError("Give either one command, in quotes, or --jsonl.")
    guard = BoundedGuard(load_worker_config(config, {"profiles": [profile]}).served[profile].profile, {})
    for each in _read_commands(sys.stdin.buffer) if command is None else [command]:
        subject = GuardInput("shell", Payload(each.encode(errors="replace")))
        decision, reason, *_ = most_severe(guard.check(subject, str, CancelScope()))
        as_json = json.dumps({"decision": decision, "reason": reason})
        click.echo(as_json if jsonl else ": ".join(filter(None, [decision, reason])))


def _read_commands(lines: BinaryIO) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            command = json.loads(line)
        except (ValueError, RecursionError):
            command = None
        if not isinstance(command, str):
            raise click.UsageError(f'Line {number} is not a JSON string in UTF-8, such as "ls -l".')
        yield command
