"""The tool suite runs once for each backend, and after each test checks that nothing has leaked."""

import uuid

import pytest

from support.machine import descendants
from support.services import Fleet
from support.sessions import Tools
from support.waiting import eventually

BACKENDS = ["local"]
PROFILES = {
    "default": {"terminal": {"env_passthrough": ["PASSED_ON", "SAME_AS_BROKER"]}},
    "tight": {
        "terminal": {"timeout": 1, "daemon_term_grace_seconds": 0.2},
        "code_execution": {"timeout": 2, "max_tool_calls": 3, "helpers": "scoped"},
        "tool_output": {"max_bytes": 1000, "max_lines": 10, "max_line_length": 20},
        "file_read_max_chars": 150,
    },
}


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_fleet(backend, tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp(backend))
    profiles = {
        name: {**profile, "terminal": {**profile["terminal"], "backend": backend}}
        for name, profile in PROFILES.items()
    }
    secrets = {"MY_TOKEN": "s3cret", "CELERY_BROKER_URL": fleet.redis.url, "SAME_AS_BROKER": fleet.redis.url}
    try:
        fleet.worker(profiles=profiles, pool=backend, env={"PASSED_ON": "yes", **secrets})
        fleet.gateway = fleet.client()
        # The worker opens its last lasting descriptors with its first call.
        warm_up = fleet.gateway.session("warm-up")
        warm_up.info()
        warm_up.close()
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def open_session(shared_fleet):
    worker, redis = shared_fleet.workers[0], shared_fleet.redis.admin
    processes, descriptors, opened = descendants(), worker.descriptors(), []

    def open_session(name=None, **options):
        opened.append(shared_fleet.gateway.session(name or str(uuid.uuid4()), **options))
        return Tools(opened[-1])

    yield open_session
    for session in opened:
        session.close()
    eventually(lambda: not descendants() - processes, "the session's processes to end")
    eventually(lambda: worker.descriptors() <= descriptors, "the worker to close its descriptors")
    assert redis.keys("hermes:session:*") + redis.keys("hermes:lease:*:calls") == []
    assert not redis.exists("hermes:queued", "hermes:environments")
    with redis.pipeline(transaction=False) as pipeline:
        keys = redis.keys("hermes*")
        for key in keys:
            pipeline.ttl(key)
        assert [key for key, ttl in zip(keys, pipeline.execute(), strict=True) if ttl == -1] == []
    assert "Traceback" not in worker.log


@pytest.fixture
def tools(open_session):
    return open_session()


@pytest.fixture
def tight(open_session):
    """A session whose limits are small."""
    return open_session(profile="tight")
