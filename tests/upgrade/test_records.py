"""The scopes, grants, results and audit that a release left in Redis hold for the current code."""

import json
from contextlib import closing
from datetime import datetime
from types import SimpleNamespace

import pytest
from pydantic_core import to_jsonable_python

from hermes_tasks import IdempotencyError
from hermes_tasks.toolsets.names import BASIC_TOOLSETS, READ_ONLY_TOOLS
from support.catalog import code_of, names, ok
from support.guarding import audit
from support.machine import ROOT, open_folder
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually
from upgrade.old_gateway import APPEND, PLUGIN_CALL
from upgrade.releases import RELEASES, UpgradedFleet

PLUGIN = '''
from hermes_tasks.plugin import tool

@tool
def greet(name: str) -> str:
    """Greets someone."""
    return f"Hello, {name}"
'''
RULES = {name: {"programs": name, "reason": "The operator says so."} for name in ("mktemp", "uname", "nproc")}
FILE = set(BASIC_TOOLSETS["file"])
READING = FILE & set(READ_ONLY_TOOLS)
TERMINAL = {"terminal", "process"}
QUEUE = "hermes.default.local"


@pytest.fixture(scope="module")
def upgraded(release):
    with open_folder() as folder, closing(UpgradedFleet(release, folder)) as fleet:
        (folder / "project").mkdir()
        (folder / "greeter.py").write_text(PLUGIN)
        profiles = {
            "default": {"approvals": {"rules": RULES}, "plugins": [str(folder / "greeter.py")]},
            "other": {"approvals": {"rules": RULES, "tools": {"write_file": "propose"}}},
        }
        fleet.start_old_worker(profiles=profiles, pool={"concurrency": 1}).ready()
        # While the worker is full, a call's message stays in the queue, where it can be copied.
        fleet.old_gateway("keep_busy", until=folder / "go")
        delivered = fleet.old_gateway("submit", session="delivered")
        (message,) = fleet.redis.admin.lrange(QUEUE, 0, -1)
        (folder / "go").touch()
        stored = fleet.old_gateway("store_records", folder=folder / "project")
        stored |= {"delivered": delivered, "message": message}
        fleet.stop_workers()
        stored["audit"] = list(map(json.loads, fleet.old_command("audit", "--json").splitlines()))
        stored["queued"] = fleet.old_gateway("submit", session="queued")
        fleet.worker(profiles=profiles)
        client = fleet.client()
        stored["listed_at_start"] = {it.id: it for it in client.sessions(profile="default")}
        yield SimpleNamespace(fleet=fleet, client=client, grants_at_start=client.grants(), **stored)


def like(old, new):
    """Return `new` as JSON data, without the fields that have been added since `old` was written."""
    new = to_jsonable_python(new)
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: like(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(like, old, new))
    return new


def tools_of(session):
    return {it["name"] for it in session.definitions("anthropic")}


def is_asked(session, command=None, tool="terminal", arguments=None):
    """Make a call, and return whether it waited for approval. If it did not, it must have run."""
    call = session.submit(tool, arguments or {"command": command})
    asked = any(it.type == "approval_requested" for it in call.events(timeout=TIMEOUT))
    if asked:
        call.cancel()
    assert call.result(TIMEOUT).status == ("cancelled" if asked else "ok")
    return asked


