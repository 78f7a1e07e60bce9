"""Records and messages of a newer format are refused, and are left as they are."""

import json

import pytest

from hermes_tasks import HermesTasksError
from hermes_tasks.model.formats import FORMAT
from support.sessions import APPEND, Tools, keep_busy, outcome_of, run_until
from support.waiting import eventually

NEWER = FORMAT + 1
REFUSAL = f"has format {NEWER}, and this version of hermes-tasks reads up to {FORMAT}"


def test_a_newer_call_is_neither_run_nor_read_and_holds_up_no_other(fleet):
    worker, redis = fleet.worker(pool={"concurrency": 1}), fleet.redis.admin
    client = fleet.client()
    busy = run_until(client.session("busy"), fleet.folder / "go")
    session = client.session("s")
    newer = session.submit("terminal", APPEND)
    redis.hset(f"hermes:call:{newer.id}", "format", NEWER)
    stored = redis.hgetall(f"hermes:call:{newer.id}")
    redis.zadd("hermes:queued", {newer.id: 0})
    (fleet.folder / "go").touch()
    eventually(lambda: REFUSAL in worker.log)
    eventually(lambda: redis.zscore("hermes:queued", newer.id), "a sweep to pass it by")
    for use in (newer.result, newer.cancel, lambda: list(newer.events())):
        with pytest.raises(HermesTasksError, match=REFUSAL):
            use()
    assert REFUSAL in fleet.command("calls").stderr
    assert (outcome_of(busy), Tools(session).sh("ls")) == (("ok", None), "")
    session.close()
    assert (redis.hgetall(f"hermes:call:{newer.id}"), "Traceback" in worker.log) == (stored, False)


def test_a_newer_message_is_refused(fleet, sleeper):
    worker, redis = fleet.worker("w", pool={"concurrency": 1}), fleet.redis.admin
    client = fleet.client()
    keep_busy(client.session("busy"), sleeper)
    call = client.session("s").submit("terminal", APPEND)
    message = json.loads(redis.lindex("hermes.default.local", 0))
    message["headers"]["format"] = NEWER
    (lease,) = redis.zrange("hermes:leases", 0, -1)
    redis.lpush(redis.hget(f"hermes:lease:{lease}", "queue"), json.dumps(message))
    eventually(lambda: f"message of the call {call.id} {REFUSAL}" in worker.log)
    assert redis.hget(f"hermes:call:{call.id}", "state") == "queued"


def test_a_newer_session_environment_tool_manifest_or_broker_is_refused(fleet):
    worker, redis = fleet.worker(), fleet.redis.admin
    client = fleet.client()
    session = client.session("s")
    Tools(session).sh("export A=1")
    (environment,), record = fleet.keys("environment:*"), f"hermes:session:{session._core.record.key}"

    redis.hset(record, "format", NEWER)
    for use in (lambda: client.session("s"), lambda: session.submit("terminal", APPEND), session.close):
        with pytest.raises(HermesTasksError, match=REFUSAL):
            use()
    redis.hset(record, "format", FORMAT)

    assert worker.stop() == 0
    redis.hset(environment, "format", NEWER)
    fleet.worker()
    assert REFUSAL in session.call("terminal", APPEND).error.message
    redis.hset(environment, "format", FORMAT)
    assert Tools(session).sh("ls; echo $A") == "1"

    redis.hset("hermes:offers", "default", json.dumps({"version": NEWER}))
    with pytest.raises(HermesTasksError, match=REFUSAL):
        client.session("another")

    redis.hset("hermes:broker", "format", NEWER)
    assert REFUSAL in fleet.command("worker", "--state-dir", fleet.folder / "state").stderr
