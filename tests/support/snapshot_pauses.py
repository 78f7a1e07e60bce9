"""Pauses a real worker at chosen points of a snapshot, a restore or a fork. The worker loads it as a hook."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from support.guarding import install
from support.waiting import eventually

_FOLDER_VARIABLE = "SNAPSHOT_PAUSES"


class Pauses:
    """The test's side. Start a worker with `env`."""

    def __init__(self, folder):
        self._folder = folder / "pauses"
        self._folder.mkdir()
        self.env = install(folder, "hermes_tasks.hooks", pauses=__name__) | {
            _FOLDER_VARIABLE: str(self._folder)
        }

    def set(self, session, point):
        """Have the worker wait when it next reaches `point` for the session with this id.

        The points are `written`, after a snapshot's record, and `workspace` and `home`, before that part is
        restored. `head` comes before a fork's head is written, and takes a profile in place of the session.
        """
        (self._folder / f"{session}.{point}").touch()

    def reached(self, session, point):
        """Wait until the worker has paused. Return a context manager that lets it go on at its end."""
        eventually((flag := self._folder / f"{session}.{point}.reached").exists, f"the point {point}")
        stack = ExitStack()
        stack.callback(flag.unlink)
        return stack


def pre_call(*_):
    """Having a hook's function is what makes the worker accept this module."""


def _pause(session, point):
    wanted = Path(os.environ[_FOLDER_VARIABLE], f"{session}.{point}")
    if os.path.exists(wanted):
        flag = wanted.rename(f"{wanted}.reached")
        while flag.exists():
            time.sleep(0.02)


def _patch():
    from hermes_tasks.environments.heads import Heads
    from hermes_tasks.execution.snapshots.files import SessionFiles
    from hermes_tasks.execution.snapshots.records import SessionSnapshots

    write, restore, create = SessionSnapshots.write, SessionFiles.restore, Heads.create

    def write_then_pause(self, *arguments):
        record = write(self, *arguments)
        _pause(self._context.session_name, "written")
        return record

    def pause_then_restore(self, part, *arguments, **options):
        _pause(self._context.session_name, part)
        return restore(self, part, *arguments, **options)

    def pause_then_create(self, writes, root, head):
        _pause(head.profile, "head")
        return create(self, writes, root, head)

    SessionSnapshots.write, SessionFiles.restore = write_then_pause, pause_then_restore
    Heads.create = pause_then_create


if _FOLDER_VARIABLE in os.environ:
    _patch()
