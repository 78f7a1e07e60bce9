"""`Client`, `Session` and `Call`, against a real broker and worker."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks import (
    BrokerUnavailableError,
    Client,
    HermesTasksError,
    IdempotencyError,
    UnknownCallError,
    UnknownProfileError,
)
from support.machine import free_port
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually, output_until


@pytest.fixture
def fleet(module_fleet):
    return module_fleet


@pytest.fixture
def session(fleet, request):
    session = fleet.client().session(request.node.name)
    yield session
    session.close()


def test_another_process_gets_a_calls_result_by_its_id(fleet, session):
    call = session.submit("terminal", {"command": "echo far"})
    code = "import sys, hermes_tasks as h; print(h.Client(sys.argv[1]).get_call(sys.argv[2]).result(30).text)"
    printed = subprocess.check_output([sys.executable, "-c", code, fleet.redis.url, call.id], text=True)
    assert printed == call.result().text + "\n" == '{"output": "far", "exit_code": 0, "error": null}\n'
    assert call.result().worker == "only"


@pytest.mark.parametrize("call_id", ["none", "", "*", "a:events", "é"])
def test_an_unknown_call_raises(fleet, call_id):
    with pytest.raises(UnknownCallError):
        fleet.client().get_call(call_id)


def test_events_can_be_read_again_or_from_a_cursor(session):
    call = session.submit("execute_code", {"code": "for _ in range(50): read_file('none'); print(1)"})
    events = list(call.events())
    assert len(events) > 150
    assert list(call.events()) == events
    assert list(call.events(after=events[1].cursor)) == events[2:]
    assert list(call.events(after=events[-1].cursor)) == []
    assert [event.time for event in events] == sorted(event.time for event in events)


def test_a_wait_that_times_out_leaves_the_call_running(session):
    call = session.submit("terminal", {"command": "until [ -e go ]; do sleep .02; done"})
    with pytest.raises(TimeoutError):
        call.result(timeout=0.1)
    Tools(session).sh("touch go")
    assert call.result(TIMEOUT).status == "ok"


def test_interrupting_session_call_cancels_the_call(session, sleeper):
    def interrupt():
        eventually(sleeper.count)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        session.call("terminal", {"command": str(sleeper)})
    eventually(lambda: not sleeper.count(), "the command to die")


def test_a_notification_delivers_the_result_before_the_next_poll(session, timings):
    timings(result_poll_interval=3600)
    assert session.call("terminal", {"command": "sleep .1"}).status == "ok"
    assert session.call("terminal", {"command": "yes 語 | head -n 25000"}).status == "ok"
    assert session.submit("terminal", {"command": "sleep .1"}).result().status == "ok"
    assert len(list(session.submit("terminal", {"command": "sleep .1; echo; sleep .1"}).events())) == 3


def test_an_idempotency_key_runs_its_call_once_however_many_race(fleet, session):
    def send(_):
        resumed = fleet.client().session(session.id)
        return resumed.submit("terminal", {"command": "echo x >> runs", "pty": False}, idempotency_key="k")

    with ThreadPoolExecutor(8) as threads:
        (call_id,) = {call.id for call in threads.map(send, range(8))}
    again = session.call("terminal", '{"pty": false, "command": "echo x >> runs"}', idempotency_key="k")
    assert again == fleet.client().get_call(call_id).result()
    assert Tools(session).sh("cat runs") == "x"


def test_an_idempotency_key_belongs_to_one_session_and_one_call(fleet, session):
    session.call("terminal", {"command": "true"}, idempotency_key="k")
    with pytest.raises(IdempotencyError):
        session.submit("terminal", {"command": "false"}, idempotency_key="k")
    other = fleet.client().session("other")
    assert other.call("terminal", {"command": "false"}, idempotency_key="k").value["exit_code"] == 1


def test_threads_share_one_client(session):
    with ThreadPoolExecutor(32) as threads:
        outputs = threads.map(lambda number: Tools(session).sh(f"echo {number}"), range(200))
        assert list(outputs) == list(map(str, range(200)))


def test_a_client_works_on_both_sides_of_a_fork(fleet):
    code = """
import os, sys, hermes_tasks
session = hermes_tasks.Client(sys.argv[1]).session('forked')
echo = lambda word: print(session.call('terminal', {'command': f'echo {word}'}).value['output'], flush=True)
echo('before')
if os.fork() == 0:
    sys.exit(echo('child'))
