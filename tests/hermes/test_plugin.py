"""The real Hermes Agent, in a process and an environment of its own. Only the model is a stand-in."""

import json
import socket
import subprocess

import pytest

from support.guarding import MARK, audit
from support.machine import guest_of
from support.storage import noise
from support.waiting import eventually

pytestmark = pytest.mark.xdist_group(__name__)
CALLS = {
    "terminal": {"command": "touch ran"},
    "process": {"action": "list"},
    "read_file": {"path": "notes"},
    "write_file": {"path": "ran", "content": ""},
    "patch": {"path": "notes", "old_string": "host", "new_string": "changed"},
    "search_files": {"pattern": "host"},
    "execute_code": {"code": "open('ran', 'w')"},
}


def assert_all_refused(hermes, reason):
    (hermes.home.folder / "notes").write_text("host")
    for tool, arguments in CALLS.items():
        assert reason in hermes.call("refused", tool, arguments)["error"]
    assert not (hermes.home.folder / "ran").exists()
    assert (hermes.home.folder / "notes").read_text() == "host"


def as_profile(hermes, name, variables, expression):
    """Run code under a Hermes profile, as a gateway that serves several profiles does."""
    home = hermes.home.hermes / "profiles" / name
    hermes.home.write(home, variables)
    return hermes(f"""
        import contextvars, hermes_constants
        scope = contextvars.copy_context()
        scope.run(hermes_constants.set_hermes_home_override, {str(home)!r})
        scope.run(lambda: {expression})
    """)


def test_the_plugin_installs_beside_hermes_and_loads_no_worker_code(hermes, chat):
    subprocess.run([hermes.home.bin / "pip", "check"], check=True, env=hermes.home.env)
    hermes.run(chat, "print(1)")
    modules = hermes("list(sys.modules)")
    assert not {"mcp", "celery", "hermes_tasks.worker", "hermes_tasks.tools"}.intersection(modules)


def test_a_whole_turn_and_its_sub_agent_work_on_the_fleet(hermes, workers, model, chat, sleeper):
    append = ("terminal", {"command": "echo x >> runs; wc -l < runs"})
    program = "print(tool_call('whose', {'context': 1}), read_file('a.txt')['text'])"
    model.scripts["Begin."] = [
        [("write_file", {"path": "a.txt", "content": "old\n"})],
        [("patch", {"path": "a.txt", "old_string": "old", "new_string": "new"})],
        [("read_file", {"path": "a.txt"}), ("search_files", {"pattern": "new"})],
        [append],
        [append],
        [("execute_code", {"code": program})],
        [("terminal", {"command": "export WHO=parent"})],
        [("delegate_task", {"goal": "Help."})],
        "Done.",
    ]
    model.scripts["Help."] = [
        [("terminal", {"command": "cat a.txt; echo $WHO; echo helped > b.txt"})],
        [("terminal", {"command": f"{sleeper}", "background": True})],
        "Helped.",
    ]
    hermes("add_tool('whose', 'office', lambda given, session_id, **_: json.dumps([given, session_id]))")
    toolsets = ["terminal", "file", "code_execution", "delegation", "office"]
    assert hermes(f"turn({model.url!r}, {chat!r}, {toolsets})") == "Done."

    _, _, read, found, first, second, ran, *_ = map(json.loads, model.results("Begin."))
    assert (read["content"].strip(), found["total_count"]) == ("1|new", 1)
    assert (first["output"], second["output"]) == ("1", "2")
    assert ran["output"].strip() == f"{[{'context': 1}, chat]} new"
    told = {it["function"]["name"]: it["function"]["description"] for it in model.requests["Begin."]["tools"]}
    assert "on a worker" in told["terminal"]
    assert "tool_call(name" in told["execute_code"]

    eventually(lambda: "Help." in model.requests and len(model.results("Help.")) == 2, "the sub-agent")
    shown, started = map(json.loads, model.results("Help."))
    assert (shown["output"], started["exit_code"]) == ("new", 0)
    eventually(lambda: not sleeper.count(), "the sub-agent's process to end with it")
    assert workers.client().session(chat).call("read_file", {"path": "b.txt"}).status == "ok"
    assert hermes.sh(chat, "echo $WHO") == "parent"
    assert not list(hermes.home.folder.glob("*.txt"))
    assert not (hermes.home.folder / "attempts").exists()


