import json
import signal
from collections import Counter

import pytest

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.address import BrokerAddress
from support.sessions import Tools
from support.waiting import PATIENCE, eventually, output_until, until_started

TWO_PROFILES = {"red": {}, "blue": {}}
APPEND = {"command": "echo x >> runs"}


def celery_app(fleet):
    return make_app(BrokerAddress.parse(fleet.redis.url, "hermes"))


def keep_busy(client, name, sleeper):
    return until_started(client.session(name).submit("terminal", {"command": str(sleeper)}))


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
    owners = [{call.result(PATIENCE).worker for call in own} for own in calls]
    assert [len(owner) for owner in owners] == [1] * 12
    assert len(set.union(*owners)) == 2
    assert [Tools(session).sh("wc -l < runs") for session in sessions] == ["5"] * 12


def test_a_full_worker_takes_no_new_session_and_still_serves_its_own(fleet, sleeper):
    fleet.worker(pool={"concurrency": 1})
    client = fleet.client()
    busy = keep_busy(client, "own", sleeper)
    waiting = client.session("new").submit("terminal", APPEND)
    assert Tools(client.session("own")).sh("echo served") == "served"
    (message,) = fleet.redis.admin.lrange("hermes.default.local", 0, -1)
    assert json.loads(message)["headers"]["id"] == waiting.id
    assert "runs" not in message
    busy.cancel()
    assert waiting.result(PATIENCE).status == "ok"


@pytest.mark.parametrize("way", ["cancel", "revoke", "terminate", "deadline", "close"])
def test_a_call_stopped_in_its_queue_never_runs(fleet, sleeper, way):
    fleet.worker(pool={"concurrency": 1})
    client = fleet.client()
    busy, session = keep_busy(client, "own", sleeper), client.session("new")
    call = session.submit("terminal", APPEND, timeout=0.3 if way == "deadline" else None)
    if way in ("revoke", "terminate"):
        with celery_app(fleet) as app:
            app.control.revoke(call.id, terminate=way == "terminate")
    elif way != "deadline":
        call.cancel() if way == "cancel" else session.close()
    result = call.result(PATIENCE)
    assert result.status == ("timeout" if way == "deadline" else "cancelled")
    assert (result.error.details["started"], result.worker) == (False, None)
    busy.cancel()
    assert Tools(client.session("new")).sh("ls") == ""


def test_a_message_that_is_duplicated_or_dropped_runs_once(fleet, sleeper):
    fleet.worker(pool={"concurrency": 1})
    client, redis = fleet.client(), fleet.redis.admin
    keep_busy(client, "own", sleeper)
    dropped = client.session("dropped").submit("terminal", APPEND)
    redis.delete("hermes.default.local")
    repeated = client.session("repeated").submit("terminal", APPEND)
    redis.lpush("hermes.default.local", *redis.lrange("hermes.default.local", 0, -1) * 10)
    fleet.worker()
    assert [call.result(PATIENCE).status for call in (dropped, repeated)] == ["ok", "ok"]
    eventually(lambda: not redis.exists("hermes.default.local"))
    assert [Tools(client.session(name)).sh("cat runs") for name in ("dropped", "repeated")] == ["x", "x"]


def test_celery_sees_each_task_by_its_kind_and_without_its_arguments(fleet, sleeper):
    fleet.worker("w")
    session = fleet.client().session("s")
    command = until_started(session.submit("terminal", {"command": str(sleeper)}))
    program = until_started(session.submit("execute_code", {"code": f"terminal('{sleeper}')"}))
    with celery_app(fleet) as app:
        inspect = app.control.inspect(["hermes@w"], timeout=PATIENCE)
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


def test_a_profile_without_a_worker_is_an_error_and_its_key_can_be_used_again(fleet):
    session = fleet.client().session("s")
    result = session.call("terminal", APPEND, idempotency_key="k", timeout=PATIENCE)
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


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_the_next_worker_attaches_to_the_same_guest(fleet, sleeper, signum):
    first = fleet.worker()
    tools = Tools(fleet.client().session("s"))
    before = tools.terminal(command="mkdir d; cd d; export A=1")
    process = tools.start(f"echo logged; {sleeper}")
    first.process.send_signal(signum)
    first.process.wait(PATIENCE)
    fleet.worker()
    after = tools.terminal(command="echo $A ${PWD##*/}")
    assert (after.value["output"], after.notices, after.worker) == ("1 d", [], before.worker)
    polled = tools.process(action="poll", session_id=process).value
    assert (polled["status"], polled["output_preview"]) == ("running", "logged\n")


def test_a_killed_workers_call_is_lost_its_command_dies_and_its_guest_ends_in_time(fleet, sleeper):
    worker = fleet.worker(profiles={"default": {"terminal": {"lifetime_seconds": 1}}})
    call = keep_busy(fleet.client(), "s", sleeper)
    eventually(sleeper.count)
    worker.process.kill()
    assert (call.result(PATIENCE).status, call.result().error.code) == ("lost", "worker_lost")
    assert sleeper.count() == 0
    eventually(lambda: not list(fleet.folder.glob("state/guests/*/*")), "the guest to end")


