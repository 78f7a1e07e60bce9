import json
import subprocess
from functools import partial

import pytest

from support.guarding import ASKS, audit, new_session, requests_of
from support.machine import COMMAND
from support.masks import untagged
from support.services import clean_environment
from support.sessions import outcome_of
from support.waiting import TIMEOUT, eventually

SECRET, TOKEN = "correct-horse-battery", "ghp_" + "a1" * 18
ENV = {"BANK_TOKEN": SECRET}
PROFILES = {"default": {"approvals": ASKS, "terminal": {"env_passthrough": ["BANK_TOKEN"]}}}


def test_every_call_has_a_start_and_an_end_nested_and_refused_ones_too(guarded, client):
    tools = new_session(client, disabled_toolsets=["terminal"])
    call = tools.session.submit("execute_code", {"code": "write_file('a', ''); terminal('ls')"})
    call.result(TIMEOUT)
    tools.session.call("no\nsuch", {}), tools.read_file()
    entries = audit(guarded, "--session", tools.session.id)
    assert [it["phase"] for it in entries].count("start") == 5
    ends = [it for it in entries if it["phase"] == "end"]
    assert [(it["parent_id"], it["summary"], it["decision"], it["code"]) for it in ends] == [
        (call.id, "a", "allow", None),
        (call.id, "ls", "deny", "unknown_tool"),
        (None, "write_file('a', ''); terminal('ls')", "allow", None),
        (None, None, "deny", "unknown_tool"),
        (None, None, "deny", "invalid_arguments"),
    ]
    assert all(it["worker"] and it["backend"] == "local" and it["duration"] is not None for it in ends)
    assert len(guarded.command("audit", "--session", tools.session.id).stdout.splitlines()) == 10
    filtered = audit(guarded, "--call", call.id, "--tool", "*_file", "--since", "1h")
    assert [it["id"] for it in filtered] == [f"{call.id}.1"] * 2
    assert audit(guarded, "--profile", "other") == []


def test_the_audit_can_be_followed(guarded, client):
    tools = new_session(client)
    tools.sh("echo before")
    argv = [*COMMAND, "audit", "--follow", "--json", "--status", "ok", "--session", tools.session.id]
    env = clean_environment(HERMES_TASKS_BROKER_URL=guarded.redis.url)
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["summary"] == "echo before"
            tools.sh("echo after")
            assert json.loads(follower.stdout.readline())["summary"] == "echo after"
        finally:
            follower.terminate()


@pytest.mark.usefixtures("short_leases")
def test_a_dead_workers_calls_get_end_entries_and_their_approval_requests_are_withdrawn(fleet):
    worker = fleet.worker(profiles={"default": {"approvals": ASKS, "terminal": {"reattach_seconds": 0.5}}})
    client = fleet.client()
    call = new_session(client).session.submit("execute_code", {"code": "terminal('mktemp -p .')"})
    requests_of(call)
    worker.process.kill()
    assert (outcome_of(call), client.approvals()) == (("lost", "worker_lost"), [])
    assert [it["id"] for it in audit(fleet, "--status", "lost")] == [f"{call.id}.1", call.id]


def test_secrets_are_masked_in_results_events_requests_and_the_audit(guarded, client):
    asked = []
    tools = new_session(client, on_approval=lambda it: asked.append(it) or "once")
    drip = "printf %s ${BANK_TOKEN:0:9}; sleep .2; echo ${BANK_TOKEN:9}"
    call = tools.session.submit("terminal", {"command": f"{drip}; echo {TOKEN}; mktemp -p . >/dev/null"})
    events = list(call.events(timeout=TIMEOUT))
    expected = "[redacted-secret:BANK_TOKEN]\n[redacted-secret:github_token]"
    output = call.result().value["output"]
    assert "".join(it.text for it in events if it.type == "output").strip() == output
    assert untagged(output) == expected
    tools.start(f"echo $BANK_TOKEN; echo {TOKEN}", notify_on_complete=True)
    exited = next(tools.session.events(timeout=TIMEOUT))
    assert untagged(exited.text).strip() == expected
    everything = str([events, asked, audit(guarded), guarded.command("calls").stdout, guarded.workers[0].log])
    assert not any(it in everything for it in (SECRET, TOKEN))


def test_a_mask_is_never_written_back_and_the_text_around_it_can_be_patched(client):
    tools = new_session(client)
    tools.sh('printf "key = $BANK_TOKEN\nport = 1\n" > settings')
    assert tools.terminal(command="echo '[redacted-secret:BANK_TOKEN]' > settings").error.code == "blocked"
    assert tools.patch(path="settings", old_string="port = 1", new_string="port = 2").status == "ok"
    assert tools.get("settings") == f"key = {SECRET}\nport = 2\n".encode()


def test_the_log_is_masked(fleet):
    worker = fleet.worker(profiles=PROFILES, env=ENV)
    worker.config.write_text(f"profiles: {{default: {{{SECRET}: 1}}}}")
    new_session(fleet.client()).sh("true")
    assert ("[redacted-secret:BANK_TOKEN]" in worker.log, SECRET in worker.log) == (True, False)


def test_the_file_tools_refuse_the_workers_own_files_and_other_workspaces(guarded, client):
    tools, other = new_session(client), new_session(client)
    other.put("private", "x")
    for path in (guarded.workers[0].config, guarded.folder / "state/id", f"{other.sh('pwd')}/private"):
        assert tools.read_file(path=str(path)).error.code == "blocked"


def test_half_a_secret_is_held_back_from_a_running_process_and_a_port_is_no_password(client):
    tools = new_session(client)
    url = "http://localhost:8080?email=a@example.org"
    process = tools.start(f"printf '{url} {SECRET[:-3]}'; sleep 600")
    poll = partial(tools.process, action="poll", session_id=process)
    assert eventually(lambda: poll().value["output_preview"], "its output") == f"{url} "
    tools.session.close()
