import json

import pytest

from support.waiting import eventually, output_until


def test_a_program_that_succeeds(tools):
    result = tools.execute_code(code="import sys; print(' é '); print('aside', file=sys.stderr)")
    assert result.value.pop("duration_seconds") >= 0
    assert result.value == {
        "status": "success",
        "output": " é \n",
        "stderr": "aside\n",
        "exit_code": 0,
        "tool_calls_made": 0,
        "stdout_truncated": False,
        "stdout_bytes_captured": 5,
        "stdout_bytes_total": 5,
        "stdout_bytes_omitted": 0,
    }


@pytest.mark.few_sites
def test_a_traceback_shows_the_programs_own_lines_and_no_others(tools):
    result = tools.execute_code(code="print('before')\n\ndef divide():\n    return 1 / 0\ndivide()")
    assert (result.status, result.value["status"], result.value["exit_code"]) == ("error", "error", 1)
    assert 'File "<program>", line 4, in divide\n    return 1 / 0' in result.value["error"]
    assert result.value["error"].count("File ") == 2
    assert result.value["output"].startswith("before\n\n--- stderr ---\nTraceback")
    assert "ZeroDivisionError" in result.error.message
    assert (result.text.count("Traceback"), json.loads(result.text)["output"]) == (1, "before\n")


@pytest.mark.few_sites
def test_a_threads_traceback_shows_its_line_too(tools):
    result = tools.execute_code(
        code="import threading\ndef f():\n    1 / 0\nthreading.Thread(target=f).start()"
    )
    assert "line 3, in f\n    1 / 0" in result.value["stderr"]


@pytest.mark.parametrize(
    ("code", "exit_code", "cause"),
    [
        ("x = 1\ndef (:", 1, "line 2"),
        ("raise SystemExit(3)", 3, "code 3"),
        ("import os; os._exit(124)", 124, "code 124"),
        ("import os; os.kill(os.getpid(), 9)", -9, "Signal 9"),
        ("input()", 1, "EOFError"),
        ("def f(): f()\nf()", 1, "RecursionError"),
        ("terminal('true', background=True)", 1, "TypeError"),
    ],
)
def test_a_failing_program_says_why_and_the_next_one_works(tools, code, exit_code, cause):
    result = tools.execute_code(code=code)
    assert (result.status, result.value["exit_code"]) == ("error", exit_code)
    assert cause in result.value["error"]
    assert tools.run("print(1)") == "1\n"


@pytest.mark.parametrize(
    "code",
    [
        "\ufeffif True:\r\n    print('ok')\r\n",
        "from __future__ import annotations\nif __name__ == '__main__': print('ok')",
        "# coding: latin-1\nprint('ok' if len('é') == 1 else 'no')",
        "import atexit; atexit.register(print, 'ok')",
        "import threading; threading.Timer(0.1, print, ['ok']).start()",
        "import asyncio\nasync def main(): print('ok')\nasyncio.run(main())",
        "import subprocess; subprocess.run(['echo', 'ok'])",
        "import pickle\nclass A: name = 'ok'\nprint(pickle.loads(pickle.dumps(A())).name)",
        "import multiprocessing as m\ndef f(x): return x\n"
        "if __name__ == '__main__':\n    with m.get_context('spawn').Pool(1) as p: print(p.apply(f, ['ok']))",
        "import hermes_tools as t; print(t.json_parse('\"ok\\n\"'), end='')",
        f"text = '{'x' * 900_000}'; print('ok')",
    ],
    ids=lambda code: ascii(code[:30]),
)
def test_programs_run_as_python_would_run_them(tools, code):
    assert tools.run(code) == "ok\n"


def test_a_program_has_the_sessions_directory_and_variables_and_changes_neither(tools):
    tools.run("pass")
    cwd = tools.sh("mkdir d; cd d; export A=1; pwd -P")
    code = "import os; print(os.getcwd(), os.environ['A']); os.chdir('/'); os.environ['A'] = '2'"
    assert [tools.run(code), tools.run(code)] == [f"{cwd} 1\n"] * 2


def test_nothing_carries_over_between_programs(tools):
    tools.run("import json, builtins; json.mark = builtins.mark = mark = 1")
    assert (
        tools.run("import json; print(hasattr(json, 'mark'), 'mark' in dir(__builtins__))") == "False False\n"
    )


def test_modules_in_the_directory_are_never_imported_stale(tools):
    for number in (1, 2):
        tools.sh(f"echo 'value = {number}' | tee mine.py > json.py")
        code = "import mine, json; print(mine.value, json.value, terminal('echo x')['output'])"
        assert tools.run(code) == f"{number} {number} x\n"


