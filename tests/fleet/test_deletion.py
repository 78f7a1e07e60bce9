"""Deleting a session: its files and results go, wherever they are, and nothing else does."""

import asyncio

import pytest

from hermes_tasks import AsyncClient, HermesTasksError, UnknownCallError
from support.placement import other_than, outcome_after_a_long_wait, stranded, two_workers, visit
from support.sessions import Tools, keep_busy, outcome_of
from support.sites import on
from support.waiting import eventually

APPEND = {"command": "echo private >> runs; cat runs"}
WRITE = {"path": "a", "content": "private"}


def is_forgotten(client, call):
    try:
        client.get_call(call.id)
    except UnknownCallError:
        return True
    return False


@on("local", "docker", "ssh")
def test_a_deleted_session_leaves_no_file_process_or_result(site_fleet, sleeper):
    fleet, site = site_fleet, site_fleet.site
    fleet.worker(profiles={"default": {"approvals": {"mode": "off", "tools": {"write_file": "propose"}}}})
    client = fleet.client()
    session, other = client.session("s"), client.session("other")
    calls = [
        it.submit("terminal", APPEND, idempotency_key="k") for it in (session, session.delegate("c"), other)
    ]
    assert [outcome_of(call) for call in calls] == [("ok", None)] * 3
    (proposal,) = session.call("write_file", WRITE).proposals
    running = keep_busy(session, sleeper)

    session.delete()
    assert (len(site.workspaces(fleet)), len(site.environments(fleet)), sleeper.count()) == (1, 1, 0)
    assert [is_forgotten(client, call) for call in calls] == [True, True, False]
    assert (outcome_of(running), fleet.keys(f"proposal:{proposal.id}")) == (("cancelled", "cancelled"), [])
    assert fleet.redis.admin.ttl(f"hermes:call:{running.id}") <= 60
    with pytest.raises(HermesTasksError, match="closed"):
        session.call("terminal", APPEND)

    again = client.session("s").call("terminal", APPEND, idempotency_key="k")
    assert (again.value["output"], again.notices) == ("private", [])
    session.delete()  # the id is another session's now
    assert [visit(client, name, "cat runs").value["output"] for name in ("s", "other")] == ["private"] * 2


def test_a_child_a_closed_session_and_a_given_folder(fleet, tmp_path):
    fleet.worker()
    client = fleet.client()
    parent = client.session("parent")
    child = parent.delegate("child")
    calls = [session.submit("terminal", APPEND) for session in (parent, child)]
    assert [outcome_of(call) for call in calls] == [("ok", None)] * 2
    child.delete()
    assert ([is_forgotten(client, it) for it in calls], Tools(parent).sh("ls")) == ([False, True], "runs")
    parent.close()
    parent.delete()
    assert (is_forgotten(client, calls[0]), fleet.site.workspaces(fleet)) == (True, [])

    async def work_in_a_given_folder():
        async with AsyncClient(fleet.redis.url) as async_client:
            session = await async_client.session("given", cwd=tmp_path)
            await session.call("terminal", APPEND)
            await session.delete()

    asyncio.run(work_in_a_given_folder())
    assert ((tmp_path / "runs").read_text(), fleet.keys("session:*", "workspace*")) == ("private\n", [])


@pytest.mark.parametrize("redis", ["knows the place", "was wiped"])
@pytest.mark.usefixtures("short_leases")
def test_a_stranded_session_starts_afresh_once_deleted_and_its_old_files_go_later(fleet, redis):
    workers, client = two_workers(fleet), fleet.client()
    home = Tools(client.session("s")).terminal(command="touch old").worker
    workers[home].stop()
    if redis == "was wiped":
        fleet.redis.admin.flushall()
        client.session("s").delete()
    else:
        assert outcome_after_a_long_wait(fleet, client.session("s")) == ("error", "workspace_unreachable")
        ran = fleet.command("delete", "s")
        assert (ran.returncode, "has yet to remove" in ran.stdout, stranded(fleet)) == (0, True, [])
    result = visit(client, "s", "ls; touch new")
    assert (result.worker, result.value["output"], result.notices) == (other_than(home), "", [])

    fleet.worker(home, state=home)
    eventually(lambda: not list(fleet.folder.glob(f"{home}/workspaces/*/*")), "the old files to go")
    result = visit(client, "s", "ls")
    assert (result.value["output"], result.notices) == ("new", [])


def test_a_session_of_the_same_id_never_finds_the_deleted_files_nor_loses_its_own(fleet):
    worker, client = fleet.worker(), fleet.client()
    visit(client, "s", "touch old")
    worker.stop()
    assert fleet.command("delete", "s").returncode == 0
    call = client.session("s").submit("terminal", {"command": "ls; touch new"})
    fleet.worker()
    assert call.result(60).value["output"] == ""
    assert (fleet.keys("place:*:work"), visit(client, "s", "ls").value["output"]) == ([], "new")

    ran = fleet.command("delete", "s", "--profile", "files")
    assert (ran.returncode, "has no session 's'" in ran.stderr, len(fleet.keys("deleted:*"))) == (2, True, 1)
    assert (fleet.command("delete", "s").stdout, fleet.site.workspaces(fleet)) == ("Deleted 's'.\n", [])
