"""The `proposals` and `apply` commands, which list proposed calls and run them."""

import json
import sys
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from hermes_tasks.cli import options
from hermes_tasks.cli.exits import interrupt_on_signals

if TYPE_CHECKING:
    from hermes_tasks.store.proposals import PendingProposal


@click.command()
@click.option("--profile", metavar="NAME", envvar="HERMES_TASKS_PROFILE", help="Only this profile's.")
@click.option("--session", metavar="ID", help="Only this session's.")
@click.option("--call", metavar="ID", help="Only those that this call proposed.")
@click.option("--tool", metavar="GLOB", help="Only these tools.")
@options.as_json
@options.broker_options
def proposals(as_json: bool, broker: str | None, namespace: str, **filters: str | None) -> None:
    """List the proposed calls that can still be applied, oldest first."""
    from hermes_tasks.store.proposals import list_pending, read_descriptions

    with options.open_store(broker, namespace) as store:
        wanted = [it for it in list_pending(store) if _matches(it, **filters)]
        rows = (_build_row(*it) for it in read_descriptions(store, wanted))
        if as_json:
            click.echo(json.dumps(list(rows)))
            return
        count = 0
        for count, row in enumerate(rows, 1):
            click.echo("\n" if count > 1 else "", nl=False)
            click.echo(f"{click.style(row['id'], bold=True)}  proposed {row['time']}")
            click.echo(row["text"])  # the worker has masked it, and escaped its control characters
    if not count:
        click.echo("No proposals.")


def _matches(
    proposal: "PendingProposal", profile: str | None, session: str | None, call: str | None, tool: str | None
) -> bool:
    from hermes_tasks.common.text import shorten

    return (
        profile in (None, proposal.profile)
        and (session is None or shorten(session, 200) == proposal.session)
        and call in (None, proposal.id, proposal.call_id)
        and (tool is None or fnmatchcase(proposal.tool, tool))
    )


def _build_row(proposal: "PendingProposal", description: dict[str, Any]) -> dict[str, Any]:
    return {
        **proposal._asdict(),
        "time": proposal.time.isoformat(timespec="seconds"),
        "expires": proposal.expires.isoformat(timespec="seconds"),
        **description,
    }


@click.command()
@click.argument("proposal_ids", metavar="ID...", nargs=-1, required=True)
@options.as_json
@options.broker_options
def apply(proposal_ids: tuple[str, ...], as_json: bool, broker: str | None, namespace: str) -> None:
    """Run proposed calls in the order given, and stop at the first that fails. `proposals` lists them.

    A proposal that has been applied before is not run again. Its result is shown instead.
    """
    from hermes_tasks import Client
    from hermes_tasks.cli.approval_prompt import ApprovalPrompt
    from hermes_tasks.cli.following import show_call
    from hermes_tasks.client import internal
    from hermes_tasks.common.text import shorten
    from hermes_tasks.store.fleet_status import describe_calls

    interrupt_on_signals()
    with Client(broker, namespace=namespace) as client, options.open_store(broker, namespace) as store:
        prompt = ApprovalPrompt(client)
        for count, proposal_id in enumerate(proposal_ids, 1):
            call, is_new = internal.apply_with_prompt(client, proposal_id, prompt)
            if not is_new:
                note = f"{shorten(proposal_id)} has already been applied, by the call {call.id}."
                click.secho(note, dim=True, err=True)
            tool = next((it["tool"] for it in describe_calls(store, [call.id])), "")
            if code := show_call(call, tool, as_json=as_json):
                if remaining := proposal_ids[count:]:
                    click.echo(f"hermes-tasks: Not applied: {' '.join(map(shorten, remaining))}", err=True)
                sys.exit(code)
