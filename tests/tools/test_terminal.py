import os

import psutil
import pytest

from support.waiting import eventually, output_until


def test_output_is_merged_and_trimmed_and_a_failing_command_is_ok(tools):
    result = tools.terminal(command="echo; echo out; echo err >&2; exit 3")
    assert (result.status, result.error) == ("ok", None)
    assert result.value == {"output": "out\nerr", "exit_code": 3, "error": None}


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("cat; read x; echo end", "end"),
        (r"printf 'a\377\376z'", "a\ufffd\ufffdz"),
        (r"printf 'a\r\nb\0c'", "a\r\nb\0c"),
        (r"printf '\033[1;31mred\033[0m \033]0;title\007plain'", "red plain"),
        ("cat <<'END'\n$HOME `id` \\n\nEND", "$HOME `id` \\n"),
        ("echo a # no newline after this comment", "a"),
        ("echo é語😀", "é語😀"),
        (r"printf ' M a\n+b\n \n'", " M a\n+b\n "),
        ("yes | head -n 1", "y"),
        ('echo "$# [$1]"', "0 []"),
        ("echo $PAGER $GIT_PAGER", "cat cat"),
        ("exec echo replaced", "replaced"),
        ("trap 'echo mine' EXIT; echo first", "first\nmine"),
    ],
)
def test_commands_behave_as_in_a_script(tools, command, output):
    assert tools.sh(command) == output


@pytest.mark.few_sites
def test_a_command_can_be_of_any_length(tools):
    assert tools.sh(f"x={'q' * 3_000_000}; echo ${{#x}}") == "3000000"


@pytest.mark.parametrize(("command", "code"), [("no-such-program", 127), ("echo 'open", 2), ("kill $$", -15)])
def test_exit_codes_are_the_shells(tools, command, code):
    assert tools.terminal(command=command).value["exit_code"] == code
    assert tools.sh("echo next") == "next"


@pytest.mark.few_sites
def test_a_harmless_exit_code_is_explained(tools):
    assert "match" in tools.terminal(command="echo a | grep b").value["exit_code_meaning"]
    assert "exit_code_meaning" not in tools.terminal(command="false && grep a b").value


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "; exit 7",
        "; set -e; false",
        "; trap 'true' EXIT",
        "; trap 'true' EXIT; exit",
        "; set -eu; trap : 0 ERR; false",
        "; trap - EXIT; exit",
    ],
)
@pytest.mark.few_sites
def test_directory_and_exports_persist_however_the_command_ends(tools, ending):
    tools.terminal(command=f"mkdir 'a b'; cd 'a b'; export A=$'x\\n\"$y\\\\ é'; B=plain{ending}")
    assert tools.sh('echo "${PWD##*/}|$A|$B"') == 'a b|x\n"$y\\ é|'


@pytest.mark.few_sites
def test_a_commands_own_exit_trap_sees_its_status(tools):
    result = tools.terminal(
        command="set -e; (trap 'echo sub' EXIT); trap 'echo got $?' EXIT; trap : INT; exit 3"
    )
    assert (result.value["output"], result.value["exit_code"]) == ("sub\ngot 3", 3)


@pytest.mark.few_sites
def test_state_that_could_not_be_kept_is_reported(tools):
    assert "not kept" in tools.terminal(command="export A=1; exec true").notices[0]


def test_output_that_is_still_on_its_way_through_a_child_is_waited_for(tools):
    assert tools.sh("exec > >(while read -r line; do /bin/echo $line; done); seq 100").split()[-1] == "100"


@pytest.mark.few_sites
def test_an_unset_variable_stays_unset(tools):
    tools.sh("export A=1")
    tools.sh("unset A")
    assert tools.sh('echo "[${A-gone}]"') == "[gone]"


@pytest.mark.few_sites
def test_shell_options_do_not_persist(tools):
    tools.terminal(command="set -euxo pipefail; export SHELLOPTS; false")
    assert tools.sh('false; echo "[$NOT_SET]"') == "[]"


def test_a_broken_path_or_a_huge_variable_does_not_end_the_session(tools):
    result = tools.terminal(command="export BIG=$(printf '%0200000d' 0) PATH=/nowhere")
    assert "BIG" in result.notices[0]
    assert tools.sh("echo ${#BIG} $PATH") == "0 /nowhere"


