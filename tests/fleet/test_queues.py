"""How calls are routed to workers through Celery's queues."""

import json
from collections import Counter

import pytest

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.address import BrokerAddress
from support.sessions import APPEND, Tools, keep_busy
from support.waiting import TIMEOUT, eventually, until_started

TWO_PROFILES = {"red": {}, "blue": {}}


def celery_app(fleet):
    return make_app(BrokerAddress.parse(fleet.redis.url, "hermes"))


def test_each_profile_goes_to_the_workers_that_serve_it(fleet):
    for name in TWO_PROFILES:
        fleet.start_worker(f"{name}-worker", profiles=TWO_PROFILES, pool={"profiles": [name]})
    for worker in fleet.workers:
        worker.ready()
    client = fleet.client()
    for profile in [*TWO_PROFILES] * 2:
        assert client.session("s", profile=profile).call("terminal", APPEND).worker == f"{profile}-worker"
    assert Tools(client.session("s", profile="red")).sh("wc -l < runs") == "2"


def test_sessions_spread_over_workers_and_each_stays_with_one(fleet):
    for worker in [fleet.start_worker(state="one"), fleet.start_worker(state="two")]:
        worker.ready()
    client = fleet.client()
    sessions = [client.session(str(number)) for number in range(12)]
    # Even first calls that race each other through the shared queue end up on one worker.
    calls = [[session.submit("terminal", APPEND) for _ in range(5)] for session in sessions]
    owners = [{call.result(TIMEOUT).worker for call in own} for own in calls]
    assert [len(owner) for owner in owners] == [1] * 12
    assert len(set.union(*owners)) == 2
    assert [Tools(session).sh("wc -l < runs") for session in sessions] == ["5"] * 12


def test_a_full_worker_takes_no_new_session_and_still_serves_its_own(fleet, sleeper):
    fleet.worker(pool={"concurrency": 1})
    client = fleet.client()
    busy = keep_busy(client.session("own"), sleeper)
    waiting = client.session("new").submit("terminal", APPEND)
    assert Tools(client.session("own")).sh("echo served") == "served"
    (message,) = fleet.redis.admin.lrange("hermes.default.local", 0, -1)
    assert json.loads(message)["headers"]["id"] == waiting.id
    assert "runs" not in message
    busy.cancel()
    assert waiting.result(TIMEOUT).status == "ok"


@pytest.mark.parametrize("way", ["cancel", "revoke", "terminate", "deadline", "close"])
def test_a_call_stopped_in_its_queue_never_runs(fleet, sleeper, way):
    fleet.worker(pool={"concurrency": 1})
    client = fleet.client()
    busy, session = keep_busy(client.session("own"), sleeper), client.session("new")
    call = session.submit("terminal", APPEND, timeout=0.3 if way == "deadline" else None)
    if way in ("revoke", "terminate"):
        with celery_app(fleet) as app:
            app.control.revoke(call.id, terminate=way == "terminate")
    elif way != "deadline":
        call.cancel() if way == "cancel" else session.close()
    result = call.result(TIMEOUT)
    assert result.status == ("timeout" if way == "deadline" else "cancelled")
    assert (result.error.details["started"], result.worker) == (False, None)
    busy.cancel()
    assert Tools(client.session("new")).sh("ls") == ""


def test_a_message_that_is_duplicated_or_dropped_runs_once(fleet, sleeper):
    fleet.worker(pool={"concurrency": 1})
    client, redis = fleet.client(), fleet.redis.admin
    keep_busy(client.session("own"), sleeper)
    dropped = client.session("dropped").submit("terminal", APPEND)
    redis.delete("hermes.default.local")
    repeated = client.session("repeated").submit("terminal", APPEND)
    redis.lpush("hermes.default.local", *redis.lrange("hermes.default.local", 0, -1) * 10)
    fleet.worker()
    assert [call.result(TIMEOUT).status for call in (dropped, repeated)] == ["ok", "ok"]
    eventually(lambda: not redis.exists("hermes.default.local"))
    assert [Tools(client.session(name)).sh("cat runs") for name in ("dropped", "repeated")] == ["x", "x"]


def test_celery_sees_each_task_by_its_kind_and_without_its_arguments(fleet, sleeper):
    fleet.worker("w")
    session = fleet.client().session("s")
    command = until_started(session.submit("terminal", {"command": str(sleeper)}))
    program = until_started(session.submit("execute_code", {"code": f"terminal('{sleeper}')"}))
    with celery_app(fleet) as app:
        inspect = app.control.inspect(["hermes@w"], timeout=TIMEOUT)
        active = inspect.active()["hermes@w"]
        assert {task["id"]: task["name"] for task in active} == {
            command.id: "call_tool",
            program.id: "execute_code",
        }
        assert sleeper.seconds not in json.dumps(active)
        assert "run_code" in inspect.registered()["hermes@w"]
        assert fleet.redis.password not in json.dumps([inspect.stats(), inspect.conf()])
        command.cancel()
        eventually(lambda: command.id in inspect.revoked()["hermes@w"])


def test_a_profile_without_a_worker_is_an_error_and_its_key_can_be_used_again(fleet, timings):
    timings(no_worker_timeout=1)
    session = fleet.client().session("s")
    result = session.call("terminal", APPEND, idempotency_key="k", timeout=TIMEOUT)
    assert (result.status, result.error.code) == ("error", "no_worker")
    fleet.worker()
    assert session.call("terminal", APPEND, idempotency_key="k").status == "ok"
    assert Tools(session).sh("cat runs") == "x"


def test_namespaces_share_a_redis_and_a_state_folder_and_nothing_else(fleet):
    for worker in [fleet.start_worker(), fleet.start_worker(namespace="hermes2")]:
        worker.ready()
    Tools(fleet.client().session("s")).sh("touch mine; export A=1")
    assert Tools(fleet.client(namespace="hermes2").session("s")).sh('ls; echo "[$A]"') == "[]"
    prefixes = Counter(key.replace(".", ":").partition(":")[0] for key in fleet.redis.admin.scan_iter())
    assert prefixes.keys() <= {"hermes", "hermes2", "_kombu"}
