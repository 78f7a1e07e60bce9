"""A release's processes and the current ones refuse each other, and say why."""

from contextlib import closing

import pytest

from hermes_tasks import HermesTasksError
from support.sessions import Tools
from support.waiting import TIMEOUT
from upgrade.releases import UpgradedFleet

pytestmark = pytest.mark.usefixtures("no_process_is_left")


def assert_refused(worker, message):
    assert worker.process.wait(TIMEOUT) != 0
    assert message in worker.log
    assert "Traceback" not in worker.log


def test_the_two_versions_never_serve_one_broker_together(release, short_path):
    with closing(UpgradedFleet(release, short_path)) as fleet:
        old = fleet.start_old_worker("old").ready()
        too_early = fleet.start_worker("new")
        with pytest.raises(HermesTasksError, match="earlier format"):
            fleet.client().session("s")
        assert_refused(too_early, "earlier format")
        assert fleet.old_gateway("try_to_open") is None
        assert old.stop() == 0

        fleet.worker("new")
        too_late = fleet.start_old_worker("old")
        assert "Upgrade it" in fleet.old_gateway("try_to_open")
        assert_refused(too_late, "Upgrade it")
        assert Tools(fleet.client().session("s")).sh("echo served") == "served"