def test_the_active_virtual_environment_is_used_with_what_was_just_installed(tools):
    tools.sh("python3 -m venv --without-pip env && . env/bin/activate")
    assert tools.run("import sys; print(sys.prefix)") == tools.sh("echo $VIRTUAL_ENV") + "\n"
    tools.sh(
        "site=$(echo env/lib/*/site-packages); echo 'a = 1' > $site/plain.py; "
        "mkdir src; echo 'b = 2' > src/editable.py; echo \"$PWD\"/src > $site/editable.pth"
    )
    assert tools.run("import plain, editable; print(plain.a, editable.b)") == "1 2\n"


def test_a_package_that_the_program_itself_installs_imports(tools):
    tools.sh("python3 -m venv --without-pip env && . env/bin/activate")
    code = """
try:
    import late
except ImportError:
    terminal('echo "a = 1" > $(echo env/lib/*/site-packages)/late.py')
import late
print(late.a)
"""
    assert tools.run(code) == "1\n"


@pytest.mark.few_sites
def test_threads_call_concurrently_and_each_gets_its_own_reply(tools):
    code = """
from concurrent.futures import ThreadPoolExecutor
def meet(n):
    return terminal(f'touch {n}; until [ $(ls | wc -l) = 12 ]; do sleep .02; done; echo {n}')['output']
print(*ThreadPoolExecutor(12).map(meet, range(12)))
"""
    assert tools.run(code).split() == [str(n) for n in range(12)]


@pytest.mark.few_sites
def test_the_reply_to_an_interrupted_call_does_not_reach_the_next_call(tools):
    code = """
import os, signal
signal.signal(signal.SIGUSR1, signal.default_int_handler)
try: terminal(f'kill -USR1 {os.getpid()}; until [ -e go ]; do sleep .02; done; echo first')
except KeyboardInterrupt: open('go', 'w').close()
print(terminal('sleep .1; echo second')['output'])
"""
    assert tools.run(code) == "second\n"


@pytest.mark.parametrize(
    "code",
    [
        "file = open('left', 'w'); file.write('ok')",
        "class A:\n    def __del__(self, file=open('left', 'wb', 0)): file.write(b'ok')\na = A()",
        "import sys; sys.stdout = open('left', 'w'); print('ok', end='')",
        "def f(file):\n    try: yield\n    finally: file.write(b'ok')\ng = f(open('left', 'wb', 0)); next(g)",
    ],
    ids=["a file", "a finaliser", "stdout", "a generator"],
)
@pytest.mark.few_sites
def test_what_a_program_leaves_open_is_finalised_when_it_exits(tools, code):
    tools.run(f"terminal('true')\n{code}")
    assert tools.terminal(command="cat left").value["output"] == "ok"


def test_forked_children_can_call_too(tools):
    code = """
import multiprocessing
def echo(n): return terminal(f'echo {n}')['output']
echo('so that the children inherit an idle socket')
with multiprocessing.get_context('fork').Pool(3) as pool: print(*pool.map(echo, range(6)))
"""
    assert tools.run(code) == "0 1 2 3 4 5\n"


@pytest.mark.few_sites
def test_a_program_gets_the_same_results_as_a_gateway(tools):
    tools.put("f", 'é\0"\\\n'[::-1].replace("\0", "\x01") * 3)
    calls = [
        ("terminal", {"command": r"printf 'a\0\377\n{'; exit 2"}),
        ("search_files", {"pattern": "é", "limit": 2}),
        ("patch", {"path": "f", "old_string": "none", "new_string": ""}),
        ("write_file", {"path": "g", "content": "😀"}),
    ]
    nested = tools.run(f"import json; print(json.dumps([globals()[t](**a) for t, a in {calls!r}]))")
    assert json.loads(nested) == [tools.session.call(*call).value for call in calls]


@pytest.mark.few_sites
def test_a_program_reads_text_that_it_can_write_back(tools):
    text = "a\r\n" + "w" * 5000 + "\n\nlast"
    tools.put("f", text)
    tools.run("write_file('copy', read_file('f')['text'])")
    assert tools.get("copy") == text.encode()


@pytest.mark.few_sites
def test_a_large_nested_result_runs_its_command_once(tools):
    code = "print(len(terminal('echo x >> runs; yes 語語語語 | head -n 9000')['output']))"
    assert (tools.run(code), tools.sh("cat runs")) == ("44999\n", "x")