def test_concurrent_commands_do_not_undo_each_other(tools):
    slow = tools.session.submit(
        "terminal", {"command": "echo in; until [ -e go ]; do sleep .02; done; export A=1"}
    )
    output_until(slow, "in")
    tools.sh("export B=2; mkdir d; cd d")
    tools.sh("touch ../go")
    slow.result(30)
    assert tools.sh("echo $A $B ${PWD##*/}") == "1 2 d"


@pytest.mark.own_environment
def test_sessions_share_no_state(open_session):
    one, other = open_session(), open_session()
    one.sh("export MINE=1; mkdir d; cd d")
    assert other.sh('echo "[$MINE]"; ls') == "[]"


def test_workdir_applies_to_one_call(tools):
    home = tools.sh("mkdir -p 'é $(x)/sub'; pwd")
    assert tools.sh("pwd; cd sub", workdir="é $(x)") == f"{home}/é $(x)"
    assert tools.sh("pwd") == home


def test_a_missing_workdir_runs_nothing(tools):
    result = tools.terminal(command="touch ran", workdir="nowhere")
    assert (result.status, result.value["exit_code"]) == ("error", 126)
    assert "nowhere" in result.value["error"]
    assert tools.sh("ls") == ""


@pytest.mark.own_environment
def test_a_deleted_directory_falls_back_to_the_workspace_with_a_notice(tools):
    home = tools.sh("pwd; mkdir gone; cd gone; rmdir ../gone")
    result = tools.terminal(command="pwd")
    assert result.value["output"] == home
    assert "gone" in result.notices[0]
    assert result.notices[0] in result.text


def test_output_arrives_while_the_command_runs(tools):
    command = r"printf 'one \350'; until [ -e go ]; do sleep .02; done; printf '\252\236\033[0m two'"
    call = tools.session.submit("terminal", {"command": command})
    output_until(call, "one")
    tools.sh("touch go")
    events = list(call.events())
    assert (events[0].type, events[-1].type) == ("started", "finished")
    assert "".join(event.text for event in events[1:-1]) == events[-1].result.value["output"] == "one 語 two"


def test_a_timeout_kills_the_whole_tree_and_keeps_the_output(tools, sleeper):
    command = f"echo so far; (setsid {sleeper} &); nohup {sleeper} & trap '' TERM; {sleeper}"
    result = tools.terminal(command=command, timeout=1)
    assert (result.status, result.error.code, result.value["exit_code"]) == ("timeout", "timeout", 124)
    assert result.value["output"] == "so far\n[Command timed out after 1s]"
    assert sleeper.count() == 0


@pytest.mark.few_sites
def test_the_profile_sets_the_default_timeout(tight, sleeper):
    assert tight.terminal(command=str(sleeper)).value["exit_code"] == 124


@pytest.mark.few_sites
def test_a_timeout_over_the_maximum_is_refused(tools):
    result = tools.terminal(command="true", timeout=601)
    assert result.error.code == "invalid_arguments"
    assert "600" in result.error.message


@pytest.mark.own_environment
def test_a_leftover_child_neither_blocks_the_call_nor_outlives_the_session(tools, sleeper):
    result = tools.terminal(command=f"{sleeper} & echo started")
    assert (result.value["output"], "left a process" in result.notices[0]) == ("started", True)
    eventually(sleeper.count)
    tools.session.close()
    assert sleeper.count() == 0


@pytest.mark.few_sites
def test_long_output_keeps_both_ends(tight):
    result = tight.terminal(command="seq 100000")
    head, marker, tail = result.value["output"].split("\n\n")
    assert (head[:4], len(head), len(tail), tail[-6:]) == ("1\n2\n", 399, 599, "100000")
    assert "TRUNCATED" in marker
    assert result.notices


@pytest.mark.few_sites
def test_redrawn_progress_leaves_its_last_frame_and_pushes_nothing_out(tight):
    frames = r"printf 'part %d ................\r' $(seq 20000); echo done"
    command = f"echo first; {frames}; echo warning >&2; {frames}"
    expected = "first\ndone\nwarning\ndone"
    job = tight.start(command)
    eventually(lambda: tight.process(action="poll", session_id=job).value["status"] == "exited")
    assert tight.process(action="log", session_id=job).value["output"] == expected
    assert tight.sh(command, timeout=30) == expected
    assert tight.run(r"for n in range(20000): print(f'{n}\n\x1b[A', end='')") == "19999"


