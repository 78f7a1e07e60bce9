import pytest
from celery import Celery

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.address import BrokerAddress
from support.waiting import TIMEOUT, eventually, output_until


def revoke(app, call, **options):
    with app:
        app.control.revoke(call.id, **options)


def ours(fleet):
    return make_app(BrokerAddress.parse(fleet.redis.url, "hermes"))


def stock(fleet):
    return Celery(broker=fleet.redis.url, set_as_current=False)


WAYS = {
    "cancel": ("requested", lambda fleet, session, call: fleet.client().get_call(call.id).cancel()),
    "revoke": ("revoked", lambda fleet, session, call: revoke(ours(fleet), call)),
    "terminate": ("revoked", lambda fleet, session, call: revoke(ours(fleet), call, terminate=True)),
    "stock revoke": ("revoked", lambda fleet, session, call: revoke(stock(fleet), call)),
    "close": ("session_closed", lambda fleet, session, call: session.close()),
}


def stubborn_tree(sleeper):
    return (
        f"trap '' TERM INT HUP; setsid {sleeper} & ( ({sleeper} &) & ); set -m; {sleeper} & wait; touch after"
    )


def work(kind, sleeper):
    tree = stubborn_tree(sleeper)
    return {
        "command": ("terminal", {"command": f"echo begun; {tree}"}),
        "program": (
            "execute_code",
            {"code": f"import os; print('begun'); os.system({f'bash -c {tree!r}'!r})"},
        ),
        "nested": ("execute_code", {"code": f"print('begun'); terminal({tree!r}); open('after', 'w')"}),
    }[kind]


@pytest.mark.parametrize("kind", ["command", "program", "nested"])
@pytest.mark.parametrize(
    "way",  # the worker turns Celery's ways into a cancel before any backend is reached
    [it if it in ("cancel", "close") else pytest.param(it, marks=pytest.mark.few_sites) for it in WAYS],
)
@pytest.mark.own_environment
def test_the_whole_process_tree_is_dead_when_the_result_arrives(
    open_session, shared_fleet, sleeper, way, kind
):
    reason, stop = WAYS[way]
    session = open_session(f"{way} {kind}").session
    call = session.submit(*work(kind, sleeper))
    eventually(lambda: sleeper.count() == 3, "the tree to grow")
    stop(shared_fleet, session, call)
    result = call.result(TIMEOUT)
    assert sleeper.count() == 0
    assert (result.status, result.error.details["reason"]) == ("cancelled", reason)
    assert (result.value["exit_code"], result.value["output"][:5]) == (130, "begun")
    assert [receipt.status for receipt in result.calls] == (["cancelled"] if kind == "nested" else [])
    assert open_session(session.id).sh("ls") == ""


@pytest.mark.parametrize("kind", ["command", "program", "nested"])
def test_a_deadline_ends_a_running_call_as_timeout(tools, sleeper, kind):
    tools.run("pass")
    result = tools.session.call(*work(kind, sleeper), timeout=1.5)
    assert (result.status, result.error.details["reason"]) == ("timeout", "deadline")
    assert (result.value["exit_code"], sleeper.count(), tools.sh("ls")) == (124, 0, "")


def test_cancelling_a_program_kills_what_its_earlier_commands_left_running(tools, sleeper):
    code = f"import time; terminal('{sleeper} &'); print('begun'); time.sleep(300)"
    call = tools.session.submit("execute_code", {"code": code})
    output_until(call, "begun")
    call.cancel()
    assert (call.result(TIMEOUT).status, sleeper.count()) == ("cancelled", 0)


def test_a_cancel_stops_only_its_own_call(tools, sleeper):
    process = tools.start(str(sleeper))
    waiting = {"command": "echo in; until [ -e go ]; do sleep .02; done; echo out"}
    doomed, spared = (tools.session.submit("terminal", waiting) for _ in range(2))
    for call in (doomed, spared):
        output_until(call, "in")
    assert doomed.cancel() is True
    assert doomed.result(TIMEOUT).status == "cancelled"
    tools.sh("touch go")
    assert spared.result(TIMEOUT).value["output"] == "in\nout"
    assert tools.process(action="poll", session_id=process).value["status"] == "running"


def test_a_process_tree_that_is_still_growing_is_killed_too(tools, sleeper):
    call = tools.session.submit(
        "terminal", {"command": f"for i in $(seq 100); do (setsid {sleeper} &); echo; done; {sleeper}"}
    )
    output_until(call, "\n")
    call.cancel()
    assert (call.result(TIMEOUT).status, sleeper.count()) == ("cancelled", 0)


@pytest.mark.few_sites
def test_cancelling_a_finished_call_changes_nothing(tools):
    call = tools.session.submit("terminal", {"command": "true"})
    call.result(TIMEOUT)
    assert call.cancel() is False
    assert list(call.events())[-1].result.status == "ok"


@pytest.mark.own_environment
@pytest.mark.few_sites
def test_a_call_reported_as_never_started_never_ran(tools):
    tools.sh("touch ran")
    calls = []
    for number in range(60):
        calls.append(tools.session.submit("terminal", {"command": f"echo {number} >> ran"}))
        calls[-1].cancel()
    results = [call.result(TIMEOUT) for call in calls]
    ran = set(map(int, tools.sh("cat ran").split()))
    for number, result in enumerate(results):
        if result.status == "ok" or not result.error.details["started"]:
            assert (number in ran) == (result.status == "ok")