def test_nothing_runs_without_the_override(new_home, start_gateway, workers):
    home = new_home({"BROKER_URL": workers.redis.url}, plugins={"enabled": ["hermes-tasks"]})
    assert_all_refused(start_gateway(home), "allow_tool_override")


def test_nothing_runs_when_a_dependency_is_broken(new_home, start_gateway, workers):
    home = new_home({"BROKER_URL": workers.redis.url})
    (home.folder / "redis.py").write_text("raise ImportError('half installed')")
    home.env["PYTHONPATH"] += f":{home.folder}"
    assert_all_refused(start_gateway(home), "half installed")


def test_nothing_runs_without_a_broker_or_with_a_replaced_handler(new_home, start_gateway):
    hermes = start_gateway(new_home({}))
    assert_all_refused(hermes, "HERMES_TASKS_BROKER_URL")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        hermes.home.write(hermes.home.hermes, {"BROKER_URL": f"redis://:secret@127.0.0.1:{port}/0"})
        assert_all_refused(hermes, str(port))
        assert "secret" not in str(hermes.call("refused", "process", CALLS["process"]))
    hermes("import importlib\nimportlib.reload(terminal_tool)")
    assert "has taken" in hermes.call("refused", "terminal", CALLS["terminal"])["error"]
    assert not (hermes.home.folder / "ran").exists()


def test_a_hermes_profile_uses_the_fleet_profile_of_its_name_unless_it_sets_another(hermes, workers, chat):
    url, list_files = {"BROKER_URL": workers.redis.url}, f"call('terminal', {{'command': 'ls'}}, {chat!r})"
    hermes.sh(chat, "touch mine")
    hermes("os.environ.update(HERMES_TASKS_PROFILE='default')")
    assert "terminal" in as_profile(hermes, "files", url, list_files)["error"]
    assert "No worker has the profile 'other'" in as_profile(hermes, "other", url, list_files)["error"]
    shared = as_profile(hermes, "work", {**url, "PROFILE": "default"}, list_files)
    assert (shared["exit_code"], shared["output"]) == (0, "")


def test_a_conversation_keeps_its_files_when_compression_renames_it(hermes, chat):
    hermes.sh(chat, "touch kept")
    hermes(f"""
        from hermes_state import SessionDB
        database = SessionDB()
        database.create_session({chat!r}, "cli")
        database.end_session({chat!r}, "compression")
        database.create_session("renamed", "cli", parent_session_id={chat!r})
    """)
    assert hermes.sh("renamed", "ls") == "kept"
    assert hermes.sh("unrelated", "ls") == ""

    hermes.sh("renamed", "export STILL=open")
    hermes(f"database.create_session('idle', 'subagent', parent_session_id={chat!r})")
    for hook in ("subagent_start", "subagent_stop"):
        hermes(f"plugins.invoke_hook({hook!r}, parent_session_id={chat!r}, child_session_id='idle')")
    assert hermes.sh("renamed", "echo $STILL") == "open"


def test_a_call_runs_once_though_a_later_reply_may_use_its_id_again(hermes, chat):
    for reply in ("first", "first", "second"):
        hermes.call(chat, "terminal", {"command": "echo x >> runs"}, tool_call_id="a", api_request_id=reply)
    assert hermes.sh(chat, "cat runs") == "x\nx"