@pytest.mark.parametrize(
    ("content", "command", "output", "has_notice"),
    [
        ("id,name\r1,ann\r2,bob\r", "cat f", "id,name\r1,ann\r2,bob\r", False),
        ("a\r\nb\nc\rd\r\n", "cd . && grep --color=always '^[a-c]' f | head", "a\r\nb\nc\rd\r", False),
        ("\n\n  x\n", "sed -n 1,3p f", "\n\n  x", False),
        ("10%\r50%\r100%\n", "tail f", "100%", True),
        ("10%\r50%\r100%\n", 'echo "$(<f)" | tail', "100%", False),
        ("epoch 1\r" * 30 + "done\n", "cat f", "done", True),
        ("working\rdone\n", 'echo "$(<f)"', "done", True),
    ],
)
@pytest.mark.few_sites
def test_a_files_text_is_not_mistaken_for_a_progress_bar(tools, content, command, output, has_notice):
    tools.put("f", content)
    result = tools.terminal(command=command)
    assert (result.value["output"], bool(result.notices)) == (output, has_notice)


@pytest.mark.few_sites
def test_a_diff_of_any_line_endings_can_be_applied_back(tools):
    tools.put("f", "a\r\nb\nc\rd\r\n\r\n")
    tools.sh("git init -q && git add f && sed -i s/b/B/ f")
    tools.put("change", tools.sh("git diff") + "\n")
    tools.sh("git checkout f && git apply change")
    assert tools.get("f") == b"a\r\nB\nc\rd\r\n\r\n"


@pytest.mark.few_sites
def test_a_program_gets_a_commands_output_as_written_and_can_print_it(tools):
    tools.put("f", "\n1%\r2%\b\n\n")
    code = "print(repr(terminal('dd status=none if=f')['output'])); print('ann\\rbob')"
    assert tools.run(code) == repr("\n1%\r2%\b\n") + "\nann\rbob\n"


@pytest.mark.few_sites
def test_endless_output_costs_bounded_memory(tools, shared_fleet):
    worker, redis = psutil.Process(shared_fleet.workers[0].process.pid), shared_fleet.redis.admin
    before = worker.memory_info().rss, redis.info("memory")["used_memory"]
    call = tools.session.submit("terminal", {"command": "yes | head -c 500000000; echo end"})
    events = list(call.events())
    assert events[-1].result.value["output"].endswith("y\nend")
    assert sum(len(event.text) for event in events if event.type == "output") == 1024 * 1024
    assert [event.type for event in events].count("progress") == 1
    assert worker.memory_info().rss - before[0] < 30e6
    assert redis.info("memory")["used_memory"] - before[1] < 10e6
    guest_peak = tools.sh("grep VmHWM /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/status")
    assert int(guest_peak.split()[1]) < 60_000


def test_a_foreground_command_can_have_a_terminal(tools):
    probe = "test -t 0 && test -t 1 && echo terminal > /dev/tty || echo pipe; cat; cat; export T=1"
    assert tools.sh(probe, pty=True) == "terminal"
    assert tools.sh(probe) == "pipe"


def test_only_allowed_variables_reach_a_command(tools, shared_fleet):
    seen = tools.sh("env; for p in $$ $PPID; do cat /proc/$p/cmdline /proc/$p/environ; done; true")
    assert "PASSED_ON=yes" in seen
    for secret in ("s3cret", "redis://", shared_fleet.redis.password):
        assert secret not in seen


def test_a_command_inherits_no_descriptor_of_the_guests(tools):
    assert "socket" not in tools.sh("ls -l /proc/self/fd")


def test_a_command_that_kills_its_subreaper_ends_only_itself(tools, sleeper):
    tools.sh("export KEPT=1")
    result = tools.terminal(command=f"setsid {sleeper} & kill -9 $PPID; wait")
    assert result.value["exit_code"] == -9
    assert (sleeper.count(), tools.sh("echo $KEPT")) == (0, "1")


@pytest.mark.own_environment
@pytest.mark.few_sites
def test_the_guest_leaks_nothing_over_many_calls(tools):
    count = (
        "g=$(cut -d' ' -f4 /proc/$PPID/stat); grep FDSize /proc/$g/status; wc -w < /proc/$g/task/$g/children"
    )
    tools.run("pass")
    before = tools.sh(count)
    for _ in range(40):
        tools.sh("true", pty=True)
        tools.run("terminal('true'); search_files('x'); read_file('none')")
    assert tools.sh(count) == before


@pytest.mark.own_environment
def test_info_describes_the_environment(tools, site):
    cwd = tools.sh("mkdir d; cd d; pwd")
    info = tools.session.info()
    assert (info["backend"], info["cwd"], info["os"]) == (site.terminal["backend"], cwd, os.uname().sysname)
    assert info["python"].startswith("3.")
