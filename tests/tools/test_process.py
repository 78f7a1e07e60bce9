import re

import pytest

from support.waiting import TIMEOUT, eventually


def act(tools, action, process, **arguments):
    return tools.process(action=action, session_id=process, **arguments).value


def printed(tools, process, text):
    eventually(lambda: text in act(tools, "poll", process)["output_preview"], f"the output {text!r}")


def test_a_background_command_is_listed_polled_and_killed(tools, sleeper):
    home = tools.sh("mkdir sub; export A=seen; pwd")
    started = tools.terminal(command=f"echo $A; {sleeper}", background=True, workdir="sub").value
    process = started["session_id"]
    assert re.fullmatch("proc_[0-9a-f]{12}", process)
    printed(tools, process, "seen")
    (listed,) = tools.process(action="list").value["processes"]
    assert (listed["session_id"], listed["pid"], listed["status"]) == (process, started["pid"], "running")
    assert listed["cwd"] == f"{home}/sub"
    assert act(tools, "kill", process)["status"] == "killed"
    polled = act(tools, "poll", process)
    assert (polled["status"], polled["exit_code"], polled["completion_reason"]) == ("exited", -15, "killed")
    assert act(tools, "kill", process)["status"] == "already_exited"


def test_a_kill_reaches_children_that_detach_or_ignore_it(tight, sleeper):
    process = tight.start(f"trap '' TERM; (setsid {sleeper} &); {sleeper} & wait")
    eventually(lambda: sleeper.count() == 2)
    assert act(tight, "kill", process)["status"] == "killed"
    assert sleeper.count() == 0


def test_a_kill_lets_a_process_clean_up(tools, sleeper):
    process = tools.start(f"trap 'echo tidy; exit' TERM; {sleeper} & echo up; wait")
    printed(tools, process, "up")
    assert "tidy" in act(tools, "kill", process)["output"]


def test_wait_returns_the_exit_or_reports_that_the_process_still_runs(tools):
    process = tools.start("echo a; until [ -e go ]; do sleep .02; done; echo b; exit 4")
    assert act(tools, "wait", process, timeout=1)["status"] == "timeout"
    tools.sh("touch go")
    ended = act(tools, "wait", process)
    assert (ended["status"], ended["exit_code"], ended["output"]) == ("exited", 4, "a\nb\n")


def test_cancelling_a_wait_leaves_the_process_running(tools, sleeper):
    process = tools.start(str(sleeper))
    result = tools.session.call("process", {"action": "wait", "session_id": process}, timeout=0.5)
    assert result.status == "timeout"
    assert act(tools, "poll", process)["status"] == "running"


@pytest.mark.parametrize("pty", [False, True])
def test_input_is_written_submitted_and_closed(tools, pty):
    process = tools.start("read x; echo got-$x; wc -c", pty=pty)
    assert act(tools, "write", process, data="é") == {"status": "ok", "bytes_written": 2}
    assert act(tools, "submit", process, data="7")["bytes_written"] == 2
    printed(tools, process, "got-é7")
    act(tools, "write", process, data="abc")
    assert act(tools, "close", process)["status"] == "ok"
    assert act(tools, "wait", process)["output"].endswith("3\n")
    late = act(tools, "write", process, data="x")
    assert (late["status"], bool(late["error"])) == ("already_exited", True)


def test_writing_to_a_process_that_does_not_read_never_blocks(tools, sleeper):
    process = tools.start(str(sleeper))
    assert act(tools, "write", process, data="x" * 1_000_000)["status"] == "ok"
    assert tools.sh("echo free") == "free"


def test_a_line_that_a_terminal_would_cut_is_refused(tools):
    process = tools.start("wc -c", pty=True)
    assert "4095 bytes" in act(tools, "submit", process, data="x" * 5000)["error"]


@pytest.mark.few_sites
def test_a_partial_log_is_marked_as_a_preview(tools):
    output = act(tools, "wait", tools.start("seq 3000"), timeout=0)["output"]
    assert (output.startswith("... [the log has more]"), output[-5:]) == (True, "3000\n")


@pytest.mark.few_sites
def test_the_log_is_paged(tools):
    process = tools.start("seq 500")
    act(tools, "wait", process)
    last = act(tools, "log", process, limit=2)
    assert (last["output"], last["total_lines"]) == ("499\n500", 500)
    assert act(tools, "log", process, offset=10, limit=2)["output"] == "11\n12"


@pytest.mark.few_sites
def test_a_long_log_keeps_its_end_and_its_line_numbers(tools):
    process = tools.start("seq 1000000")
    act(tools, "wait", process)
    log = act(tools, "log", process, offset=999_990, limit=1)
    assert (log["output"], log["total_lines"]) == ("999991", 1_000_000)
    assert "no longer kept" in tools.process(action="log", session_id=process, offset=1).notices[0]


@pytest.mark.own_environment
def test_another_sessions_process_cannot_be_reached(open_session, sleeper):
    owner, other = open_session(), open_session()
    process = owner.start(str(sleeper))
    for action in ("poll", "log", "wait", "kill", "write", "submit", "close"):
        result = other.process(action=action, session_id=process, data="x")
        assert (result.status, result.value["status"]) == ("error", "not_found")
    assert other.process(action="list").value == {"processes": []}
    assert act(owner, "poll", process)["status"] == "running"


@pytest.mark.few_sites
def test_an_action_without_an_id_is_refused(tools):
    assert "'session_id' is required" in tools.process(action="poll").error.message


@pytest.mark.own_environment
def test_patterns_and_completion_arrive_as_session_events(tools):
    command = (
        "printf 'on po'; sleep .1; echo 'rt [80]'; until [ -e go ]; do sleep .02; done; echo bye; exit 2"
    )
    arguments = {"background": True, "notify_on_complete": True, "watch_patterns": ["port [80]", "never"]}
    call = tools.session.submit("terminal", {"command": command, **arguments})
    process = call.result(TIMEOUT).value["session_id"]
    matched = next(tools.session.events(timeout=TIMEOUT))
    assert (matched.type, matched.pattern, matched.text) == ("process_matched", "port [80]", "on port [80]")
    tools.sh("touch go")
    following = tools.session.events(after=matched.cursor, timeout=TIMEOUT)
    exited = next(following)
    assert (exited.type, exited.exit_code, exited.process_id) == ("process_exited", 2, process)
    assert (exited.call_id, exited.text[-4:]) == (call.id, "bye\n")
    tools.session.close()
    assert list(following) == []


@pytest.mark.own_environment
@pytest.mark.few_sites
def test_the_number_of_running_processes_is_limited(tools, sleeper):
    for _ in range(64):
        tools.start(f"exec {sleeper}")
    assert tools.terminal(command="true", background=True).error.code == "limit_exceeded"
