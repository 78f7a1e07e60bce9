from contextlib import closing

import pytest

pytest.register_assert_rewrite("recovery.commands", "recovery.programs", "recovery.testbed")

from recovery.testbed import Testbed  # noqa: E402


@pytest.fixture
def testbed(site_fleet, short_leases, timings):
    timings(reconnect_interval=0.2)
    with closing(Testbed(site_fleet)) as testbed:
        yield testbed
