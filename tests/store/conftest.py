"""The store's scripts against a real Redis, with no worker.

A test names the scripts whose effect it checks in the mark `scripts`. test_scripts.py fails if a script
is named by no test.
"""

from contextlib import closing

import pytest

from support.brokers import Redis
from support.machine import open_folder
from support.store import Broker


@pytest.fixture(scope="session")
def store_redis():
    with open_folder() as folder:
        redis = Redis(folder / "redis", options=["--appendonly", "no"])
        yield redis
        redis.stop()


@pytest.fixture
def broker(store_redis, timings, request):
    # No lease lapses and no call gives up on a slow machine, unless the test shortens the time itself.
    timings(
        lease=600,
        lock=600,
        outage_gap=600,
        resend_after=600,
        no_worker_timeout=600,
        unreachable_timeout=600,
        workspace_report_timeout=600,
    )
    with closing(Broker(store_redis, timings)) as broker:
        yield broker
    store_redis.admin.flushall()
    named = {name for mark in request.node.iter_markers("scripts") for name in mark.args}
    assert named <= broker.store.scripts_run, "The test's mark names a script that it did not run."


@pytest.fixture
def worker(broker):
    return broker.worker()


@pytest.fixture
def session(broker):
    return broker.session()
