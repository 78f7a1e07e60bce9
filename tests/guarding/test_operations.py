"""A new operation needs an entry in the worker's registry and a client that submits it, and nothing else."""

from contextlib import closing

import pytest

from hermes_tasks.client.concurrency import SYNC, run_sync
from support.guarding import audit, install, new_session
from support.machine import open_folder
from support.services import Fleet
from support.waiting import TIMEOUT

# This stands in for an edit of `execution/operations.py`. The worker imports it as an operator's hook.
NEW_OPERATIONS = """
from hermes_tasks.environments.replies import InfoReply
from hermes_tasks.execution.operations import OPERATIONS, Operation, _run_audited
from hermes_tasks.model.result import Result

def locate(call):
    name = call.parse_arguments()["name"]
    work = lambda context: {"path": context.request("info", {}, InfoReply).cwd + "/" + name}
    return _run_audited(call, work, summary=name, writes=True)

def measure(call):
    return Result(status="ok", value={"length": len(call.parse_arguments()["text"])})

OPERATIONS.update(locate=Operation(locate), measure=Operation(measure))

def pre_call(call):
    return None
"""


@pytest.fixture(scope="module")
def extended():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "new_operations.py").write_text(NEW_OPERATIONS)
        env = install(folder, "hermes_tasks.hooks", new="new_operations")
        serial = {"limits": {"session": {"concurrent_calls": 1}}}
        fleet.worker(profiles={"default": {}, "serial": serial}, env=env)
        yield fleet


def run(session, operation, arguments, **options):
    """Do what a new method of `Session` would."""
    tool = f"session.{operation}"
    return run_sync(
        session._core.call(SYNC, tool, arguments, timeout=TIMEOUT, operation=operation, **options)
    )


def audited_ends(fleet, session):
    entries = audit(fleet, "--session", session.id)
    return [(it["tool"], it["summary"], it["status"]) for it in entries if it["phase"] == "end"]


def test_a_new_operation_reaches_the_guest_is_audited_and_obeys_plan_mode(extended):
    client = extended.client()
    session, planning = new_session(client).session, new_session(client, plan_mode=True).session
    assert run(session, "locate", {"name": "a"}).value == {"path": f"{session.info()['cwd']}/a"}
    assert audited_ends(extended, session) == [("session.locate", "a", "ok")]
    assert run(planning, "locate", {"name": "a"}).error.code == "blocked"


def test_a_new_operation_gets_large_arguments_and_can_stay_out_of_the_audit(extended):
    session = new_session(extended.client()).session
    assert run(session, "measure", {"text": "x" * 100_000}, is_audited=False).value == {"length": 100_000}
    session.close()
    assert audited_ends(extended, session) == []


def test_a_worker_refuses_an_operation_that_it_does_not_have(extended):
    error = run(new_session(extended.client()).session, "teleport", {}).error
    assert (error.code, error.details["started"]) == ("tool_unavailable", False)
    assert "'teleport'" in error.message


@pytest.mark.parametrize(("operation", "is_audited"), [("tool", True), ("upload", True), ("info", False)])
def test_a_queued_call_of_format_1_is_audited_by_its_operation(extended, operation, is_audited):
    client = extended.client()
    session = client.session(f"format-1-{operation}", profile="serial")
    session.submit("terminal", {"command": "sleep 60"})  # it keeps the next call queued
    queued = session.submit("read_file", {"path": "a"})
    extended.redis.admin.hset(f"hermes:call:{queued.id}", mapping={"format": 1, "operation": operation})
    queued.cancel()
    assert queued.result(TIMEOUT).status == "cancelled"
    assert bool(audit(extended, "--call", queued.id)) == is_audited
    session.close()