os.wait()
echo('parent')
"""
    printed = subprocess.check_output([sys.executable, "-c", code, fleet.redis.url], text=True, timeout=60)
    assert printed.split() == ["before", "child", "parent"]


def test_closing_a_client_closes_no_session(fleet, session):
    with fleet.client() as client:
        call = client.session(session.id).submit("terminal", {"command": "export A=1"})
    fleet.client().get_call(call.id).result(TIMEOUT)
    assert Tools(session).sh("echo $A") == "1"
    with pytest.raises(HermesTasksError, match="closed"):
        client.session("late")


def test_a_closed_session_keeps_its_files_and_variables(fleet, session):
    elsewhere = Tools(fleet.client().session(session.id))
    Tools(session).sh("export A=1; touch kept")
    session.close()
    session.close()
    with pytest.raises(HermesTasksError, match="closed"):
        session.call("terminal", {"command": "true"})
    assert elsewhere.sh('echo "[$A]"; ls') == "[1]\nkept"


def test_no_id_reaches_another_sessions_workspace(fleet):
    client = fleet.client()
    ids = ["default", "a:b", "a", "A", "../a", "", "x" * 1000, "x" * 1001, "😀\n\0", "\ud83d"]
    for name in ids:
        assert Tools(client.session(name)).sh("ls; touch mine") == ""
    assert Tools(client.session("a", profile="files")).read_file(path="mine").status == "error"


def test_a_session_can_be_given_its_directory(fleet, tmp_path):
    client = fleet.client()
    assert Tools(client.session("here", cwd=tmp_path)).sh("pwd") == str(tmp_path)
    result = client.session("nowhere", cwd=tmp_path / "typo").call("terminal", {"command": "pwd"})
    assert (result.error.code, "typo" in result.error.message) == ("backend_unavailable", True)


def test_a_profile_limits_what_its_sessions_can_ask_for(fleet):
    session = fleet.client().session("wide", profile="files", toolsets=["terminal", "file"])
    assert session.call("terminal", {"command": "true"}).error.code == "unknown_tool"


@pytest.mark.parametrize("profile", ["file", "a:b", ""])
def test_an_unknown_profile_raises(fleet, profile):
    with pytest.raises(UnknownProfileError, match="files"):
        fleet.client().session("s", profile=profile)


def test_a_broker_that_is_down_raises_without_its_password():
    with pytest.raises(BrokerUnavailableError, match=r"redis://127\.0\.0\.1") as raised:
        Client(f"redis://:hunter2@127.0.0.1:{free_port()}").session("s")
    assert "hunter2" not in str(raised.value)


def test_a_broker_that_never_answers_raises():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BrokerUnavailableError):
        Client(f"redis://127.0.0.1:{silent.getsockname()[1]}").session("s")


def test_a_wrong_password_is_named(fleet):
    with pytest.raises(BrokerUnavailableError, match="password"):
        fleet.client(fleet.redis.url.replace(fleet.redis.password, "wrong")).session("s")


def test_a_guest_that_is_killed_loses_its_call_and_is_replaced_with_a_notice(session, sleeper):
    guest = int(Tools(session).sh("touch kept; cut -d' ' -f4 /proc/$PPID/stat"))
    call = session.submit("terminal", {"command": f"setsid {sleeper} & echo up; wait"})
    output_until(call, "up")
    os.kill(guest, signal.SIGKILL)
    assert (call.result(TIMEOUT).status, call.result().error.code) == ("lost", "environment_lost")
    eventually(lambda: not sleeper.count(), "its command to die")
    result = session.call("terminal", {"command": "ls"})
    assert (result.value["output"], "restarted" in result.notices[0]) == ("kept", True)


def test_a_client_loads_neither_celery_nor_the_workers_code(fleet):
    code = """
import sys, hermes_tasks
hermes_tasks.Client(sys.argv[1]).session('light').call('read_file', {'path': 'none'})
loaded = {name for name in sys.modules if name.startswith('hermes_tasks.')}
print(*{name.split('.')[1] for name in loaded})
print('celery' in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code, fleet.redis.url], text=True)
    packages = {"broker", "client", "common", "model", "plugin", "protocol", "store", "toolsets"}
    assert set(printed.split()) == {*packages, "False"}
