"""Carries the sessions' shells from one environment to the next. `guest/saved_shells.py` is the other end.

What is saved holds the sessions' variables, so it must reach neither Redis nor a log. The worker only limits
its size. The guest that takes it over checks the rest.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from hermes_tasks.backends.base import BackendError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import shorten
from hermes_tasks.environments.guest_connection import GuestConnection
from hermes_tasks.model.result import Message
from hermes_tasks.protocol.folder_links import MAX_LINKS, is_linkable
from hermes_tasks.protocol.known_secrets import MAX_SECRETS
from hermes_tasks.snapshots.records import Contents

MAX_STATE_CHARS = 1024 * 1024
_MAX_NOTICES = 5
_MAX_NOTICE_CHARS = 2000
logger = logging.getLogger(__name__)


def _require_ascii(text: str) -> str:
    if not text.isascii():
        raise ValueError("it is not ASCII")
    return text


class ShellsReply(Message):
    """The reply to `export_shells`."""

    state: Annotated[str, Field(max_length=MAX_STATE_CHARS), AfterValidator(_require_ascii)] | None = Field(
        repr=False
    )
    is_busy: bool
    """Whether any job or execution runs."""
    home: Literal["none", "persistent", "ephemeral"]
    """Whether the session has a home folder of its own, and whether that outlives the environment."""
    is_home_empty: bool
    """True if there is no home, or an ephemeral one with nothing of the session's. False proves nothing."""
    boot_id: str = Field(pattern="^[0-9a-f-]{0,64}$")
    """It changes when the guest's machine restarts. It is empty if the system does not tell."""

    @property
    def shells(self) -> dict[str, Any] | None:
        """What to store as `Contents.shells`, or None if there is nothing to keep. Equal states are equal."""
        return None if self.state is None else {"state": self.state}


class _ImportReply(Message):
    secrets: dict[str, Annotated[str, Field(max_length=1000)]] = Field(max_length=MAX_SECRETS, repr=False)
    missing_links: dict[str, str] = Field(max_length=MAX_LINKS)
    new_paths: list[str] = Field(max_length=MAX_LINKS)


def export_shells(connection: GuestConnection, cancel_scope: CancelScope) -> ShellsReply:
    """Ask the guest what its sessions have done to their shells. This does not count as activity."""
    return connection.request("export_shells", {}, ShellsReply, cancel_scope)


def import_shells(
    connection: GuestConnection,
    shells: dict[str, Any] | None,
    cancel_scope: CancelScope,
    *,
    keep_existing: bool = False,
    trees: Contents | None = None,
    has_new_files: bool = False,
    link_folders: Callable[[Mapping[str, str]], object] = lambda _: None,
) -> list[str]:
    """Make the guest's shells equal to `shells`, and return notices for the model.

    Call it after the trees have been restored, even if `shells` is None.

    Args:
        connection: The connection to the guest.
        shells: What `export_shells` returned.
        cancel_scope: Stops the requests. Reading the start-up files can take 20 s.
        keep_existing: Whether a shell that is in use keeps its directory and whatever it has changed.
        trees: The contents that `shells` belongs to. The paths of its trees are made to work again.
        has_new_files: Whether files were restored. An unused guest then reads its start-up files again.
        link_folders: The backend's method of that name, bound to this environment.
    """
    state = None if shells is None else shells.get("state")
    if shells is not None and not (isinstance(state, str) and len(state) <= MAX_STATE_CHARS):
        state = "damaged"  # the guest gives the notice
    parts = {"workspace": trees.workspace, "home": trees.home} if trees else {}
    arguments = {
        "state": state,
        "paths": {part: tree.path for part, tree in parts.items() if tree and tree.entries},
        "keep_existing": keep_existing,
        "has_new_files": has_new_files,
    }
    notices: list[str] = []
    reply = connection.request("import_shells", arguments, _ImportReply, cancel_scope, notices=notices)
    connection.remember_secrets(reply.secrets)
    if links := reply.missing_links:
        try:
            link_folders({old: new for old, new in links.items() if is_linkable(old) and is_linkable(new)})
        except BackendError as error:
            logger.warning("A workspace's earlier paths could not be linked. %s", error)
        arguments = {"new_paths": reply.new_paths}
        connection.request("check_links", arguments, Message, cancel_scope, notices=notices)
    return [shorten(it, _MAX_NOTICE_CHARS) for it in notices[:_MAX_NOTICES]]
