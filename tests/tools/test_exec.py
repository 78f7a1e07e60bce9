"""`Session.exec` on every backend. tests/guarding/test_exec_gate.py has the gate, and the client's part."""

import hashlib
import random

import pytest

from hermes_tasks import ExecError
from hermes_tasks.client.exact_commands import ExecResult
from support.sites import Site

EVERY_BYTE = bytes(range(256))
SECRET = b"ghp_" + b"aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"


def test_input_output_and_arguments_are_exact(tools):
    run = tools.session.exec
    data = b"\n \x1b[31m" + SECRET + b"\r\n" + EVERY_BYTE + b"\n\n"
    assert run("tee /dev/stderr; printf end >&2; exit 124", stdin=data) == ExecResult(
        124, data, data + b"end"
    )

    argv = [b"", EVERY_BYTE[1:], "é $HOME '*", *["x" * 65_536] * 16]
    printed = run(["printf", r"%s\0", *argv]).stdout.split(b"\0")[:-1]
    assert printed == [it.encode() if isinstance(it, str) else it for it in argv]
    assert run(f"wc -c <<'END'\n{'x' * 200_000}\nEND").stdout.strip() == b"200001"

    assert run(["no-such-program"]) == ExecResult(127, b"", b"no-such-program: command not found\n")
    assert run(["/etc/passwd"]) == ExecResult(126, b"", b"/etc/passwd: Permission denied\n")
    assert run("kill -TERM $$").exit_code == run(["sh", "-c", "kill -TERM $$"]).exit_code == 143


def test_large_streams_do_not_block_each_other(tools, site):
    run = tools.session.exec
    size = (51 if site.terminal == Site().terminal else 5) << 20
    data = random.Random(1).randbytes(size)
    done = run("head -c 3000000 /dev/zero >&2; cat", stdin=data)
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data).digest()
    assert done.stderr == bytes(3_000_000)
    assert run(["head", "-c", "3"], stdin=data).stdout == data[:3]


def test_a_command_starts_from_the_shell_state_and_leaves_it_alone(tools):
    run = tools.session.exec
    here = tools.sh("mkdir sub; export A=1 B=2; pwd() { echo function; }; builtin pwd")
    done = run("pwd; echo $A $B; cd /; export A=9", env={"B": "'$A\n"}, cwd="sub")
    assert done.stdout.decode() == f"{here}/sub\n1 '$A\n"
    assert run(["printenv", "A", "B", "PWD"]).stdout.decode() == f"1\n2\n{here}\n"
    with pytest.raises(ExecError, match="missing is not a directory"):
        run("true", cwd="missing")


def test_a_timeout_kills_the_tree_and_a_background_child_does_not_hold_the_call(tools, sleeper):
    run = tools.session.exec
    with pytest.raises(TimeoutError, match=r"after 0\.7 s") as raised:
        run(f"echo begun; trap '' TERM; (setsid {sleeper} &); {sleeper}", timeout=0.7)
    assert (raised.value.stdout, sleeper.count()) == (b"begun\n", 0)

    child = f"until [ -e go ]; do sleep .02; done; echo late; touch wrote; exec {sleeper}"
    assert run(f"({child}) & echo early").stdout == b"early\n"
    run("touch go; until [ -e wrote ]; do sleep .02; done", timeout=30)
    tools.session.close()
    assert sleeper.count() == 0


def test_another_user_works_only_where_commands_run_as_root(tools, site):
    run = tools.session.exec
    uid = int(run(["id", "-u"]).stdout)
    assert run(["id", "-u"], user=uid).stdout == b"%d\n" % uid
    is_sandboxed = (
        site.terminal.get("backend", "local") == "local" and site.terminal.get("confine") is not False
    )
    can_switch = run(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "true"]).exit_code == 0
    if is_sandboxed or not can_switch:
        with pytest.raises(ExecError, match="cannot run as 'nobody'") as raised:
            run("touch ran", user="nobody")
        assert (raised.value.result.error.code, tools.sh("ls")) == ("tool_unavailable", "")
        return
    done = run("id -un; id -G; echo $USER; cat /dev/stdin >/dev/stderr", stdin=b"in", user="nobody", cwd="/")
    assert done == ExecResult(0, b"nobody\n65534\nnobody\n", b"in")
    assert run("id -u; id -G", user="4321:987", cwd="/").stdout == b"4321\n987\n"
    with pytest.raises(TimeoutError):
        run(["sleep", "300"], user="nobody", timeout=0.1)
    with pytest.raises(ExecError, match="has no user 'absent'"):
        run("true", user="absent")
