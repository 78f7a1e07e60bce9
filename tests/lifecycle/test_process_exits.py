"""What is left of a background process once its environment, its worker or its profile has gone."""

import os
import signal
from contextlib import closing

import pytest

from support.proxy import Proxy
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually

SECRET = "correct-horse-4711-battery"


def exits(session, count):
    events = session.events(timeout=TIMEOUT)
    return {it.process_id: it for it in (next(events) for _ in range(count))}


def start(tools, command):
    """Start a background process, wait for its first line, and return its id."""
    process = tools.start(f"echo begun; {command}", notify_on_complete=True)
    eventually(lambda: tools.process(action="log", session_id=process).value["output"], "the job to begin")
    return process


def stored_events(fleet):
    return sum(map(fleet.redis.admin.xlen, fleet.keys("session:*:events")))


@on("local", "docker")
def test_a_finished_jobs_log_outlasts_its_environment(fleet, site):
    fleet.worker(profiles=profile(lifetime_seconds=1))
    fleet.beat()
    client = fleet.client()
    tools = Tools(client.session("s"))
    process = tools.start("seq 3000; exit 3")
    eventually(lambda: not (fleet.environments() or site.environments(fleet)), "it to expire")
    lifetimes = map(fleet.redis.admin.ttl, fleet.keys("session:*:process:*"))
    assert [25 * 60 < it <= 30 * 60 for it in lifetimes] == [True, True]  # the process and its log

    def ask(action, **arguments):
        return tools.process(action=action, session_id=process, **arguments).value

    assert (ask("log", offset=1, limit=2)["output"], ask("log")["total_lines"]) == ("2\n3", 3000)
    for action in ("poll", "wait", "kill"):
        assert (ask(action)["exit_code"], ask(action)["completion_reason"]) == (3, "exited")
    assert ask("submit", data="x")["status"] == "already_exited"
    later = tools.start("true")
    assert [it["session_id"] for it in tools.process(action="list").value["processes"]] == [process, later]
    for stranger in (client.session("other"), tools.session.delegate("child")):
        assert Tools(stranger).process(action="log", session_id=process).value["status"] == "not_found"
    tools.session.close()
    assert fleet.keys("session:*:process*", "processes:*") == []


@on("local", "docker")
def test_a_job_that_is_killed_with_its_environment_says_so_once(fleet, site, sleeper):
    worker = fleet.worker(profiles=profile())
    tools = Tools(fleet.client().session("s"))
    for name in ("FIRST", "SECOND"):
        process = start(tools, sleeper)
        if name == "FIRST":
            site.write_config(worker.config, profile(env_passthrough=[name]))
        else:  # by a worker that has never held the environment
            worker.stop()
            fleet.worker(profiles=profile(env_passthrough=[name]))
        polled = tools.process(action="poll", session_id=process).value
        outcome = polled["exit_code"], polled["completion_reason"], polled["termination_source"]
        assert (outcome, polled["output_preview"]) == ((-9, "killed", "environment"), "begun\n")
    events = exits(tools.session, 2).values()
    assert [(it.type, it.exit_code, it.text) for it in events] == [("process_exited", -9, "begun\n")] * 2
    assert (stored_events(fleet), sleeper.count()) == (2, 0)


@on("local")
def test_a_job_whose_guest_dies_is_reported_as_lost(fleet, sleeper):
    fleet.worker(profiles=profile())
    tools = Tools(fleet.client().session("s"))
    finished, running, quiet = start(tools, "exit 4"), start(tools, sleeper), tools.start(str(sleeper))
    tools.process(action="wait", session_id=finished)
    (pid,) = fleet.folder.glob("state/guests/*/*/pid")
    os.kill(int(pid.read_text()), signal.SIGKILL)
    assert {it: event.exit_code for it, event in exits(tools.session, 2).items()} == {
        finished: 4,
        running: -1,
    }
    listed = tools.process(action="list").value["processes"]
    reasons = {it["session_id"]: it["completion_reason"] for it in listed}
    assert (reasons, stored_events(fleet)) == ({finished: "exited", running: "lost", quiet: "lost"}, 2)


@on("local")
@pytest.mark.usefixtures("short_leases")
def test_an_exit_that_a_dying_worker_did_not_store_is_stored_by_the_next_worker(fleet):
    go = fleet.folder / "go"
    with closing(Proxy(fleet.redis)) as proxy:
        worker = fleet.worker("w", profiles=profile(), url=proxy.url)
        tools = Tools(fleet.client().session("s"))
        stored, missed = (
            start(tools, "exit 1"),
            start(tools, f"until rm {go}; do sleep .05; done 2>&-; exit 2"),
        )
        exits(tools.session, 1)
        proxy.cut()
        go.touch()
        eventually(lambda: not go.exists(), "the job to end")
        worker.process.kill()
        worker.process.wait()
    fleet.worker("w", profiles=profile())
    tools.sh("true")
    assert {it: event.exit_code for it, event in exits(tools.session, 2).items()} == {stored: 1, missed: 2}
    assert stored_events(fleet) == 2


@on("local")
def test_an_environment_masks_every_secret_that_it_was_given(fleet, site):
    given = profile(env_passthrough=["DEPLOY_TOKEN"]) | {"other": {}}
    worker = fleet.worker(profiles=given, env={"DEPLOY_TOKEN": SECRET})
    fleet.beat()
    tools = Tools(fleet.client().session("s"))
    for number in range(3):
        start(tools, f"until [ -e {fleet.folder}/go{number} ]; do sleep .05; done; echo $DEPLOY_TOKEN")

    def last_text(number):
        (fleet.folder / f"go{number}").touch()
        return list(exits(tools.session, number + 1).values())[-1].text

    site.write_config(worker.config, {"other": {}})
    eventually(lambda: not fleet.redis.admin.exists("hermes:serving:default"), "the profile to go")
    texts = [last_text(0)]
    worker.stop()
    worker = fleet.worker(profiles={"other": {}})  # it has never known the secret
    texts.append(last_text(1))
    worker.stop()
    fleet.worker(profiles=given, env={"DEPLOY_TOKEN": "rotated-since-then-0815"})
    texts += [last_text(2), "begun\n" + tools.sh("echo $DEPLOY_TOKEN") + "\n"]
    assert (texts, "[redacted-secret:DEPLOY_TOKEN" in texts[0]) == ([texts[0]] * 4, True)
    assert not any(SECRET in fleet.redis.admin.get(it) for it in fleet.keys("session:*:process:*"))
