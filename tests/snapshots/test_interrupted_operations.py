"""A snapshot, a restore and a fork whose worker dies halfway."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks import SnapshotError
from support.sessions import Tools
from support.sites import on
from support.snapshot_pauses import Pauses
from support.waiting import TIMEOUT

STATE = "cat a ~/h; echo $STAGE"


@on("confined")
def test_the_next_worker_finishes_each_operation_once(short_leases, site_fleet):
    fleet, pauses = site_fleet, Pauses(site_fleet.folder)
    profiles = {"default": {}, "unrecoverable": {"terminal": {"reattach_seconds": 0}}}
    options = {"profiles": profiles, "store": fleet.folder / "shared"}
    first, client = fleet.worker("first", **options, env=pauses.env), fleet.client()
    taking, restoring, forking = (client.session(it) for it in ("taking", "restoring", "forking"))
    lost = client.session("lost", profile="unrecoverable")
    snapshots = {}
    for session in (taking, restoring, forking, lost):
        Tools(session).sh("echo old | tee a ~/h; export STAGE=old")
        snapshots[session] = session.snapshot()
        Tools(session).sh("echo new | tee a ~/h; export STAGE=new")
    second = fleet.start_worker("second", **options)

    def start(paused, point, *operation):
        pauses.set(paused, point)
        outcome = threads.submit(*operation)
        pauses.reached(paused, point)
        return outcome

    with ThreadPoolExecutor(4) as threads:
        taken = start("taking", "written", taking.snapshot, "once")
        undo = start("restoring", "home", restoring.restore, snapshots[restoring])
        fork = start("default", "head", forking.fork, "attempt", snapshots[forking])
        lost_fork = start("unrecoverable", "head", lost.fork, "never")
        restoring.write_bytes("between", b"kept")
        second.ready()
        first.process.kill()
        taken, undo, fork = (it.result(TIMEOUT) for it in (taken, undo, fork))
        with pytest.raises(SnapshotError, match="No fork was made"):
            lost_fork.result(TIMEOUT)

    assert taking.snapshots() == [snapshots[taking], taken]
    assert Tools(fork).sh(STATE) == Tools(restoring).sh(STATE) == "old\nold\nold"
    _, listed_undo, extra = restoring.snapshots()
    assert (listed_undo, restoring.changes(extra).deleted) == (undo, ["between"])
    restoring.restore(undo)
    assert Tools(restoring).sh(STATE) == "new\nnew\nnew"
    assert [it.id for it in client.sessions(profile="unrecoverable")] == ["lost"]
