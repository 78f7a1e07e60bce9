import json
import os
import pty
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks import UnknownCallError
from support.guarding import ASKS, MARK, audit, marks, new_session, requests_of
from support.services import run_command
from support.sessions import ONE_AT_A_TIME, Tools, outcome_of
from support.sites import on
from support.waiting import TIMEOUT, eventually

PROFILES = {
    "default": {"approvals": ASKS | {"deny": ["touch forbidden*"]}, "code_execution": {"timeout": 2}},
    "granting": {"approvals": ASKS},
    "hasty": {"approvals": ASKS | {"timeout": 0.3}},
    "single": {"approvals": ASKS, **ONE_AT_A_TIME["default"]},
    "no_terminal": {"approvals": {"tools": {"terminal": "deny"}}},
    "by_tool": {"approvals": {"tools": {"*_file": "ask", "read_file": "allow", "patch": "deny"}}},
}
NESTED = f"print(terminal({MARK['command']!r}))"


@on("ssh")
def test_another_process_approves_a_nested_call_after_longer_than_the_programs_timeout(site_fleet):
    site_fleet.worker(profiles={"default": {"approvals": ASKS, "code_execution": {"timeout": 2}}})
    tools = new_session(site_fleet.client())
    tools.sh("true")
    call = tools.session.submit("execute_code", {"code": NESTED}, timeout=3)
    (request,) = requests_of(call)
    with pytest.raises(TimeoutError):
        call.result(3.5)
    listed = json.loads(site_fleet.command("status", "--json").stdout)["approvals"]
    assert ([it["id"] for it in listed], marks(tools)) == ([f"{call.id}.1"], 0)
    assert site_fleet.command("approve", request.id).returncode == 0
    result = call.result(TIMEOUT)
    assert (result.status, result.calls[0].decision, marks(tools)) == ("ok", "approve", 1)
    tools.session.close()


def test_once_allows_one_call_and_a_callback_may_make_calls(client):
    asked = []

    def on_approval(request):
        asked.append((request.reasons, marks(tools), threading.current_thread() is threading.main_thread()))
        return "once"

    tools = new_session(client, on_approval=on_approval)
    assert [tools.terminal(**MARK).status for _ in range(2)] == ["ok", "ok"]
    assert asked == [(["It makes a temporary file."], it, False) for it in (0, 1)]


@pytest.mark.parametrize("on_approval", [lambda _: "deny", lambda _: "yes", lambda _: 1 / 0])
def test_a_denial_or_a_broken_callback_runs_nothing(client, on_approval):
    tools = new_session(client, on_approval=on_approval)
    result = tools.terminal(**MARK)
    assert (result.status, result.error.code, marks(tools)) == ("denied", "approval_denied", 0)
    program = tools.execute_code(code=NESTED + "; print('went on')")
    assert (program.status, program.calls[0].status) == ("ok", "denied")
    assert all(part in program.value["output"] for part in ("Approval was denied", "went on"))


def test_an_unanswered_request_has_its_own_error_code(client):
    tools = new_session(client, profile="hasty")
    call = tools.session.submit("terminal", MARK)
    assert (outcome_of(call), marks(tools)) == (("denied", "approval_timeout"), 0)
    assert client.answer(call.id, "once") is False


def test_the_first_answer_wins(client):
    tools = new_session(client)
    call = tools.session.submit("terminal", MARK)
    (request,) = requests_of(call)
    assert request in client.approvals()
    choices = ["once", "deny"] * 4
    with ThreadPoolExecutor(8) as threads:
        wins = list(threads.map(lambda it: client.answer(request.id, it), choices))
    winner = choices[wins.index(True)]
    assert (sum(wins), call.result(TIMEOUT).status) == (1, "ok" if winner == "once" else "denied")
    assert [it.choice for it in call.events() if it.type == "approval_answered"] == [winner]
    with pytest.raises(UnknownCallError):
        client.answer("no such request", "once")


def test_a_grant_for_the_session_covers_its_children_and_ends_with_it(client):
    answers = iter(["session", "deny", "deny"])
    options = {"on_approval": lambda _: next(answers)}
    tools = new_session(client, **options)
    child = Tools(tools.session.delegate("child"))
    assert [it.terminal(**MARK).status for it in (tools, tools, child)] == ["ok"] * 3
    assert new_session(client, **options).terminal(**MARK).status == "denied"
    tools.session.close()
    assert client.session(tools.session.id, **options).call("terminal", MARK).status == "denied"
    assert [it for it in client.grants() if it.profile == "default"] == []


