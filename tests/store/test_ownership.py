"""Which worker owns a session, and which queue its calls go to."""

import json
import re

import pytest

from hermes_tasks.store import sessions, workers
from support.store import LUA, session_ref

scripts = pytest.mark.scripts


def test_only_one_library_reads_or_writes_the_owner():
    def touches_owner(file):
        code = re.sub(r"--.*", "", file.read_text())
        return re.search(r"""['".](owner|recheck)\b""", code)

    assert [it.name for it in LUA.rglob("*.lua") if touches_owner(it)] == ["ownership.lua"]


def test_the_first_worker_to_claim_owns_the_session_tree(broker, worker, session):
    other = broker.worker("other")
    first, second = broker.submit(session), broker.submit(session)
    assert (broker.queued_in(broker.shared_queue), broker.owner(session)) == ([first, second], None)
    worker.claim(first)
    assert other.claim(second) == "passed_on"
    of_child = broker.submit(broker.session("child", session))
    assert (broker.queued_in(worker.queue), broker.owner(session)) == ([second, of_child], worker.lease)


def test_a_worker_that_stops_serving_the_profile_loses_its_sessions(broker, worker, session):
    other = broker.worker("other")
    worker.run(session)
    call_id = broker.submit(session)
    worker.publish(serves=False)
    assert worker.claim(call_id) == "passed_on"
    assert other.claim(call_id).id == call_id
    assert broker.owner(session) == other.lease


@scripts("withdraw")
def test_a_stopping_owner_keeps_a_session_until_its_running_calls_end(broker, worker, session):
    running = worker.start(session)
    other = broker.worker("other")
    workers.withdraw(broker.store, worker.lease, "stopping")
    call_id = broker.submit(session)
    assert broker.field("call", call_id, "queue") == ""
    assert other.claim(call_id) == "passed_on"
    worker.finish(running)
    assert other.claim(call_id).id == call_id
    assert broker.owner(session) == other.lease


def test_a_session_with_files_goes_to_the_least_busy_worker_that_reaches_them(broker, worker, session):
    worker.create_environment(session)
    elsewhere, busy, idle = broker.worker("elsewhere", "there"), broker.worker("busy"), broker.worker("idle")
    busy.start(broker.session("unrelated"))
    worker.leave()
    call_id = broker.submit(session)
    assert (broker.queued_in(idle.queue), broker.owner(session)) == ([call_id], idle.lease)
    assert (elsewhere.claim(call_id), busy.claim(call_id)) == ("passed_on", "passed_on")
    assert idle.claim(call_id).id == call_id


def test_a_call_waits_while_no_worker_reaches_its_files(broker, worker, session):
    worker.create_environment(session)
    elsewhere = broker.worker("elsewhere", "there")
    worker.leave()
    call_id = broker.submit(session)
    assert elsewhere.claim(call_id) == "passed_on"
    assert broker.field("call", call_id, "queue") == ""
    restarted = broker.worker()
    assert broker.queued_in(restarted.queue) == [call_id]


def test_a_call_fails_when_its_files_stay_out_of_reach(broker, worker, session, timings):
    worker.create_environment(session)
    broker.worker("elsewhere", "there")
    worker.die()
    first, second = broker.submit(session), broker.submit(session)
    assert broker.outcome(first) is None
    timings(unreachable_timeout=0)
    assert broker.outcome(first) == ("error", "workspace_unreachable")
    assert broker.field("call", second, "status") == "error"


@pytest.mark.parametrize(
    ("reason", "has_call", "is_released"),
    [("expired", False, True), ("expired", True, False), ("age", False, False)],
)
def test_an_idle_session_loses_its_owner_when_its_environment_expires(
    broker, worker, session, reason, has_call, is_released
):
    environment = worker.create_environment(session)
    if has_call:
        broker.submit(session)
    worker.environments.retire(environment.id, reason)
    worker.environments.remove(environment.id)
    assert broker.owner(session) == (None if is_released else worker.lease)


def test_only_the_holder_or_a_new_owner_may_act_on_an_environment(broker, worker, session):
    environment = worker.create_environment(session)
    other = broker.worker("other")
    assert not other.environments.read(environment.id).is_ours
    assert not other.environments.read_session(session.key, session.token).is_ours
    assert other.environments.hold(environment.id, 60) is None
    assert other.environments.retire(environment.id, "age") is None
    worker.publish(serves=False)
    other.run(session)
    assert other.environments.read_session(session.key, session.token).is_ours
    assert other.environments.hold(environment.id, 60)
    assert not worker.environments.read(environment.id).is_ours


def test_a_reaped_worker_may_act_on_nothing(broker, worker, session):
    environment = worker.create_environment(session)
    other = broker.worker("other")
    worker.die()
    assert not worker.environments.read_session(session.key, session.token).is_ours
    assert not worker.environments.read(environment.id).is_ours
    assert other.environments.read(environment.id).is_ours


@scripts("close_session")
def test_closing_a_session_sends_its_owner_a_last_call(broker, worker, session):
    worker.run(session)
    assert sessions.close_session(broker.store, session.key, "last")
    assert broker.queued_in(worker.queue) == ["last"]
    reopened = broker.session()
    assert (reopened.token != session.token, broker.owner(reopened)) == (True, None)
    last = worker.claim("last")
    assert (last.operation, last.session.key, last.session.token) == ("close", session.key, session.token)
    assert json.loads(last.arguments) == {"shells": [session_ref(session)]}
    worker.finish("last")
    assert not broker.admin.exists(broker.key("session", session_ref(session)))


def test_closing_does_not_wait_for_a_missing_or_dead_owner(broker, worker, session):
    broker.worker("other")
    assert not sessions.close_session(broker.store, broker.session("unused").key, "never sent")
    assert broker.queued_in(broker.shared_queue) == []
    worker.run(session)
    worker.die()
    assert not sessions.close_session(broker.store, session.key, "last")


@scripts("read_tool_manifest")
def test_a_session_sees_the_tools_of_its_owner(broker, session):
    assert workers.read_tool_manifest(broker.store, "default") is None
    broker.worker("old", toolsets={"old": []}).run(session)
    broker.worker("new", toolsets={"new": []})
    child = broker.session("child", session)
    assert list(workers.read_tool_manifest(broker.store, "default", child.key).toolsets) == ["old"]
    assert list(workers.read_tool_manifest(broker.store, "default").toolsets) == ["new"]
