"""Scenarios with shell commands. `testbed.py` explains their form."""

import random

from recovery.testbed import SECRET, live_output, starts_last
from support.masks import untagged
from support.sessions import keep_busy, outcome_of
from support.terminals import PseudoTerminal
from support.waiting import TIMEOUT, eventually, output_until


def numbers(first, last):
    return "".join(f"{it}\n" for it in range(first, last + 1))


def output_is_whole_and_masked(stage):
    """The fault comes in the middle of a secret, and the recovery in the middle of a character."""
    tools = stage.child()
    command = f"""
        echo x >> runs; seq 1 500; printf 'é %s' "${{MY_TOKEN:0:12}}"; touch before
        read < {stage.cue("gap")}; echo "${{MY_TOKEN:12}}"; seq 501 1000; printf '\\xc3'; touch during
        read < {stage.cue("end")}; printf '\\xa9\\n'; seq 1001 1500; export KEPT=yes; (exit 7)"""
    call = tools.session.submit("terminal", {"command": command})
    output_until(call, "500\né")
    stage.wait_for("before")
    yield
    stage.give("gap")
    stage.wait_for("during")
    yield
    output_until(call, "1000\n")  # while it is still running
    stage.give("end")
    result = stage.finish(call)
    expected = f"{numbers(1, 500)}é [redacted-secret:MY_TOKEN]\n{numbers(501, 1000)}é\n{numbers(1001, 1500)}"
    assert (result.status, result.value["exit_code"], len(result.notices)) == ("ok", 7, 1)  # about masks
    assert untagged(result.value["output"]) + "\n" == untagged(live_output(call)) == expected
    assert SECRET[:12] not in str(list(call.events()))
    assert (stage.count_runs(), tools.sh("echo $KEPT")) == (1, "yes")


@starts_last
def output_that_flows_during_the_fault_is_whole(stage):
    pause = f"read -t .02 <> {stage.cue('never')}"  # `sleep` would start a process each time
    command = f"until [ -e stop ]; do echo $((++N)); {pause}; done; echo $N > last"
    call = stage.child().session.submit("terminal", {"command": command})
    output_until(call, "3\n")
    yield
    yield
    (stage.folder / "stop").touch()
    result = stage.finish(call)
    expected = numbers(1, int((stage.folder / "last").read_text()))
    assert result.value["output"] + "\n" == live_output(call) == expected


def a_command_ends_in_the_gap(stage):
    command = f"echo x >> runs; echo before; read < {stage.cue('gap')}; echo after; touch ended; exit 3"
    call = stage.child().session.submit("terminal", {"command": command})
    output_until(call, "before")
    yield
    stage.give("gap")
    stage.wait_for("ended")
    yield
    result = call.result(TIMEOUT)
    assert (result.status, result.value["exit_code"], result.value["output"]) == ("ok", 3, "before\nafter")
    assert (live_output(call), stage.count_runs()) == ("before\nafter\n", 1)


@starts_last
def the_guest_enforces_a_deadline(stage):
    call = stage.child().session.submit("terminal", {"command": f"echo in; {stage.sleeper}", "timeout": 2})
    output_until(call, "in")
    yield
    eventually(lambda: not stage.sleeper.count(), "the guest to kill the command")
    yield
    result = call.result(TIMEOUT)
    assert (result.status, result.value["exit_code"], result.value["output"][:2]) == ("timeout", 124, "in")


def a_cancel_in_the_gap_takes_effect(stage):
    call = keep_busy(stage.child().session, f"setsid {stage.sleeper} & {stage.sleeper}")
    yield
    assert call.cancel()
    yield
    result = call.result(TIMEOUT)
    assert (result.status, result.error.details["reason"]) == ("cancelled", "requested")
    assert (result.value["output"][:2], stage.sleeper.count()) == ("in", 0)


def _close_in_the_gap(stage, tools):
    tools.start(str(stage.sleeper))
    call = keep_busy(tools.session, stage.sleeper)
    yield
    closed = stage.in_background(tools.session.close)
    ended = stage.in_background(lambda: (call.result(3 * TIMEOUT), stage.sleeper.count()))
    yield
    closed.result(2 * TIMEOUT)
    assert outcome_of(call) == ("cancelled", "cancelled")
    assert ended.result(TIMEOUT)[1] <= 1, "The call was reported as cancelled while its command ran."
    eventually(lambda: not stage.sleeper.count(), "its command and its background process to be killed")


