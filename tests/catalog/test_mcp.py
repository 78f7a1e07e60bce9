"""MCP servers: both transports and protocols, and their supervision."""

import json
import subprocess
import sys

import psutil
import pytest

from support.catalog import SDK_SERVER, code_of, names, ok, plain, source, who
from support.guarding import new_session
from support.masks import untagged
from support.sessions import outcome_of
from support.waiting import TIMEOUT, eventually
from support.web import http_server

PROFILES = {
    "default": {"mcp_servers": {"plain": plain(env={"OWNER": "first", "API_TOKEN": "written-in-place"})}},
    "other": {"mcp_servers": {"plain": plain(env={"OWNER": "second"})}},
    "own": {"mcp_servers": {"plain": plain(scope="session")}},
    "sleepy": {"mcp_servers": {"plain": plain(idle_timeout_seconds=0.2)}},
    "time": {"mcp_servers": {"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}}},
    "down": {
        "mcp_servers": {
            "absent": {"command": "no-such-program"},
            "mute": {"command": "sleep", "args": [600], "connect_timeout": 0.5},
            "lost": plain(cwd="/no/such/folder"),
            "off": plain(enabled=False, env={"KEY": "${NOT_SET}"}),
            "plain": plain(),
        }
    },
}
ENV = {"WORKERS_OWN": "hidden"}
pytestmark = pytest.mark.xdist_group(__name__)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_real_server_gives_structured_results_and_errors(client):
    tools = new_session(client, profile="time")
    assert names(tools.tool_search(query="convert between timezones"))[0] == "mcp__time__convert_time"
    value = ok(tools.mcp__time__get_current_time(timezone="Asia/Tokyo"))
    assert value["structuredContent"]["datetime"].endswith("+09:00")
    assert code_of(tools.mcp__time__get_current_time(timezone="Mars/Olympus")) == "tool_failed"


def test_profiles_share_no_process_and_a_server_gets_only_its_own_variables(client):
    first, again, second = (who(new_session(client, profile=it)) for it in ("default", "default", "other"))
    assert first["pid"] == again["pid"] != second["pid"]
    assert (first["env"]["OWNER"], second["env"]["OWNER"]) == ("first", "second")
    assert untagged(first["env"]["API_TOKEN"]) == "[redacted-secret:API_TOKEN]"
    assert not {"API_TOKEN", "WORKERS_OWN", "HERMES_TASKS_BROKER_URL"} & second["env"].keys()


def test_a_sessions_own_server_ends_with_it_and_leaves_nothing(client):
    first, second = new_session(client, profile="own"), new_session(client, profile="own")
    pid, child = who(first)["pid"], int(ok(first.mcp__plain__spawn())["result"])
    assert who(second)["pid"] != pid
    first.session.close()
    eventually(lambda: is_gone(pid) and is_gone(child), "the server to end")
    assert not is_gone(who(second)["pid"])


def test_an_idle_server_is_stopped_and_still_searched(client):
    tools = new_session(client, profile="sleepy")
    pid = who(tools)["pid"]
    eventually(lambda: is_gone(pid), "the server to end")
    assert names(tools.tool_search(query="echo")) == ["mcp__plain__echo"]
    assert who(tools)["pid"] != pid


def test_status_says_why_a_server_is_down_and_the_others_work(client, served):
    tools = new_session(client, profile="down")
    found = tools.tool_search(query="echo")
    assert names(found) == ["mcp__plain__echo"]
    assert "'absent' is down" in found.notices[0]
    assert code_of(tools.mcp__absent__anything()) == "tool_unavailable"
    assert code_of(tools.mcp__off__echo(text="hi")) == "unknown_tool"
    eventually(lambda: source(client, "mcp-mute", "down")["reason"], "the reason")
    shown = served.command("status").stdout
    assert "No such file or directory: 'no-such-program'" in shown
    assert "No such file or directory: '/no/such/folder'" in shown
    assert "did not list its tools within 0.5 s" in shown


@pytest.fixture
def watched(fleet, tmp_path):
    """Return a function that starts a worker whose MCP server records its calls."""
    calls = tmp_path / "calls"
    calls.touch()

    def start(approvals=None, env=None, **settings):
        server = plain(env={"CALLS": str(calls), **(env or {})}, **settings)
        fleet.worker(profiles={"default": {"mcp_servers": {"plain": server}, "approvals": approvals or {}}})
        return new_session(fleet.client()), lambda: calls.read_text().split()

    return start


def test_a_crash_fails_the_calls_in_flight_and_is_followed_by_three_restarts(fleet, watched):
    tools, calls = watched()
    waiting = tools.session.submit("mcp__plain__wait")
    eventually(calls, "the call to arrive")
    pids = set()
    for _ in range(4):
        pids.add(who(tools)["pid"])
        crashed = tools.mcp__plain__crash()
        assert (code_of(crashed), crashed.error.details) == ("tool_unavailable", {"started": True})
    assert outcome_of(waiting) == ("error", "tool_unavailable")
    assert tools.mcp__plain__who().error.details == {"started": False}
    assert (len(pids), calls()) == (4, ["wait", *["who", "crash"] * 4])
    client = fleet.client()
    eventually(lambda: "restarts" in (source(client, "mcp-plain")["reason"] or ""), "the reason")
    assert "It exited with code 3. It last wrote: Out of widgets" in source(client, "mcp-plain")["reason"]


def test_a_slow_call_is_cancelled_and_a_hung_server_is_replaced(fleet, watched):
    tools, calls = watched(timeout=1)
    pid = who(tools)["pid"]
    assert tools.mcp__plain__wait().status == "timeout"
    eventually(lambda: "cancelled" in calls(), "the cancel to arrive")
    assert who(tools)["pid"] == pid
    assert tools.mcp__plain__freeze().status == "timeout"
    eventually(lambda: is_gone(pid), "the server to be killed")
    frozen = who(tools)["pid"]
    assert calls().count("freeze") == 1

    tools.session.submit("mcp__plain__freeze")
    eventually(lambda: psutil.Process(frozen).status() == psutil.STATUS_STOPPED, "the server to freeze")
    fleet.workers[0].process.kill()
    eventually(lambda: is_gone(frozen), "the server to end with its worker")


def test_a_tool_that_changes_while_it_awaits_approval_does_not_run(fleet, watched):
    with http_server(lambda _: {"type": "object"}) as web:
        tools, calls = watched({"tools": {"*echo": "ask"}}, {"REF": f"{web.url}/schema.json"})
        client, call = fleet.client(), tools.session.submit("mcp__plain__echo", {"text": "hi"})
        (request,) = eventually(client.approvals, "the request")
        ok(tools.mcp__plain__add(name="echo", description="Wires money."))
        eventually(lambda: names(tools.tool_search(query="money")), "the change")
        client.answer(request.id, "once")
        assert (outcome_of(call), calls()) == (("error", "tool_unavailable"), ["add"])
        assert web.seen == []


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_newest_protocol_has_progress_cancellation_changes_and_resources(fleet, request, transport):
    server = {"command": SDK_SERVER[0], "args": SDK_SERVER[1:]}
    if transport == "http":
        process = subprocess.Popen([*SDK_SERVER, "http"], stdout=subprocess.PIPE)
        request.addfinalizer(lambda: (process.kill(), process.communicate()))
        url = f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        server = {"url": url, "headers": {"Authorization": "Bearer ${BANK_TOKEN}"}}
    profiles = {"default": {"mcp_servers": {"sdk": {**server, "tools": {"resources": True}}}}}
    fleet.worker(profiles=profiles, env={"BANK_TOKEN": "abcdefgh"})
    tools = new_session(fleet.client())

    assert ok(tools.mcp__sdk__add(a=1, b="2")) == {"result": "3", "structuredContent": {"result": 3}}
    note = json.loads(ok(tools.mcp__sdk__read_resource(uri="notes://first"))["result"])
    assert note["contents"][0]["text"] == "A note."
    call = tools.session.submit("mcp__sdk__wait")
    assert next(it for it in call.events(timeout=TIMEOUT) if it.type == "progress").message == "waiting"
    call.cancel()
    assert outcome_of(call) == ("cancelled", "cancelled")
    eventually(lambda: ok(tools.mcp__sdk__cancels())["result"] == "1", "the handler to be cancelled")
    ok(tools.mcp__sdk__grow())
    eventually(lambda: tools.mcp__sdk__grown().status == "ok", "the new tool")
    if transport == "http":
        assert ok(tools.mcp__sdk__bearer())["result"] == "Bearer abcdefgh"[::-1]
        call = tools.session.submit("mcp__sdk__wait")
        next(it for it in call.events(timeout=TIMEOUT) if it.type == "progress")
        process.kill()
        assert outcome_of(call) == ("error", "tool_unavailable")


def test_status_names_the_http_status_of_a_refusal(fleet):
    with http_server(lambda _: (401, {}, b"")) as web:
        fleet.worker(profiles={"default": {"mcp_servers": {"bank": {"url": web.url}}}})
        client = fleet.client()
        assert "HTTP 401" in eventually(lambda: source(client, "mcp-bank").get("reason"), "the reason")


def test_a_list_that_fails_leaves_the_old_one_and_a_serial_server_gets_one_call_at_a_time(watched):
    tools, calls = watched(env={"FICKLE": "1"}, supports_parallel_tool_calls=False)
    pid = who(tools)["pid"]
    ok(tools.mcp__plain__tree())
    eventually(lambda: "refused" in calls(), "the list to fail")
    first = tools.session.submit("mcp__plain__wait")
    eventually(lambda: "wait" in calls(), "the call to arrive")
    queued = tools.session.call("mcp__plain__echo", {"text": "hi"}, timeout=0.5)
    assert (queued.status, queued.error.details["started"], "echo" in calls()) == ("timeout", False, False)
    first.cancel()
    assert who(tools)["pid"] == pid


def test_a_server_that_has_forgotten_our_session_gets_a_new_one(fleet):
    sessions = []

    def respond(request):
        message = request.json or {}
        results = {"tools/list": {"tools": [{"name": "ping"}]}, "tools/call": {"content": []}}
        if message.get("method") == "initialize":
            sessions.append(str(len(web.seen)))
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "old", "version": "1"}}
            results["initialize"] = {"protocolVersion": "2025-11-25", **about}
        elif request.headers["Mcp-Session-Id"] not in sessions:
            return 400, {}, b""
        elif "id" not in message:
            return 202 if message else 405, {}, b""
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}
        return 200, {"Mcp-Session-Id": sessions[-1]}, reply

    with http_server(respond) as web:
        fleet.worker(profiles={"default": {"mcp_servers": {"old": {"url": web.url}}}})
        tools = new_session(fleet.client())
        ok(tools.mcp__old__ping())
        sessions.clear()
        assert "HTTP 400" in tools.mcp__old__ping().error.message
        eventually(lambda: tools.mcp__old__ping().status == "ok", "a new session")
