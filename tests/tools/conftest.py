"""The tool suite runs once for each backend, and checks that nothing has leaked.

Starting an environment is most of a test's time, so the tests of a module share one. Each test gets a child
session and a folder there, and the leak check runs after the module. A test that is marked `own_environment`
gets its own environment and its own leak check.
"""

import uuid
from contextlib import closing, contextmanager
from functools import cache

import pytest

from support.brokers import KEYS_THAT_NEVER_EXPIRE
from support.every_site import SITES
from support.machine import descendants, open_folder
from support.services import Fleet
from support.sessions import Tools
from support.waiting import eventually

PROFILES = {
    "default": {
        "terminal": {"env_passthrough": ["PASSED_ON", "SAME_AS_BROKER"], "workspace_retention_seconds": 1}
    },
    "lasting": {},
    "tight": {
        "terminal": {"timeout": 1, "daemon_term_grace_seconds": 0.2, "workspace_retention_seconds": 1},
        "code_execution": {"timeout": 2, "max_tool_calls": 3, "helpers": "scoped"},
        "tool_output": {"max_bytes": 1000, "max_lines": 10, "max_line_length": 20},
        "file_read_max_chars": 150,
    },
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("site", getattr(metafunc.module, "ONLY_ON", SITES), indirect=True, scope="session")


@pytest.fixture(scope="package")
def shared_fleet(site):
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        secrets = {
            "MY_TOKEN": "s3cret",
            "CELERY_BROKER_URL": fleet.redis.url,
            "SAME_AS_BROKER": fleet.redis.url,
        }
        fleet.worker(profiles=PROFILES, site=site, env={"PASSED_ON": "yes", **secrets})
        fleet.gateway = fleet.client()
        # The first call opens the worker's remaining long-lived descriptors, which are not leaks.
        warm_up = fleet.gateway.session("warm-up")
        warm_up.info()
        warm_up.close()
        yield fleet
        assert_nothing_is_left(fleet, site)


def assert_nothing_is_left(fleet, site):
    """Check that nothing remains of the closed sessions once their workspaces' retention is over."""

    def is_pruned():
        """A session that has saved its shell stays in `workspaces` until the store is pruned."""
        for key in fleet.keys("pruning:*") if fleet.keys("workspaces") else ():
            fleet.redis.admin.hset(key, "due", 0)
        return not fleet.keys("workspaces")

    fleet.beat(sweep_interval=0.5)
    eventually(lambda: not site.workspaces(fleet), "the sweep", seconds=100)
    eventually(is_pruned, "the store to be pruned", seconds=100)
    assert (site.environments(fleet), fleet.workers[0].stop()) == ([], 0)
    # kombu shares this key with every Celery app on the server, and its entries have their own deadlines.
    assert set(fleet.redis.admin.eval(KEYS_THAT_NEVER_EXPIRE, 0, "*")) <= {"_kombu.binding_deadlines"}


@contextmanager
def sessions_that_leak_nothing(shared_fleet, site):
    worker, redis = shared_fleet.workers[0], shared_fleet.redis.admin
    port = shared_fleet.redis.port
    processes, descriptors, opened = descendants(), worker.descriptors(port), []

    def list_resources():
        keys = shared_fleet.keys(
            "session:*", "environment*", "profile:*", "lock:*", "lease:*:calls", "queued"
        )
        return {*site.environments(shared_fleet), *keys}

    resources_before = list_resources()

    def open_session(name=None, **options):
        opened.append(shared_fleet.gateway.session(name or str(uuid.uuid4()), **options))
        return Tools(opened[-1])

    yield open_session
    for session in opened:
        session.close()
    eventually(lambda: not descendants() - processes, "the session's processes to end")
    eventually(
        lambda: worker.descriptors(port) <= descriptors + site.pooled_connections,
        lambda: (
            f"the worker to close its descriptors, of which it had {descriptors}: {worker.list_descriptors()}"
        ),
    )
    assert list_resources() <= resources_before
    assert redis.eval(KEYS_THAT_NEVER_EXPIRE, 0, "hermes*") == []
    assert "Traceback" not in worker.log


@pytest.fixture(scope="module")
def parents(shared_fleet, site):
    """Return a function that returns the module's parent session for a profile."""
    with sessions_that_leak_nothing(shared_fleet, site) as open_session:
        yield cache(lambda profile: open_session(profile=profile).session)


@pytest.fixture
def open_session(request, shared_fleet, site, parents):
    if request.node.get_closest_marker("own_environment"):
        with sessions_that_leak_nothing(shared_fleet, site) as open_session:
            yield open_session
        return
    children = []

    def open_child(profile="default"):
        name = uuid.uuid4().hex
        children.append(Tools(parents(profile).delegate(name)))
        children[-1].sh(f"mkdir {name}; cd {name}")
        return children[-1]

    yield open_child
    for child in children:
        child.session.close()


@pytest.fixture
def tools(open_session):
    return open_session()


@pytest.fixture
def tight(open_session):
    """A session whose limits are small."""
    return open_session(profile="tight")