def closing_a_child_in_the_gap_takes_effect(stage):
    yield from _close_in_the_gap(stage, stage.child())


def closing_a_root_in_the_gap_takes_effect(stage):
    yield from _close_in_the_gap(stage, stage.root())


def the_shell_and_background_processes_are_kept(stage):
    tools = stage.child()
    tools.sh("export A=1")
    running = tools.start(f"echo logged; {stage.sleeper}")
    ending = tools.start(f"read < {stage.cue('gap')}; touch ended; exit 5", notify_on_complete=True)
    yield
    stage.give("gap")
    stage.wait_for("ended")
    yield
    result = tools.terminal(command="echo $A ${PWD##*/}")
    assert (result.value["output"], result.notices) == (f"1 {stage.name}", [])
    polled = tools.process(action="poll", session_id=running).value
    assert (polled["status"], polled["output_preview"], stage.sleeper.count()) == ("running", "logged\n", 1)
    exited = next(it for it in tools.session.events(timeout=TIMEOUT) if it.type == "process_exited")
    assert (exited.process_id, exited.exit_code) == (ending, 5)


def a_call_that_is_made_in_the_gap_runs_once_or_is_refused(stage):
    tools = stage.child()
    yield
    call = tools.session.submit("terminal", {"command": "echo x >> runs"})
    yield
    # A new call waits only briefly for a worker or a connection.
    refusals = [("no_worker", 0), ("backend_unavailable", 0)] if stage.testbed.has_gap else []
    assert (outcome_of(call)[1], stage.count_runs()) in [(None, 1), *refusals]


def exec_returns_exact_bytes(stage):
    """The input is larger than a channel's window, so that some of it is still with the client."""
    session, data = stage.child().session, random.Random(0).randbytes(10 << 20)
    command = f"echo x >> runs; head -c 65536; touch before; read < {stage.cue('end')}; cat; echo err >&2"
    done = stage.in_background(lambda: session.exec(command, stdin=data))
    stage.wait_for("before")
    yield
    stage.give("end")
    yield
    result = done.result(TIMEOUT)
    is_whole = result.stdout == data
    assert (result.exit_code, is_whole, result.stderr, stage.count_runs()) == (0, True, b"err\n", 1)


def without_reattach_seconds_the_call_is_lost(stage):
    tools = stage.child("no-recovery")
    tools.sh("export A=1")
    call = keep_busy(tools.session, f"echo x >> runs; {stage.sleeper}")
    eventually(stage.sleeper.count)
    yield
    yield
    assert (call.result(TIMEOUT).status, stage.count_runs()) == ("lost", 1)
    eventually(lambda: not stage.sleeper.count(), "its command to be killed")
    assert tools.sh("echo $A") == "1"


def a_successor_with_other_settings_ends_the_call_first(stage):
    """The successor needs a new environment for the profile, and its rules would block the command."""
    tools = stage.root("changing")
    command = f"echo in; read < {stage.cue('end')}; echo forbidden ${{#MY_TOKEN}} $MY_TOKEN"
    command = f": {SECRET}; {command}"
    call = tools.session.submit("terminal", {"command": command})
    output_until(call, "in")
    yield
    yield
    result = tools.terminal(command="echo ${#MY_TOKEN}")
    assert (result.value["output"], "settings" in result.notices[0]) == ("0", True)
    stage.give("end")
    output = stage.finish(call).value["output"]
    assert untagged(output) == f"in\nforbidden {len(SECRET)} [redacted-secret:MY_TOKEN]"
    assert [SECRET in it["summary"] for it in stage.testbed.audit(call)] == [False, False]


def a_persons_shell_loses_no_output_and_no_key(stage):
    with PseudoTerminal(stage.testbed.fleet, stage.root().session.id) as terminal:
        terminal.prompt()
        terminal.type(f"stty -echo; OWN=kept; seq 100; read < {stage.cue('gap')}; seq 101 50000\r")
        terminal.expect("\n100\n")
        yield
        stage.give("gap")
        terminal.resize(44, 88)
        terminal.type("echo x >> runs\r")
        yield
        assert terminal.expect(r"(?s)\A.*\n50000\n")[0] == numbers(101, 50000)
        assert terminal.run("echo $OWN; stty size") == "kept\n44 88"
        terminal.type("exit 5\r")
        assert (terminal.wait(), stage.count_runs()) == (5, 1)