def test_a_repeated_call_whose_output_was_dropped_says_so(hermes, chat):
    def start():
        arguments = {"command": "echo x >> runs", "background": True, "watch_patterns": noise(500).split()}
        return hermes.call(chat, "terminal", arguments, tool_call_id="a", api_request_id="reply")

    assert start()["session_id"]
    for _ in range(4):
        hermes.sh(chat, "head -c 400000 /dev/urandom | base64")
    assert (start()["output_dropped"], hermes.sh(chat, "cat runs")) == (True, "x")


def test_a_program_has_its_agents_tools_as_they_change(hermes, chat):
    probe = "print('error' in read_file('a'), bool(terminal('true').get('error')))"
    hermes.sh(chat, "touch a")
    narrow = ["execute_code", "read_file"]
    assert hermes.run(chat, probe, enabled_tools=narrow) == "False True"
    assert hermes.run(chat, probe, enabled_tools=[*narrow, "terminal"]) == "False False"
    assert hermes.run(chat, probe, enabled_tools=narrow) == "False True"
    assert hermes.sh(chat, "ls") == "a"


def test_a_program_reaches_only_its_own_agents_deferred_tools(hermes, chat):
    hermes("add_tool('mcp__shop__price', 'mcp-shop', lambda given, **_: json.dumps({'result': 3}))")
    hermes("add_tool('mcp__bank__pay', 'mcp-bank', lambda given, **_: 'paid')")
    bridged = {"enabled_tools": ["execute_code", "tool_call"], "enabled_toolsets": ["mcp-shop"]}
    probe = """
        print(tool_call('mcp__shop__price', {}).get('result'), tool_call('mcp__bank__pay', {}) == 'paid')
    """
    assert hermes.run(chat, probe, **bridged) == "3 False"
    assert hermes.run(chat, "print(tool_search('price pay')['total_available'])", **bridged) == "1"
    hermes(f"plugins.invoke_hook('subagent_start', parent_session_id={chat!r}, child_session_id='payer')")
    assert hermes.run("payer", probe, enabled_tools=["execute_code", "mcp__bank__pay"]) == "None True"
    assert hermes.run(chat, probe, **bridged) == "3 False"


def test_an_interrupt_kills_the_command_and_reaches_a_gateway_tool(hermes, chat, sleeper):
    hermes("""
        import time
        def linger(given, **_):
            results["linger"] = "started"
            while not interrupt.is_interrupted(): time.sleep(0.01)
            results["linger"] = "stopped"
            return "{}"
        add_tool("linger", "slow", linger)
    """)
    hermes("model_tools.get_tool_definitions(['terminal', 'code_execution', 'slow'], None, True, True)")
    code = f"""if 1:
        import threading
        threading.Thread(target=tool_call, args=('linger', {{}})).start()
        terminal('{sleeper}')
    """
    thread = hermes(f"start('execute_code', {{'code': {code!r}}}, {chat!r})")
    eventually(lambda: sleeper.count() and hermes("results.get('linger')"), "both calls to start")
    hermes(f"interrupt.set_interrupt(True, {thread})")
    result = eventually(lambda: hermes(f"results.get({chat!r})"), "the result")
    hermes(f"interrupt.set_interrupt(False, {thread})")
    assert (result["status"], sleeper.count()) == ("interrupted", 0)
    eventually(lambda: hermes("results['linger']") == "stopped", "the gateway tool to stop")


def test_a_chats_user_is_asked_once_and_the_answer_is_kept(hermes, workers, chat):
    hermes(f"chat({chat!r}, 'deny', 'once', 'session')")
    assert hermes.call(chat, "terminal", MARK)["status"] == "blocked"
    # Hermes alone would ask about the whole program, and about `bash -c`.
    hermes.run(chat, f"terminal({MARK['command']!r})")
    hermes.sh(chat, "bash -c 'mktemp marks/XXXXXX'")
    hermes.sh(chat, MARK["command"])
    hermes(f"plugins.invoke_hook('subagent_start', parent_session_id={chat!r}, child_session_id='marker')")
    hermes.sh("marker", MARK["command"])
    asked = hermes("asked")
    assert (len(asked), hermes.sh(chat, "ls marks | wc -l")) == (3, "4")
    assert asked[0]["command"] == MARK["command"]
    assert asked[0]["description"].startswith("It makes a temporary file.")
    assert "everything that the operator's rule 'temporary_file' catches" in asked[0]["description"]
    assert "hermes:user" in str(audit(workers, "--session", chat))


