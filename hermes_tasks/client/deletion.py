"""Deletes a session, and waits until the workers have removed its files."""

import time
import uuid
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from hermes_tasks.client.call_core import CallCore
from hermes_tasks.client.concurrency import ConcurrencyBackend
from hermes_tasks.client.context import ClientContext
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.store import sessions

POLL_INTERVAL = 0.05


class DeletionOutcome(NamedTuple):
    was_known: bool
    has_files_left: bool
    """Whether a worker or a store that is down or slow has yet to remove some of the session's files."""


async def delete_session(
    context: ClientContext,
    concurrency: ConcurrencyBackend,
    key: str,
    root_key: str,
    profile: str,
    *,
    only_if_known: bool = False,
) -> DeletionOutcome:
    """Close the session with this key, remove its results, and wait for live workers to remove its files.

    `root_key` is the key of the top-level session, which owns the workspace.
    """
    store, close_call_id = context.store, str(uuid.uuid4())
    deadline = time.monotonic() + TIMINGS.close_timeout
    deletion = await concurrency.run_io(
        lambda: sessions.delete_session(
            store, key, root_key, profile, close_call_id, only_if_known=only_if_known
        )
    )
    if deletion.is_closing:
        with suppress(TimeoutError):  # the worker runs that call whether or not anyone waits
            await CallCore(context, close_call_id).wait_for_result(concurrency, TIMINGS.close_timeout)
    while True:
        pending = await concurrency.run_io(partial(sessions.pending_removals, store, key, profile, deletion))
        if only_if_known and not deletion.was_known and pending.is_deleted:
            # Only a store knew the session, so the places have not been asked yet.
            outcome = await delete_session(context, concurrency, key, root_key, profile)
            return outcome._replace(was_known=True)
        if not pending.reachable or time.monotonic() > deadline:
            return DeletionOutcome(deletion.was_known, bool(pending.reachable or pending.unreachable))
        await concurrency.wait(concurrency.new_waiter(), POLL_INTERVAL)  # nothing notifies it, so this sleeps
