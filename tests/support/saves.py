"""Shorthands for tests of automatic saves."""

import shutil

from support.machine import end_guests
from support.waiting import eventually


def read_workspace(fleet, session):
    """Return the Redis record of a session's workspace."""
    return fleet.redis.admin.hgetall(f"hermes:workspace:{session._core.record.key}")


def wait_until_saved(fleet, session):
    eventually(lambda: read_workspace(fleet, session).keys() & {"head", "used"} == {"head"}, "the save")


def kill(fleet, workers, name, *, with_disk):
    """Kill a worker and its guests, as when its machine goes. Its state folder must have its name."""
    workers[name].process.kill()
    workers[name].process.wait()
    end_guests(fleet.folder.glob(f"{name}/guests/*/*/pid"))
    if with_disk:
        shutil.rmtree(fleet.folder / name)
