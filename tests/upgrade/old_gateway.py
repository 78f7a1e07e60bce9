"""What a gateway does before the upgrade. A release's Python runs this file, so it imports no test code.

The arguments are a function's name and its parameters as JSON. The function's result is printed as JSON.
"""

import json
import sys
from collections import defaultdict

from pydantic_core import to_json

import hermes_tasks
from hermes_tasks import Client

APPEND = {"command": "echo x >> runs"}
PLUGIN_CALL = {"name": "greet", "arguments": {"name": "Ada"}}


def identify():
    from hermes_tasks.model.formats import FORMAT

    return {"package": hermes_tasks.__path__, "format": FORMAT}


def sh(session, command, **arguments):
    result = session.call("terminal", {"command": command, **arguments}, timeout=60)
    assert (result.status, result.value["exit_code"]) == ("ok", 0), result
    return result


def wait_for_output(call):
    next(it for it in call.events(timeout=60) if it.type == "output")


def send_message(text: str) -> str:
    """Sends the user a message."""
    return text


def store_records(folder):
    with Client() as client:
        store_scopes(client, folder)
        return {
            "grants": store_grants(client),
            "calls": store_calls(client),
            "session_events": store_session_events(client),
            "proposals": store_proposals(client),
        }


def store_scopes(client, folder):
    client.session("files", toolsets=["file"])
    client.session("nothing", toolsets=[])
    client.session("disabled", toolsets=["file", "terminal", "code_execution"], disabled_toolsets=["file"])
    client.session("additional", toolsets=["terminal"], additional_tools=["read_file"])
    client.session("narrowed", toolsets=["file", "terminal"])
    client.session("narrowed", toolsets=["terminal"])
    client.session("planning", toolsets=["file", "terminal"], plan_mode=True).delegate("child")
    client.session("with tools", toolsets=[], gateway_tools=[send_message])
    sh(client.session("elsewhere", cwd=folder), "echo mine > note")

    parent = client.session("parent", toolsets=["file", "terminal"])
    parent.delegate("child", toolsets=["file"]).delegate("grandchild", plan_mode=True)
    parent.delegate("closed", toolsets=[]).close()
    client.session("closed", toolsets=[], plan_mode=True).close()


def store_grants(client):
    def grant(session, choice, tool, arguments):
        call = session.submit(tool, arguments)
        request = next(it.request for it in call.events(timeout=60) if it.type == "approval_requested")
        client.answer(request.id, choice, approver="ada")
        assert call.result(60).status == "ok"

    session = client.session("granted")
    session.delegate("child")
    grant(session, "session", "terminal", {"command": "mktemp -u"})
    grant(session, "always", "terminal", {"command": "touch shared && chmod o+w shared"})
    grant(session, "always", "tool_call", PLUGIN_CALL)
    grant(session, "once", "terminal", {"command": "uname"})
    earlier = {it.id for it in client.grants()}
    grant(session, "always", "terminal", {"command": "nproc"})
    (withdrawn,) = {it.id for it in client.grants()} - earlier
    client.withdraw(withdrawn)

    closed = client.session("granted and closed")
    grant(closed, "session", "terminal", {"command": "mktemp -u"})
    closed.close()
    return client.grants()


def store_calls(client):
    session = client.session("calls", on_approval=lambda _: "deny")
    closed = client.session("calls, closed")
    calls = {
        "keyed": session.submit("terminal", APPEND, idempotency_key="first"),
        "program": session.submit("execute_code", {"code": "print(terminal('echo café')['output'])"}),
        "invalid": session.submit("read_file", {}),
        "denied": session.submit("terminal", {"command": "uname"}),
        "of a closed session": closed.submit("terminal", {"command": "echo bye; exit 3"}),
    }
    for call in calls.values():
        call.result(60)
    calls["cancelled"] = closed.submit("terminal", {"command": "echo in; sleep 300"})
    wait_for_output(calls["cancelled"])
    closed.close()
    return {
        name: {"id": call.id, "result": call.result(60), "events": list(call.events())}
        for name, call in calls.items()
    }


def store_session_events(client):
    session = client.session("calls")
    sh(session, "echo built; exit 4", background=True, notify_on_complete=True)
    return [next(session.events(timeout=60))]


def store_proposals(client):
    session = client.session("proposing", profile="other")
    code = "write_file('applied', 'one'); write_file('pending', 'two')"
    applied, pending = session.call("execute_code", {"code": code}).proposals
    call = client.apply(applied.id)
    assert call.result(60).status == "ok"
    sh(session, "echo ' more' >> applied")
    return {"applied": applied.id, "call": call.id, "pending": pending.id}


def keep_busy(until):
    with Client() as client:
        command = f"echo in; until [ -e {until} ]; do sleep .05; done"
        wait_for_output(client.session("busy").submit("terminal", {"command": command}))


def submit(session):
    with Client() as client:
        return client.session(session).submit("terminal", APPEND).id


def store_workspaces(project, jobs, image):
    """Give each session a copy of the project and a file with its own name in it."""
    with Client() as client:
        sessions = {name: client.session(name) for name in ("running", "unused", "closed")}
        sessions["open"] = client.session("open", image=image)
        sessions["warm"] = client.session("warm", profile="warm")
        for name, session in sessions.items():
            session.upload(project)
            sh(session.delegate("child"), f"echo {name} > name")
        sessions["closed"].close()
        sh(sessions["running"], "cd project && export STAGE=before")
        return {name: sh(sessions[name], job, background=True).value for name, job in jobs.items()}


def try_to_open():
    """Return the message with which opening a session is refused."""
    with Client() as client:
        try:
            client.session("refused")
        except hermes_tasks.HermesTasksError as error:
            return str(error)


def store_embedded(state_dir):
    with Client.embedded(state_dir=state_dir) as client:
        for name in ("open", "closed"):
            sh(client.session(name), f"echo {name} > name")
        client.session("closed").close()
        # As pip writes a script: with the full path of the environment's Python.
        script = 'printf "#!$PWD/venv/bin/python\\nprint(42)" > venv/bin/answer; chmod +x venv/bin/answer'
        sh(client.session("open"), f"python3 -m venv --without-pip venv && {script}")


def store_on_two_workers(workers, folder):
    """Give each worker a session that only it has, and one that both have and that it wrote last.

    Return the lines of each session's file on each worker. Whichever worker is first takes a session.
    """
    lines = defaultdict(lambda: defaultdict(list))

    def append(name, line):
        session = client.session(name)
        worker = sh(session, f"echo {line} >> log").worker
        session.close()
        lines[name][worker].append(str(line))
        return worker

    with Client() as client:
        for worker in workers:
            next(n for n in range(50) if append(f"single {worker} {n}", n) == worker)
            name = f"diverged {worker}"
            next(n for n in range(50) if append(name, n) == worker and len(lines[name]) == len(workers))
        empty, borrowing = client.session("empty"), client.session("borrowing", cwd=folder)
        for session in (empty, borrowing):
            sh(session, "true")
            session.close()
    return lines


if __name__ == "__main__":
    sys.stdout.buffer.write(to_json(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