def test_a_workspace_out_of_reach_fails_its_call_and_the_next_starts_afresh_with_a_notice(fleet):
    first = fleet.worker(state="one")
    tools = Tools(fleet.client().session("s"))
    tools.sh("touch here")
    first.stop()
    fleet.worker(state="two")
    call = tools.session.submit("terminal", APPEND)
    fleet.redis.admin.hincrby(f"hermes:call:{call.id}", "parked", -30_000)  # as if it had waited that long
    assert call.result(PATIENCE).error.code == "workspace_unreachable"
    result = tools.terminal(command="ls")
    assert (result.value["output"], "another workspace" in result.notices[0]) == ("", True)


def test_a_frozen_worker_loses_its_call_and_once_back_leaves_the_environment_to_its_new_owner(fleet, sleeper):
    frozen, tools = fleet.worker("frozen"), Tools(fleet.client().session("s"))
    tools.sh("export A=1")
    call = tools.session.submit("terminal", {"command": str(sleeper)})
    eventually(sleeper.count)
    frozen.process.send_signal(signal.SIGSTOP)
    fleet.worker("other")
    assert call.result(PATIENCE).status == "lost"
    assert (tools.sh("echo $A"), sleeper.count()) == ("1", 0)
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: fleet.redis.admin.zcard("hermes:leases") == 2, "it to join again")
    result = tools.terminal(command="echo $A")
    assert (result.value["output"], result.worker, result.notices) == ("1", "other", [])
    assert fleet.client().get_call(call.id).result(0).status == "lost"


def test_a_stopping_worker_finishes_its_calls_until_a_second_signal(fleet, sleeper):
    worker = fleet.worker()
    client = fleet.client()
    short = client.session("s").submit(
        "terminal", {"command": f"echo in; until [ -e {fleet.folder}/go ]; do sleep .02; done"}
    )
    output_until(short, "in")
    long = keep_busy(client, "s", sleeper)
    worker.process.terminate()
    eventually(lambda: "Stopping" in worker.log)
    (fleet.folder / "go").touch()
    assert short.result(PATIENCE).status == "ok"
    assert worker.stop() == 0
    assert (long.result(PATIENCE).error.details["reason"], sleeper.count()) == ("shutdown", 0)
    assert fleet.redis.admin.keys("hermes:lease*") == []


def test_a_stopping_worker_hands_each_session_over_when_it_has_no_call_running(fleet):
    old = fleet.worker("old")
    client = fleet.client()
    idle, busy = Tools(client.session("idle")), client.session("busy")
    idle.sh("export A=1")
    go = fleet.folder / "go"
    running = busy.submit(
        "terminal", {"command": f"echo in; until [ -e {go} ]; do sleep .02; done; export B=2"}
    )
    output_until(running, "in")
    old.process.terminate()
    eventually(lambda: not fleet.keys("serving:*"), "it to stop serving")
    assert idle.terminal(command="true").error.code == "no_worker"
    fleet.worker("new")
    waiting = busy.submit("terminal", {"command": "echo $B"})
    moved = idle.terminal(command="echo $A")
    assert (moved.worker, moved.value["output"], moved.notices) == ("new", "1", [])
    go.touch()
    assert (running.result(PATIENCE).status, running.result().worker) == ("ok", "old")
    assert (waiting.result(PATIENCE).value["output"], waiting.result().worker) == ("2", "new")
    assert old.process.wait(PATIENCE) == 0


def test_a_call_outlives_a_restart_of_redis(fleet):
    fleet.worker()
    session = fleet.client().session("s")
    go = fleet.folder / "go"
    call = session.submit(
        "terminal", {"command": f"echo in; until rm {go}; do sleep .02; done 2>&-; echo out"}
    )
    output_until(call, "in")
    fleet.redis.stop()
    go.touch()
    eventually(lambda: not go.exists())
    fleet.redis.start()
    assert call.result(PATIENCE).value["output"] == "in\nout"
    assert Tools(session).sh("echo next") == "next"


def test_a_wiped_redis_ends_the_wait_and_the_command(fleet, sleeper):
    fleet.worker()
    client = fleet.client()
    session = client.session("s", toolsets=["terminal"])
    call = keep_busy(client, "s", sleeper)
    eventually(sleeper.count)
    fleet.redis.admin.flushall()
    assert (call.result(PATIENCE).status, call.result().error.code) == ("lost", "broker_reset")
    eventually(lambda: not sleeper.count(), "the command to die")
    assert Tools(session).sh("echo next") == "next"
    assert session.call("read_file", {"path": "f"}).error.code == "unknown_tool"