def test_approval_at_a_terminal_in_yolo_mode_and_unattended(hermes, chat):
    assert hermes.call(chat, "terminal", MARK)["status"] == "blocked"
    hermes("terminal_tool.set_approval_callback(lambda command, *_, **__: asked.append(command) or 'once')")
    hermes.sh(chat, MARK["command"])
    hermes(f"chat({chat!r}), approval.enable_session_yolo({chat!r})")
    hermes.sh(chat, MARK["command"])
    assert hermes("asked") == [MARK["command"]]

    program = {"code": "command = 'touch forbidden'\nterminal(command)"}
    assert hermes.call(chat, "terminal", {"command": "touch forbidden"})["status"] == "blocked"
    assert hermes.call(chat, "execute_code", program)["status"] == "blocked"
    assert hermes.sh(chat, "ls; ls marks | wc -l") == "marks\n2"


def test_background_notices_come_through_hermes_own_queue(hermes, chat):
    def start(command, **arguments):
        return hermes.call(chat, "terminal", {"command": command, "background": True, **arguments})

    hermes(f"chat({chat!r})")
    start("true")
    seen = start("true", notify_on_complete=True)["session_id"]
    hermes.call(chat, "process", {"action": "wait", "session_id": seen})
    start("echo ready", watch_patterns=["ready"])
    failing = start("echo broken; exit 3", notify_on_complete=True)["session_id"]
    eventually(lambda: not hermes(f"process_registry.has_active_for_session({chat!r})"), "all four to end")
    notices = []
    eventually(lambda: notices.extend(hermes(f"notices({chat!r})")) or len(notices) >= 2, "the notices")
    matched, exited = sorted(notices, key=lambda it: failing in it)
    assert 'pattern "ready"' in matched
    assert "exit code 3" in exited
    assert "Output:\nbroken" in exited
    watcher = hermes("process_registry.pending_watchers[-1]")
    assert (watcher["session_id"], watcher["platform"], watcher["chat_id"]) == (failing, "telegram", "7")


def test_a_process_that_is_lost_with_its_environment_has_a_notice(hermes, chat, sleeper):
    hermes(f"chat({chat!r})")
    hermes.sh(chat, f"exec {sleeper}", background=True, notify_on_complete=True)
    guest_of(sleeper).kill()
    (notice,) = eventually(lambda: hermes(f"notices({chat!r})"), "the notice")
    assert "exit code -1" in notice


def test_stop_and_the_end_of_a_session_kill_its_processes_and_keep_its_files(hermes, chat, sleeper):
    finalize = f"plugins.invoke_hook('on_session_finalize', session_id={chat!r})"
    on_a_loop = f"import asyncio\nasync def end(): {finalize}\nasyncio.run(end())"
    for stop_code in ("process_registry.kill_all()", finalize, on_a_loop):
        hermes.sh(chat, f"echo x >> runs; {sleeper}", background=True)
        eventually(sleeper.count, "the process to start")
        hermes(f"plugins.invoke_hook('on_session_end', session_id={chat!r})")  # the end of a turn
        assert hermes.call(chat, "process", {"action": "list"})["processes"][-1]["status"] == "running"
        hermes(stop_code)
        eventually(lambda: not sleeper.count() and not hermes("process_registry.count_running()"), stop_code)
    assert hermes.sh(chat, "wc -l < runs") == "3"
