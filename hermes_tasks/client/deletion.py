"""Deleting a session, and waiting until the workers have removed its files."""

import time
import uuid
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from hermes_tasks.client.call import Call
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.context import ClientContext
from hermes_tasks.store import sessions

DELETE_TIMEOUT = 30
POLL_INTERVAL = 0.05


class DeletionOutcome(NamedTuple):
    was_known: bool
    has_files_left: bool
    """Whether a worker that is away or slow has yet to remove some."""


async def delete(
    context: ClientContext,
    concurrency: ConcurrencyBackend,
    key: str,
    root: str,
    profile: str,
    *,
    only_if_known: bool = False,
) -> DeletionOutcome:
    """`key` is the session's, and `root` that of the session which has the workspace."""
    store, last_call, deadline = context.store, str(uuid.uuid4()), time.monotonic() + DELETE_TIMEOUT
    ask = partial(sessions.delete_session, store, key, root, profile, last_call, only_if_known=only_if_known)
    deletion = await concurrency.run_io(ask)
    if deletion.is_closing:
        with suppress(TimeoutError):  # the worker still gets to it
            await Call(context, last_call)._await_result(concurrency, DELETE_TIMEOUT)
    while True:
        busy, away = await concurrency.run_io(
            partial(sessions.pending_removals, store, key, profile, deletion.places)
        )
        if not busy or time.monotonic() > deadline:
            return DeletionOutcome(deletion.was_known, bool(busy or away))
        await concurrency.wait(concurrency.new_waiter(), POLL_INTERVAL)