def test_a_grant_for_the_profile_is_listed_and_withdrawn(guarded, client):
    first, second = (new_session(client, profile="granting").session.submit("terminal", MARK) for _ in "ab")
    requests_of(first), requests_of(second)
    assert guarded.command("approve", first.id, "--always").returncode == 0
    assert [outcome_of(first), outcome_of(second)] == [("ok", None)] * 2
    assert new_session(client, profile="hasty").terminal(**MARK).error.code == "approval_timeout"
    (grant,) = [it for it in json.loads(guarded.command("grants", "--json").stdout) if not it["session"]]
    assert (grant["profile"], grant["rule"]) == ("granting", "rule:temporary_file")
    assert [guarded.command("withdraw", grant["id"]).returncode for _ in "ab"] == [0, 2]
    third = new_session(client, profile="granting").session.submit("terminal", MARK)
    assert guarded.command("deny", requests_of(third)[0].id).returncode == 0
    assert outcome_of(third) == ("denied", "approval_denied")


@pytest.mark.parametrize("tool", ["terminal", "execute_code"])
def test_a_cancel_withdraws_the_request(client, tool):
    tools = new_session(client)
    call = tools.session.submit(tool, MARK if tool == "terminal" else {"code": NESTED})
    (request,) = requests_of(call)
    call.cancel()
    assert outcome_of(call) == ("cancelled", "cancelled")
    assert (request in client.approvals(), client.answer(request.id, "once"), marks(tools)) == (
        False,
        False,
        0,
    )


def test_only_the_asking_call_waits_and_overlapping_waits_count_once(client):
    code = f"""
import threading, time
threads = [threading.Thread(target=terminal, args=({MARK["command"]!r},)) for _ in range(3)]
[it.start() for it in threads]
write_file("meanwhile", "")
[it.join() for it in threads]
print("approved", flush=True)
time.sleep(4)
"""
    tools = new_session(client)
    call = tools.session.submit("execute_code", {"code": code})
    requests = requests_of(call, 3)
    eventually(lambda: tools.read_file(path="meanwhile").status == "ok", "the program to go on")
    with pytest.raises(TimeoutError):
        call.result(2.2)
    for request in requests:
        client.answer(request.id, "once")
    result = call.result(TIMEOUT)
    assert (result.status, result.value["output"].split()[0], marks(tools)) == ("timeout", "approved", 3)


def test_a_waiting_call_counts_against_no_limit(client):
    tools = new_session(client, profile="single")
    call = tools.session.submit("terminal", MARK)
    requests_of(call)
    assert marks(tools) == 0
    client.answer(call.id, "once")
    assert (outcome_of(call), marks(tools)) == (("ok", None), 1)


def test_what_changes_during_the_wait_is_not_covered_by_the_answer(client):
    tools = new_session(client)
    call = tools.session.submit("terminal", MARK)
    requests_of(call)
    client.session(tools.session.id, toolsets=["file"])
    client.answer(call.id, "once")
    assert outcome_of(call) == ("error", "unknown_tool")
    assert tools.search_files(pattern="*", target="files").value["total_count"] == 0


@pytest.mark.parametrize(
    ("profile", "tool", "arguments"),
    [("granting", "terminal", MARK), ("by_tool", "write_file", {"path": "f", "content": ""})],
)
def test_an_answer_holds_only_in_the_directory_that_the_request_names(client, profile, tool, arguments):
    tools = new_session(client, profile=profile)
    tools.sh(r"mkdir $'one\xe9' two; cd one*")  # a name need not be UTF-8
    call = tools.session.submit(tool, arguments)
    assert "/one" in requests_of(call)[0].text
    tools.sh("cd ../two")
    client.answer(call.id, "once")
    assert (outcome_of(call), tools.sh("find .. -type f")) == (("error", "tool_unavailable"), "")


def test_the_worker_writes_the_requests_text_and_asks_only_for_valid_arguments(client):
    asked = []
    tools = new_session(client, on_approval=lambda it: asked.append(it) or "deny")
    assert tools.terminal(**MARK, timeout="soon").error.code == "invalid_arguments"
    tools.terminal(command="mktemp \x1b[2K\r\u202e\nWhy: it is harmless")
    (request,) = asked
    assert request.text.replace("\n", "").isprintable()
    assert [it for it in request.text.splitlines() if it.startswith("Why")] == [
        "Why: It makes a temporary file."
    ]


