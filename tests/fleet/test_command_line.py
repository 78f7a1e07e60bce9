"""The `run`, `call`, `status`, `calls`, `logs` and `cancel` commands."""

import json
import signal
import subprocess

import pytest

from support.machine import COMMAND, free_port
from support.services import clean_environment, run_command
from support.waiting import TIMEOUT, eventually, output_until


@pytest.fixture
def fleet(module_fleet):
    return module_fleet


@pytest.mark.usefixtures("no_process_is_left")
def test_run_without_a_broker_works_in_the_current_folder(tmp_path):
    program = (
        "\ufeffimport sys\r\nprint(read_file('data')['text'])\r\nprint('aside', file=sys.stderr)\r\nexit(3)"
    )
    (tmp_path / "p.py").write_bytes(program.encode())
    (tmp_path / "data").write_text("é")
    ran = run_command("run", "p.py", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (3, "é\n")
    assert all(part in ran.stderr for part in ("[1] read_file data", "[1] ok", "aside"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "p.py"]


def test_a_program_is_read_as_python_reads_it(fleet, tmp_path):
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\nprint('\xe9')")
    assert fleet.command("run", tmp_path / "latin.py").stdout == "é\n"
    assert fleet.command("run", "-", input="print(1)").stdout == "1\n"
    (tmp_path / "wide.py").write_text("print(1)", encoding="utf-16")
    refused = fleet.command("run", tmp_path / "wide.py")
    assert (refused.returncode, "UTF-8" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "code", "stdout", "stderr"),
    [
        (["terminal", '{"command": "echo out; exit 7"}'], 7, "out\n", ""),
        (["terminal", '{"command": "kill $$"}'], 143, "", ""),
        (["terminal", '{"command": "sleep 60"}', "--timeout", "0.5"], 124, "", "time"),
        (["process", '{"action": "list"}'], 0, '{\n  "processes": []\n}\n', ""),
        (["read_file", '{"path": "none"}'], 1, "", "not found"),
        (["terminal", "{command: ls}"], 1, "", "not JSON"),
        (["terminal", "{}", "--profile", "file"], 2, "", "Did you mean 'files'"),
    ],
)
def test_call_exits_as_a_script_would_want(fleet, arguments, code, stdout, stderr):
    ran = fleet.command("call", *arguments)
    assert (ran.returncode, ran.stdout) == (code, stdout)
    assert stderr in ran.stderr
    assert "Traceback" not in ran.stderr


def test_a_named_session_lasts_and_json_is_the_whole_result(fleet):
    fleet.command("call", "terminal", "-", "--session", "kept", input='\ufeff{"command": "export A=1"}\r\n')
    ran = fleet.command("call", "terminal", '{"command": "echo $A"}', "--session", "kept", "--json")
    result = json.loads(ran.stdout)
    assert (result["status"], result["value"]["output"], result["worker"]) == ("ok", "1", "only")
    assert fleet.client().get_call(result["id"]).result().text == result["text"]


def test_output_past_the_live_limit_ends_with_its_true_end(fleet):
    ran = fleet.command("call", "terminal", '{"command": "seq 1000000"}')
    assert (ran.stdout[:4], ran.stdout[-8:], "1 MiB" in ran.stderr) == ("1\n2\n", "1000000\n", True)


@pytest.mark.parametrize(
    ("embedded", "signum"), [(True, signal.SIGINT), (False, signal.SIGINT), (False, signal.SIGTERM)]
)
def test_ctrl_c_cancels_the_call(fleet, sleeper, tmp_path, embedded, signum):
    argv = [*COMMAND, "call", "terminal", json.dumps({"command": f"echo up; {sleeper}"})]
    argv += [] if embedded else ["--broker", fleet.redis.url]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=clean_environment(), cwd=tmp_path) as process:
        assert process.stdout.readline() == b"up\n"
        eventually(sleeper.count)
        process.send_signal(signum)
        assert (process.wait(TIMEOUT), sleeper.count()) == (130, 0)


def test_an_operator_sees_follows_and_cancels_a_call(fleet, sleeper):
    session = fleet.client().session("\x1b[31mred")
    call = session.submit("terminal", {"command": f"echo up; {sleeper}"})
    output_until(call, "up")
    status = json.loads(fleet.command("status", "--json").stdout)
    assert [(it["name"], it["alive"], it["running"]) for it in status["workers"]] == [("only", True, 1)]
    assert {"name": "hermes.default.local", "length": 0} in status["queues"]
    assert (status["environments"][-1]["worker"], status["approvals"]) == ("only", [])
    newest = json.loads(fleet.command("calls", "--json").stdout)[0]
    assert (newest["id"], newest["tool"], newest["status"]) == (call.id, "terminal", "running")
    for table in (fleet.command("status").stdout, fleet.command("calls").stdout):
        assert ("only" in table, "\\x1b[31mred" in table) == (True, True)
    assert (fleet.command("cancel", call.id).stdout, sleeper.count()) == (f"{call.id}: cancelled\n", 0)
    assert fleet.command("logs", call.id).stdout == "up\n"
    events = map(json.loads, fleet.command("logs", call.id, "--json").stdout.splitlines())
    assert [event["type"] for event in events] == ["started", "output", "finished"]


@pytest.mark.parametrize("command", [["status"], ["worker"], ["call", "terminal"], ["logs", "x"]], ids=str)
def test_a_broker_that_is_down_is_one_line_and_125(tmp_path, command):
    env = clean_environment(HERMES_TASKS_STATE_DIR=str(tmp_path))
    ran = run_command(*command, "--broker", f"redis://127.0.0.1:{free_port()}", env=env)
    assert (ran.returncode, ran.stderr.count("\n"), "unavailable" in ran.stderr) == (125, 1, True)


def test_the_help_imports_nothing_heavy():
    ran = run_command("--help", env=clean_environment(PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert imported & {"click", "celery", "kombu", "docker", "paramiko"} == {"click"}


def test_misuse_is_explained_and_exits_with_2(fleet, tmp_path):
    (tmp_path / "c.yaml").write_text("profiles: {default: {terminal: {bakend: local}}}")
    (tmp_path / "p.yaml").write_text("profiles: [defalt]")
    for ran, cause in [
        (run_command("status"), "HERMES_TASKS_BROKER_URL"),
        (fleet.command("cancel", "none"), "no call 'none'"),
        (fleet.command("worker", "--config", tmp_path / "c.yaml"), "c.yaml: unknown key"),
        (fleet.command("worker", "--pool", tmp_path / "p.yaml", "--state-dir", tmp_path), "'default'?"),
        (fleet.command("worker", "--name", "only", "--state-dir", fleet.folder / "state"), "already running"),
    ]:
        assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr
