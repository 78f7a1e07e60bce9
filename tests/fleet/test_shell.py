"""`hermes-tasks shell`. tests/tools/test_user_shell.py checks the terminal itself, on every backend."""

import os
import signal
from contextlib import closing

import pytest

from hermes_tasks.cli.local_terminal import EscapeFilter
from support.guarding import ASKS, MARK, audit, new_session, requests_of
from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools, outcome_of
from support.terminals import PseudoTerminal
from support.waiting import eventually

PROFILES = {
    "default": {"approvals": ASKS | {"deny": ["echo forbidden*"]}},
    "brief": {"terminal": {"timeout": 1, "lifetime_seconds": 1}},
    "asking": {"approvals": {"tools": {"terminal": "ask"}}},
    "closed": {"approvals": {"deny": ["bash -i"]}},
}


@pytest.fixture(scope="module")
def shells():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(profiles=PROFILES)
        yield fleet


@pytest.fixture
def client(shells):
    with shells.client() as client:
        yield client


def test_a_shell_is_audited_without_its_keys_and_leaves_the_session_as_it_was(shells, client):
    session = client.session("a $(touch made) \x1b", toolsets=["terminal"], env={"OWN": "1"})
    tools, redis = Tools(session), shells.redis.admin
    tools.sh("mkdir gone; cd gone; rmdir ../gone; export HOME=$OLDPWD")
    key = f"hermes:session:{session._core.record.key}"
    record = redis.hgetall(key)
    with PseudoTerminal(shells, session.id, TERM="unheard-of") as terminal:
        terminal.expect(r"\[a \$\(touch made\) \\x1b\] ")
        assert terminal.run("echo $OWN $TERM hunter2") == "1 xterm-256color hunter2"
        listed = tools.terminal(command="ls -A")
        assert (listed.value["output"], "is gone" in listed.notices[0]) == ("", True)
        asking = session.submit("terminal", MARK)
        requests_of(asking)
        assert terminal.run("sleep .2; echo mine") == "mine"  # the agent's request takes no keys
        asking.cancel()
        terminal.type("\x04")
        assert terminal.wait() == 0
    start, end = audit(shells, "--tool", "session.shell", "--session", session.id)
    assert (start["summary"].partition("@")[0], start["decision"], end["status"]) == ("me", "allow", "ok")
    assert end["duration"] > 0.2
    assert not any(b"hunter2" in it.read_bytes() for it in shells.folder.rglob("*") if it.is_file())
    assert (tools.sh("ls -A"), redis.hgetall(key)) == ("", record)


def test_without_a_terminal_standard_input_is_a_script_that_the_guard_judges(shells, client):
    tools = new_session(client)
    tools.sh("greet() { echo hello; }")

    def run(script):
        ran = shells.command("shell", "--session", tools.session.id, input=script)
        return ran.returncode, ran.stdout, ran.stderr

    numbers = "".join(f"{it}\n" for it in range(1, 500_001))
    assert run("greet; cat; echo oops >&2\nseq 500000; kill $$\n") == (143, f"hello\n{numbers}", "oops\n")
    code, output, errors = run("touch ran\necho forbidden\n")
    assert (code, output, "blocked" in errors, tools.sh("ls")) == (1, "", True, "")
    closed = shells.command("shell", "--session", tools.session.id, preexec_fn=lambda: os.close(0))
    assert (run("")[0], closed.returncode, "must be open" in closed.stderr) == (2, 2, True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"plan_mode": True}, "plan mode"),
        ({"toolsets": ["file"]}, "terminal"),
        ({"profile": "closed"}, "blocked"),
    ],
)
def test_a_shell_is_refused_where_the_terminal_tool_would_be(shells, client, options, reason):
    session = new_session(client, **options).session
    with PseudoTerminal(shells, session.id, "--profile", session.profile) as terminal:
        assert (terminal.wait(), reason in terminal.unread) == (1, True), terminal.unread


def test_a_mistyped_id_creates_no_session(shells):
    before = set(shells.keys("session:*"))
    with PseudoTerminal(shells, "mistyped") as terminal:
        assert (terminal.wait(), "no open session 'mistyped'" in terminal.unread) == (2, True)
    assert set(shells.keys("session:*")) <= before


def test_an_approval_is_asked_for_at_the_terminal_and_closing_the_session_ends_the_shell(shells, client):
    session = new_session(client, profile="asking").session
    with PseudoTerminal(shells, session.id, "--profile", "asking") as terminal:
        terminal.expect(r"Allow it \[o\]nce")
        terminal.type("o\r")
        terminal.prompt()
        session.close()
        assert (terminal.wait(), "session was closed" in terminal.unread) == (130, True), terminal.unread


def test_an_idle_shell_outlasts_the_timeouts_and_leaves_the_agent_its_notice(shells, client):
    tools, other = new_session(client, profile="brief"), new_session(client, profile="brief")

    def has_environment(it):
        return it.session.id in [row["session"] for row in shells.environments()]

    beat = shells.beat(sweep_interval=0.2)
    tools.sh("export KEPT=1")
    eventually(lambda: not has_environment(tools), "the first environment to expire")
    with PseudoTerminal(shells, tools.session.id, "--profile", "brief") as terminal:
        terminal.prompt()
        other.sh("true")
        eventually(lambda: not has_environment(other), "a younger environment to expire")
        assert terminal.run("echo $KEPT") == "1"
        assert "expired while idle" in tools.terminal(command="true").notices[0]
    beat.stop()


@pytest.mark.parametrize("ending", ["~.", signal.SIGTERM, signal.SIGKILL])
def test_a_client_that_goes_away_hangs_up_on_the_shell(shells, client, sleeper, ending):
    tools = new_session(client)
    with PseudoTerminal(shells, tools.session.id) as terminal:
        terminal.prompt()
        terminal.type(f"nohup setsid {sleeper} & bash -c 'trap \"touch saved\" HUP; {sleeper} & wait'\r")
        eventually(lambda: sleeper.count() == 2, "the commands to start")
        call = client.get_call(audit(shells, "--session", tools.session.id)[0]["id"])
        if ending == "~.":
            terminal.type(ending)
        else:
            terminal.process.send_signal(ending)
        if ending != signal.SIGKILL:
            assert (terminal.wait(), "\x1b[?25h" in terminal.unread) == (130, True)
        assert outcome_of(call)[0] == ("error" if ending == signal.SIGKILL else "cancelled")
    assert (sleeper.count(), tools.sh("ls saved")) == (0, "saved")


def test_only_a_tilde_at_the_start_of_a_line_is_an_escape():
    escapes = EscapeFilter()
    passed = [escapes.filter(it) for it in (b"~/a ~.\r~", b"~.\r", b"~", b"\r")]
    assert (passed, escapes.is_disconnected) == ([b"~/a ~.\r", b"~.\r", b"", b"~\r"], False)
    assert (escapes.filter(b"~.more"), escapes.is_disconnected) == (b"", True)
