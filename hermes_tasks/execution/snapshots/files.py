"""Saves, compares and restores the parts of a call's environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments.shells import ShellsReply, export_shells, import_shells
from hermes_tasks.environments.trees import TreeChanges
from hermes_tasks.execution.running_call import RunningCall
from hermes_tasks.snapshots.records import Contents, Part, Tree
from hermes_tasks.tools.context import ToolContext

SHELLS_TIMEOUT = 30


class SessionFiles:
    """The workspace, home folder and shells of one environment. Get one from `open_files`."""

    def __init__(self, call: RunningCall, context: ToolContext) -> None:
        self.environment = context.environment()
        self._context = context
        self._trees = call.dependencies.snapshots.trees
        record = self.environment.record
        self._copy: dict[str, Any] = {"workspace": record.session, "place": record.place}
        # A fork's workspace is its own, where the file tools would not refuse what they refuse here.
        self._path_rules = None if record.borrowed is None else context.path_rules

    def export_shells(self) -> ShellsReply:
        with self._context.cancel_scope.child(SHELLS_TIMEOUT) as scope:
            return export_shells(self.environment.connection, scope)

    def import_shells(self, contents: Contents, cancel_scope: CancelScope) -> list[str]:
        environment = self.environment
        link_folders = partial(environment.backend.link_folders, environment.record.id)
        with cancel_scope.child(SHELLS_TIMEOUT) as scope:
            return import_shells(
                environment.connection,
                contents.shells,
                scope,
                trees=contents,
                has_new_files=True,
                link_folders=link_folders,
            )

    def save_all(self, exported: ShellsReply) -> Contents:
        """Store every part. Call it within a transaction."""
        home = None if exported.home == "none" else self.save("home")
        return Contents(workspace=self.save("workspace"), home=home, shells=exported.shells)

    def save(self, part: Part) -> Tree | None:
        return self._trees.save(
            self.environment.connection,
            part,
            profile=self.environment.record.profile,
            parent=None,
            cancel_scope=self._context.cancel_scope,
            path_rules=self._path_rules if part == "workspace" else None,
            disk_quota=self.environment.disk_quota,
            **self._copy,
        )

    def compare(self, tree: Tree) -> TreeChanges:
        return self._trees.changes(
            self.environment.connection,
            tree,
            cancel_scope=self._context.cancel_scope,
            path_rules=self._path_rules,
            **self._copy,
        )

    def verify(self, tree: Tree, other: Tree) -> None:
        if tree.entries:
            self._trees.verify(tree, other, cancel_scope=self._context.cancel_scope, **self._copy)

    def restore(
        self, part: Part, tree: Tree, current: Tree, cancel_scope: CancelScope, *, ignores_quota: bool = False
    ) -> list[str]:
        """Make a part equal to `tree`, and return some of the paths that had to stay as they were."""
        return self._trees.restore(
            self.environment.connection,
            part,
            tree,
            current=current,
            cancel_scope=cancel_scope,
            ignores_quota=ignores_quota,
            **self._copy,
        )


@contextmanager
def open_files(call: RunningCall, context: ToolContext) -> Iterator[SessionFiles]:
    """Start the environment if necessary, and keep saves and other such calls off it during the block."""
    files, saver = SessionFiles(call, context), call.dependencies.snapshots.saver
    with saver.pause(files.environment, context.cancel_scope):
        saver.complete_checkout(files.environment, context.cancel_scope)
        yield files