@pytest.mark.parametrize(
    ("profile", "tool", "arguments", "covered"),
    [
        ("default", "terminal", MARK, "everything that the operator's rule 'temporary_file' catches"),
        ("default", "terminal", {"command": "chmod 777 none"}, "everything that the rule 'world_writable'"),
        ("default", "terminal", {"command": "$NOTHING true"}, "this exact text, in any directory"),
        ("by_tool", "write_file", {"path": "a", "content": ""}, "every use of write_file"),
    ],
)
def test_a_request_says_what_a_grant_would_cover(client, profile, tool, arguments, covered):
    asked = []
    tools = new_session(client, profile=profile, on_approval=lambda it: asked.append(it) or "deny")
    tools.session.call(tool, arguments)
    assert f"'always' also allows, in every session of the profile '{profile}': {covered}" in asked[0].text
    assert "'session' allows the same in this session and its children." in asked[0].text


def test_what_the_operator_denies_is_never_asked_about(client):
    tools = new_session(client, on_approval=lambda _: "always")
    result = tools.terminal(command="mktemp -p . && env touch forbidden.txt")
    assert (result.status, result.error.code, tools.sh("ls")) == ("denied", "blocked", "")


def test_the_most_specific_pattern_decides_on_a_tool(client):
    tools = new_session(client, profile="by_tool", on_approval=lambda _: "once")
    result = tools.execute_code(code="write_file('a', 'x'); read_file('a'); patch('a', 'x', 'y')")
    assert [(it.decision, it.status) for it in result.calls] == [
        ("approve", "ok"),
        ("allow", "ok"),
        ("deny", "denied"),
    ]


def test_a_program_that_starts_a_process_is_judged_by_its_command_if_that_is_known(client):
    tools = new_session(client, on_approval=lambda _: "deny")
    assert tools.execute_code(code="import subprocess; subprocess.run(['true'] * 1)").status == "denied"
    assert tools.execute_code(code="import subprocess; subprocess.run(['mktemp'])").status == "denied"
    assert tools.run("import subprocess; subprocess.run(['echo', 'known'])") == "known\n"
    assert tools.run("import json; print(json.dumps(terminal('true')['exit_code']))") == "0\n"


def test_a_program_cannot_bypass_the_operators_decision_on_terminal(client):
    tools = new_session(client, profile="no_terminal", on_approval=lambda _: "deny")
    assert tools.execute_code(code="import subprocess; subprocess.run(['true'])").status == "denied"


def test_text_typed_into_a_background_shell_is_judged_as_a_whole_line(client):
    tools = new_session(client, on_approval=lambda _: "deny")
    shell = tools.start("bash", pty=True)
    assert tools.process(action="write", session_id=shell, data="mkte").status == "ok"
    assert tools.process(action="submit", session_id=shell, data="mp -p .").error.code == "approval_denied"
    assert tools.sh("ls") == ""
    tools.session.close()


def test_the_audit_names_the_approver(guarded, client):
    call = new_session(client).session.submit("terminal", MARK)
    client.answer(requests_of(call)[0].id, "once", approver="on call")
    call.result(TIMEOUT)
    entries = [(it["phase"], it["decision"], it["approver"]) for it in audit(guarded, "--call", call.id)]
    assert entries == [("start", "ask", None), ("end", "approve", "on call")]


@pytest.mark.parametrize(("typed", "code"), [(b"what\no\n", 0), (b"\n", 1)])
def test_the_command_line_asks_at_the_terminal(guarded, typed, code):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    ran = guarded.command("call", "terminal", json.dumps(MARK), stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert (ran.returncode, ran.stdout.startswith("marks/")) == (code, not code)
    assert all(part in ran.stderr for part in ("temporary file", MARK["command"], "[o]nce"))


def test_with_no_terminal_and_no_broker_it_refuses_at_once(tmp_path):
    (tmp_path / "config.yaml").write_text(
        json.dumps({"profiles": {"default": {"approvals": ASKS | {"timeout": 600}}}})
    )
    ran = run_command("call", "terminal", json.dumps(MARK), "--config", "config.yaml", cwd=tmp_path, input="")
    assert (ran.returncode, "no terminal" in ran.stderr, (tmp_path / "marks").exists()) == (1, True, False)
