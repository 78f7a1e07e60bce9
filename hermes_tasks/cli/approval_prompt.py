"""Asks the user at the terminal to approve a call."""

import os
import select
import sys
import threading

import click

from hermes_tasks import Client
from hermes_tasks.client import internal
from hermes_tasks.model.approvals import ApprovalRequest
from hermes_tasks.model.errors import HermesTasksError

_POLL_INTERVAL = 0.25
_CHOICES = {
    **dict.fromkeys(["o", "once", "y", "yes"], "once"),
    **dict.fromkeys(["s", "session"], "session"),
    **dict.fromkeys(["a", "always"], "always"),
    **dict.fromkeys(["d", "deny", "n", "no", ""], "deny"),
}


class ApprovalPrompt:
    """An `on_approval` callback that shows one request at a time, until it is answered here or elsewhere."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._prompt_lock = threading.Lock()

    def __call__(self, request: ApprovalRequest) -> str | None:
        with self._prompt_lock:
            if not self._is_open(request):
                return None
            click.echo(f"\nApproval is needed for {request.text}", err=True)
            if sys.stdin and sys.stdin.isatty():
                return self._read_choice(request)
            if not internal.is_embedded(self._client):
                click.echo(f"Answer with: hermes-tasks approve {request.id}", err=True)
            else:  # nobody else can reach the broker to answer
                click.echo(
                    "There is no terminal to ask at. See command_allowlist and approvals.mode.", err=True
                )
                internal.time_out_request(self._client, request.id)
            return None

    def _read_choice(self, request: ApprovalRequest) -> str | None:
        while True:
            click.secho(
                "Allow it [o]nce, for the [s]ession, [a]lways, or [D]eny? ", bold=True, nl=False, err=True
            )
            while not select.select([0], [], [], _POLL_INTERVAL)[0]:
                if not self._is_open(request):
                    click.echo(err=True)
                    return None
            if choice := _CHOICES.get(os.read(0, 1024).decode(errors="replace").strip().lower()):
                return choice

    def _is_open(self, request: ApprovalRequest) -> bool:
        try:
            return internal.is_request_open(self._client, request.id)
        except HermesTasksError:  # the client is closed, or Redis is briefly unavailable
            return not internal.is_closed(self._client)
