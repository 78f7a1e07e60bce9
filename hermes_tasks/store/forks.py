"""Creates the record of a fork's session, and takes it back if the fork fails."""

import json
import secrets
import uuid
from typing import NamedTuple

from hermes_tasks.common.text import shorten
from hermes_tasks.store import sessions
from hermes_tasks.store.calls import ClaimedCall
from hermes_tasks.store.connection import Store
from hermes_tasks.toolsets.scope import Selection


class ForkTarget(NamedTuple):
    """The root session that a fork creates."""

    profile: str
    id: str
    token: str
    """The client chooses it, so that the client and any worker can recognise the session as this fork's."""

    def get_key(self, store: Store) -> str:
        return sessions.session_key(store, self.profile, self.id)


def create(store: Store, call: ClaimedCall, target: ForkTarget, selections: list[Selection]) -> str:
    """Open the fork's session. Return "created", "exists", or "stopped" if the call may not go on."""
    reply = store.run(
        "create_fork",
        call_id=call.id,
        lease=call.lease,
        root=target.get_key(store),
        name=shorten(target.id, 200),
        whole_id=json.dumps(target.id),
        token=target.token,
        secret=secrets.token_hex(16),
        selections="".join(f"\n{sessions.encode_selection(it)}" for it in selections) + "\n",
    )
    return str(reply)


def exists(store: Store, target: ForkTarget) -> bool:
    """Return whether the session is open, and is the one that this fork has created."""
    return sessions.find_token(store, target.get_key(store)) == target.token


def release(store: Store, target: ForkTarget) -> None:
    """Remove the record that `create` wrote, and leave alone any files that the id turns out to have."""
    store.run("check_unused_fork", root=target.get_key(store), token=target.token, should_remove=True)


def delete_if_unused(store: Store, target: ForkTarget) -> None:
    """Delete the session of a failed fork with its head, unless someone has made a call in it."""
    key = target.get_key(store)
    if store.run("check_unused_fork", root=key, token=target.token, should_remove=False):
        sessions.delete_session(store, key, key, target.profile, str(uuid.uuid4()), only_if_known=True)
