"""What a checkout finds in a new environment, and how that compares with the head."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hermes_tasks.backends.base import Backend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.guest_connection import GuestConnection, short_deadline
from hermes_tasks.environments.heads import describe_files
from hermes_tasks.environments.replies import WorkspaceReply
from hermes_tasks.environments.shells import ShellsReply, export_shells
from hermes_tasks.snapshots.records import Head, Part
from hermes_tasks.store.environments import EnvironmentSpec
from hermes_tasks.store.heads import HeadState


@dataclass
class CheckoutTarget:
    """The environment that is being brought up to a head."""

    spec: EnvironmentSpec
    backend: Backend
    connection: GuestConnection
    cancel_scope: CancelScope
    notices: list[str] = field(default_factory=list)
    has_new_files: bool = False
    taken_head: Head | None = None
    """The head whose workspace it now continues, if the store does not say so yet."""

    @cached_property
    def folders(self) -> WorkspaceReply:
        return self.connection.request("workspace", {}, WorkspaceReply, short_deadline())

    @property
    def copy_parts(self) -> list[Part]:
        """The parts that outlast the environment."""
        return ["workspace", "home"] if self.exported.home == "persistent" else ["workspace"]

    @property
    def is_empty(self) -> bool:
        """Whether the copy has none of the session's files."""
        folders = self.folders
        if folders.workspace_is_empty or not folders.new_parts:
            return folders.workspace_is_empty
        return (folders.empty_parts | folders.new_parts).issuperset(self.copy_parts)

    @cached_property
    def exported(self) -> ShellsReply:
        return export_shells(self.connection, short_deadline())

    def takes_shells(self, head: Head) -> bool:
        """Return whether the head's shells apply here. Those that were used in another `cwd` do not."""
        return head.borrowed == self.spec.borrowed or head.is_fork

    def lacks_home(self, head: Head) -> bool:
        """Return whether the head's home folder has to be restored, even if the copy here is up to date."""
        if self.exported.home != "persistent":
            return self.exported.home == "ephemeral"
        return head.is_home_ephemeral or (self.spec.borrowed is not None and "home" in self.folders.new_parts)

    def needs_head(self, state: HeadState, *, has_files: bool) -> bool:
        """Return whether the copy here is stale, or lacks the files that the head `has_files` says it has."""
        if self.spec.borrowed is not None:
            return False
        if state.live == self.spec.place:
            return has_files and self.is_empty and not state.is_emptied
        return has_files or not self.is_empty

    def has_lost_part(self, state: HeadState, head: Head) -> bool:
        """Return whether something other than the session has removed or emptied a part of the live copy."""
        lost = self.folders.new_parts | (frozenset() if state.used_at else self.folders.empty_parts)
        own_parts = ["workspace"] if head.is_home_ephemeral else self.copy_parts
        return not state.is_emptied and any(
            it in lost for it in describe_files(head.contents) if it in own_parts
        )

    @property
    def tree_options(self) -> dict[str, Any]:
        return {"workspace": self.spec.session, "place": self.spec.place, "cancel_scope": self.cancel_scope}