def test_the_releases_processes_import_the_releases_code(release, request, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = release.run("identify", {"PYTHONPATH": str(ROOT)})
    assert found["package"] == [str(release.packages / "hermes_tasks")]
    assert RELEASES[found["format"]] == request.node.callspec.params["release"]


@pytest.mark.parametrize(
    ("path", "tools"),
    [
        ("files", FILE),
        ("nothing", set()),
        ("disabled", TERMINAL | {"execute_code"}),
        ("additional", TERMINAL | {"read_file"}),
        ("narrowed", TERMINAL),
        ("planning", READING),
        ("planning/child", READING),
        ("parent", FILE | TERMINAL),
        ("parent/child", FILE),
        ("parent/child/grandchild", READING),
        ("parent/closed", FILE | TERMINAL),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_session_keeps_its_scope(upgraded, path, tools):
    root, *children = path.split("/")
    session = upgraded.client.session(root)
    for child in children:
        session = session.delegate(child)
    assert tools_of(session) == tools
    wrote, ran = Tools(session).write_file(path="a", content="a"), Tools(session).terminal(command="true")
    assert (wrote.status == "ok", ran.status == "ok") == ("write_file" in tools, "terminal" in tools)


def test_a_scope_cannot_be_widened_until_its_session_is_closed(upgraded):
    client = upgraded.client
    assert tools_of(client.session("files", toolsets=["file", "terminal"])) == FILE
    assert tools_of(client.session("files", toolsets=["file"], additional_tools=["terminal"])) == FILE
    program = "import os; write_file('b', 'b'); print(os.path.exists('b'))"
    assert Tools(client.session("disabled")).run(program) == "False\n"
    assert tools_of(client.session("closed", toolsets=["file", "terminal"])) == FILE | TERMINAL


def test_a_session_keeps_its_directory_and_its_gateway_tools(upgraded):
    elsewhere = Tools(upgraded.client.session("elsewhere"))
    assert elsewhere.sh("pwd; cat note") == f"{upgraded.fleet.folder}/project\nmine"
    assert names(Tools(upgraded.client.session("with tools")).tool_search(query="message")) == [
        "send_message"
    ]


def test_the_grants_are_listed_as_they_were(upgraded):
    assert like(upgraded.grants, upgraded.grants_at_start) == upgraded.grants
    held = sorted((it.session or "", it.profile, it.approver) for it in upgraded.grants_at_start)
    assert held == [("", "default", "ada"), ("", "default", "ada"), ("granted", "default", "ada")]


def test_a_session_grant_covers_that_session_and_its_children_until_it_is_closed(upgraded):
    client, command = upgraded.client, "mktemp -u -t otherXXX"
    session = client.session("granted")
    assert not is_asked(session, command)
    assert not is_asked(session.delegate("child"), command)
    assert is_asked(client.session("granted and closed"), command)
    assert is_asked(client.session("granted", profile="other"), command)
    assert is_asked(session, "uname"), "It was approved only once."
    assert is_asked(session, "nproc"), "Its grant was withdrawn."
    session.close()
    assert is_asked(client.session("granted"), command)


def test_an_always_grant_covers_its_rule_in_its_profile_until_it_is_withdrawn(upgraded):
    client, command = upgraded.client, "touch mine && chmod a+w mine"
    session = client.session("new")
    assert not is_asked(session, command)
    assert audit(upgraded.fleet, "--session", "new")[-1]["approver"] == "grant:ada"
    assert is_asked(session, f"{command} && uname")
    assert is_asked(client.session("new", profile="other"), command)
    (grant,) = [it for it in upgraded.grants if it["rule"] == "world_writable"]
    assert client.withdraw(grant["id"])
    assert is_asked(session, command)


def test_a_grant_for_a_plugins_tool_covers_the_same_arguments_only(upgraded):
    session = upgraded.client.session("greeting")
    assert not is_asked(session, tool="tool_call", arguments=PLUGIN_CALL)
    assert is_asked(session, tool="tool_call", arguments={**PLUGIN_CALL, "arguments": {"name": "Bob"}})


def test_results_and_their_events_read_as_they_did(upgraded):
    results = {}
    for name, old in upgraded.calls.items():
        call = upgraded.client.get_call(old["id"])
        results[name], events = call.result(TIMEOUT), old["events"]
        assert like(old["result"], results[name]) == old["result"]
        assert like(events, list(call.events())) == events
        assert like(events[1:], list(call.events(events[0]["cursor"]))) == events[1:]
        assert not call.cancel()
    assert {name: code_of(it) for name, it in results.items()} == {
        "keyed": None,
        "program": None,
        "invalid": "invalid_arguments",
        "denied": "approval_denied",
        "of a closed session": None,
        "cancelled": "cancelled",
    }
    program = results["program"]
    assert (program.value["output"], [it.tool for it in program.calls]) == ("café\n", ["terminal"])


def test_a_sessions_events_read_as_they_did(upgraded):
    event = next(upgraded.client.session("calls").events(timeout=TIMEOUT))
    assert like(upgraded.session_events, [event]) == upgraded.session_events
    assert (event.type, event.exit_code, event.text.strip()) == ("process_exited", 4, "built")


def test_an_idempotency_key_still_stands_for_its_call(upgraded):
    session, first = upgraded.client.session("calls"), upgraded.calls["keyed"]["id"]
    assert session.submit("terminal", APPEND, idempotency_key="first").id == first
    with pytest.raises(IdempotencyError):
        session.submit("terminal", {"command": "true"}, idempotency_key="first")
    assert Tools(session).sh("cat runs") == "x"


def test_a_message_that_comes_again_does_not_run_its_call_again(upgraded):
    assert [it["status"] for it in upgraded.audit if it["id"] == upgraded.delivered] == [None, "ok"]
    redis = upgraded.fleet.redis.admin
    redis.lpush(QUEUE, upgraded.message)
    eventually(lambda: not redis.llen(QUEUE), "the worker to take the repeated message")
    assert Tools(upgraded.client.session("delivered")).sh("cat runs") == "x"
    assert [it["phase"] for it in audit(upgraded.fleet, "--call", upgraded.delivered)] == ["start", "end"]


def test_a_call_that_was_queued_during_the_upgrade_runs_once(upgraded):
    ok(upgraded.client.get_call(upgraded.queued).result(TIMEOUT))
    assert Tools(upgraded.client.session("queued")).sh("cat runs") == "x"


def test_a_proposal_is_applied_once(upgraded):
    client, proposals = upgraded.client, upgraded.proposals
    assert client.apply(proposals["applied"]).id == proposals["call"]
    assert upgraded.fleet.command("proposals").stdout == "No proposals.\n"  # they have no masked description
    assert upgraded.fleet.command("apply", proposals["pending"]).returncode == 0
    assert Tools(client.session("proposing", profile="other")).sh("cat applied pending") == "one more\ntwo"


def test_the_audit_goes_on_after_the_releases_entries(upgraded):
    Tools(upgraded.client.session("audited")).sh("echo after")
    old, trail = upgraded.audit, audit(upgraded.fleet)
    assert like(old, trail[: len(old)]) == old
    assert trail[-1]["summary"] == "echo after"
    ends = {it["id"]: it for it in trail if it["phase"] == "end"}
    denied, program = (upgraded.calls[name]["id"] for name in ("denied", "program"))
    assert [ends[denied][it] for it in ("session", "summary", "decision")] == ["calls", "uname", "deny"]
    assert ends[f"{program}.1"]["parent_id"] == program


def test_a_worker_gets_its_name_back(upgraded):
    result = Tools(upgraded.client.session("named")).terminal(command="true")
    assert result.worker == upgraded.calls["keyed"]["result"]["worker"]


def test_a_session_is_listed_with_the_time_of_its_last_call(upgraded):
    listed = upgraded.listed_at_start
    last_entry = [it for it in upgraded.audit if it["session"] == "delivered"][-1]
    assert listed["delivered"].last_used == datetime.fromisoformat(last_entry["time"])
    assert listed["queued"].labels == {}  # the audit had nothing of it