@pytest.mark.few_sites
def test_nested_calls_have_ids_events_and_receipts(tools):
    code = "print('first'); terminal('echo quiet'); print(bool(read_file('none')['error']))"
    call = tools.session.submit("execute_code", {"code": code})
    events = [event for event in call.events() if event.type != "output" or event.text.strip()]
    assert [(event.type, event.call_id.removeprefix(call.id)) for event in events] == [
        *[("started", ""), ("output", "")],
        *[("nested_started", ".1"), ("nested_finished", ".1"), ("nested_started", ".2")],
        *[("nested_finished", ".2"), ("output", ""), ("finished", "")],
    ]
    assert [(it.id, it.tool, it.decision, it.status) for it in call.result().calls] == [
        (f"{call.id}.1", "terminal", "allow", "ok"),
        (f"{call.id}.2", "read_file", "allow", "error"),
    ]


@pytest.mark.few_sites
def test_going_past_the_call_limit_fails_the_program_even_if_it_catches_everything(tight):
    code = "for n in range(9):\n    try: terminal('echo x >> runs')\n    except BaseException: pass"
    result = tight.execute_code(code=code)
    assert (result.status, result.error.code, result.value["status"]) == ("error", "limit_exceeded", "error")
    assert (result.value["tool_calls_made"], tight.sh("wc -l < runs")) == (3, "3")
    assert tight.run("for n in range(3): terminal('true')") == ""


def test_the_time_limit_kills_the_program_and_its_nested_command(tight, sleeper):
    result = tight.execute_code(code=f"print('so far', end=''); terminal('{sleeper}', timeout=300)")
    assert (result.status, result.value["status"], result.value["exit_code"]) == ("timeout", "timeout", 124)
    assert result.value["output"].startswith("so far")
    assert (result.calls[0].status, sleeper.count()) == ("timeout", 0)


@pytest.mark.few_sites
def test_long_output_is_cut_and_counted(tight):
    value = tight.execute_code(code="print('<' + '語' * 100_000 + '>', end='')").value
    assert (value["output"][0], value["output"][-1], "\ufffd" in value["output"]) == ("<", ">", False)
    assert (value["stdout_truncated"], value["stdout_bytes_total"]) == (True, 300_002)
    assert value["stdout_bytes_captured"] == 300_002 - value["stdout_bytes_omitted"] <= 1000


def test_output_arrives_while_the_program_runs(tools):
    call = tools.session.submit("execute_code", {"code": "import time; print('early'); time.sleep(300)"})
    assert output_until(call, "early\n") == "early\n"


def test_what_a_program_leaves_running_ends_with_it(tools, sleeper):
    code = f"""
import os, subprocess, threading, time
subprocess.Popen('{sleeper}'.split(), start_new_session=True)
threading.Thread(target=terminal, args=['touch up; {sleeper}'], daemon=True).start()
while not os.path.exists('up'): time.sleep(.01)
"""
    result = tools.execute_code(code=code)
    assert (result.status, result.calls[0].status) == ("ok", "cancelled")
    eventually(lambda: not sleeper.count())


@pytest.mark.parametrize("victim", ["$subreaper", "$waiting"])
def test_a_command_may_kill_the_warm_interpreter_or_its_preforked_child(tools, victim):
    subreaper = int(tools.run("import os; print(os.getppid())"))
    child = f"waiting=$(cat /proc/{subreaper}/task/{subreaper}/children)"
    tools.sh(
        f'subreaper={subreaper}; until {child}; [ "$waiting" ]; do sleep .01; done; kill -9 {victim}; '
        "while grep -qs '^State:.[^Z]' /proc/{$subreaper,$waiting}/status; do sleep .01; done"
    )
    assert tools.run("print(1)") == "1\n"


def test_no_secret_is_in_a_programs_environment(tools, shared_fleet):
    seen = tools.run("import os, sys; print(os.environ, sys.argv, open('/proc/self/environ').read())")
    assert "PASSED_ON" in seen
    assert not any(secret in seen for secret in ("s3cret", "redis://", shared_fleet.redis.password))


@pytest.mark.parametrize(
    ("code", "error"),
    [(" \n", "invalid_arguments"), ("a\0", "invalid_arguments"), ("#" * (2**20 + 1), "limit_exceeded")],
    ids=["blank", "NUL", "too long"],
)
@pytest.mark.few_sites
def test_invalid_program_text_is_refused(tools, code, error):
    assert tools.execute_code(code=code).error.code == error
