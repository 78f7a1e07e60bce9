import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks import Client
from support.machine import guest_of
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until, until_started

POOLS = ("confined", "docker", "ssh")


def slow_python(fleet):
    """A Python whose start waits for the file `go`."""
    wrapper = fleet.folder / "python"
    wrapper.write_text(
        f'#!/bin/sh\nuntil [ -e {fleet.folder}/go ]; do sleep .02; done\nexec /usr/bin/env python3 "$@"\n'
    )
    wrapper.chmod(0o755)
    return profile(python=str(wrapper))


@on(*POOLS)
def test_32_first_calls_racing_across_two_workers_make_one_environment(fleet, site):
    for worker in [fleet.start_worker(profiles=profile()) for _ in range(2)]:
        worker.ready()
    began = int(time.time())
    sessions = [fleet.client().session("s") for _ in range(4)]
    with ThreadPoolExecutor(32) as threads:
        results = list(
            threads.map(lambda it: it.call("terminal", {"command": "echo x >> runs"}), sessions * 8)
        )
    assert {(result.status, *result.notices) for result in results} == {("ok",)}
    assert (Tools(sessions[0]).sh("wc -l < runs"), len(site.environments(fleet))) == ("32", 1)
    if site.pool == "docker":
        made = site.client.events(
            since=began, until=time.time(), filters={"type": "container", "event": "create"}
        )
        assert [event for event in made if site.environments(fleet)[0].encode() not in event] == []


@on("local")
def test_the_lock_is_renewed_while_a_start_is_slow_and_a_call_can_be_cancelled_meanwhile(fleet):
    fleet.worker(profiles=slow_python(fleet))
    session, redis = fleet.client().session("s"), fleet.redis.admin
    cancelled, waiting = (session.submit("terminal", {"command": f"touch {name}; ls"}) for name in "ab")
    (lock,) = eventually(lambda: fleet.keys("lock:*"))
    holder, first_end = redis.get(lock), time.time() + redis.pttl(lock) / 1000
    eventually(lambda: time.time() + redis.pttl(lock) / 1000 > first_end + 1.5, "the lock's renewal")
    assert redis.get(lock) == holder
    cancelled.cancel()
    assert cancelled.result(TIMEOUT).error.details == {"reason": "requested", "started": False}
    (fleet.folder / "go").touch()
    assert (waiting.result(TIMEOUT).value["output"], fleet.keys("lock:*")) == ("b", [])


@on("local")
def test_the_settings_are_read_again_after_waiting_for_the_lock(fleet, site):
    worker = fleet.worker(profiles=profile(env_passthrough=["OLD"]), env={"OLD": "old", "NEW": "new"})
    session = fleet.client().session("s")
    lock = f"hermes:lock:{session._core.record.key}"
    fleet.redis.admin.set(lock, "another worker", ex=TIMEOUT)
    call = until_started(session.submit("terminal", {"command": "echo $OLD $NEW"}))
    site.write_config(worker.config, profile(env_passthrough=["NEW"]))
    assert site.environments(fleet) == []
    fleet.redis.admin.delete(lock)
    assert call.result(TIMEOUT).value["output"] == "new"
    assert session.call("terminal", {"command": "true"}).notices == []


@on("local")
def test_closing_a_session_whose_environment_is_still_starting_leaves_nothing(fleet, site):
    fleet.worker(profiles=slow_python(fleet))
    session = fleet.client().session("s")
    call = session.submit("terminal", {"command": "true"})
    eventually(lambda: site.environments(fleet))
    session.close()
    assert call.result(TIMEOUT).status == "cancelled"
    assert site.environments(fleet) + site.workspaces(fleet) == []
    assert fleet.keys("session:*", "environment*", "lock:*") == []


@pytest.mark.parametrize(
    ("site", "death"),
    [*((name, "guest killed") for name in (*POOLS, "apptainer")), ("docker", "removed")],
    indirect=["site"],
)
def test_a_dead_environment_loses_its_call_is_evicted_and_is_replaced_with_a_notice(
    fleet, site, sleeper, death
):
    fleet.worker(profiles=profile())
    tools = Tools(fleet.client().session("s"))
    tools.sh("touch kept; export A=1")
    call = tools.session.submit("terminal", {"command": f"exec {sleeper}"})
    guest = guest_of(sleeper)
    tools.start(f"exec {sleeper}")
    if death == "removed":
        site.client.containers.list()[0].remove(force=True)
    else:
        guest.kill()
    assert (call.result(TIMEOUT).status, call.result().error.code) == ("lost", "environment_lost")
    eventually(
        lambda: not (sleeper.count() or site.environments(fleet) or fleet.environments()), "its eviction"
    )
    result = tools.terminal(command='ls; echo "[$A]"')
    assert (result.value["output"].split()[0], "was lost" in result.notices[0]) == ("kept", True)
    # The variable is there only if a save came in time.
    assert "[1]" in result.value["output"] or "variables are kept" not in result.notices[0]


@on(*POOLS)
def test_an_environment_that_dies_while_idle_is_evicted_and_its_session_still_closes(fleet, site, sleeper):
    fleet.worker(profiles=profile())
    session = fleet.client().session("s", cwd="/tmp" if site.pool != "local" else None)
    Tools(session).start(f"exec {sleeper}")
    guest_of(sleeper).kill()
    eventually(lambda: not (site.environments(fleet) or fleet.environments()), "its eviction")
    session.close()
    assert fleet.keys("session:*", "environment*", "lock:*") == []


@on("local")
def test_a_guest_that_stops_answering_is_destroyed(fleet, site, sleeper, timings):
    timings(guest_stop_timeout=2, guest_handshake_timeout=2)
    fleet.worker(profiles=profile())
    call = fleet.client().session("s").submit("terminal", {"command": f"exec {sleeper}"})
    os.kill(guest_of(sleeper).pid, signal.SIGSTOP)
    call.cancel()
    assert call.result(TIMEOUT).error.code == "environment_lost"
    eventually(lambda: not (sleeper.count() or site.environments(fleet)), "its eviction")


@on(*POOLS)
def test_close_cancels_calls_and_clears_everything_but_the_files(fleet, site, sleeper):
    fleet.worker(profiles=profile())
    client = fleet.client()
    session = client.session("s", toolsets=["terminal"])
    child = session.delegate("child")
    calls = [it.submit("terminal", {"command": f"touch kept; echo in; {sleeper}"}) for it in (session, child)]
    for call in calls:
        output_until(call, "in")
    session.close()
    assert [call.result(0).status for call in calls] == ["cancelled"] * 2
    assert (sleeper.count(), site.environments(fleet)) == (0, [])
    assert fleet.keys("session:*", "environment*", "lock:*") == []
    again = Tools(client.session("s"))
    result = again.execute_code(code="import os; print(os.listdir()); os.remove('kept')")
    assert (result.value["output"], result.notices) == ("['kept']\n", [])
    again.session.close()
    assert (site.workspaces(fleet), fleet.keys("workspaces")) == ([], [])


@on("confined")
def test_close_reaches_an_environment_whose_worker_has_been_replaced(fleet, site, sleeper):
    first = fleet.worker(profiles=profile())
    session = fleet.client().session("s")
    Tools(session).start(str(sleeper))
    first.stop()
    fleet.worker(profiles=profile())
    session.close()
    eventually(lambda: not sleeper.count())
    assert site.environments(fleet) + fleet.keys("session:*", "environment*") == []


@on(*POOLS)
def test_no_id_reaches_another_sessions_or_profiles_state(fleet, site):
    fleet.worker(profiles={"default": {}, "a": {}})
    client = fleet.client()
    first = client.session("b", profile="a")
    ids = [
        "default",
        "a:b",
        "../x",
        first._core.record.key,
        f"hermes:lock:{first._core.record.key}",
        "😀" * 1000,
    ]
    sessions = [first, client.session("b"), *map(client.session, ids)]
    with ThreadPoolExecutor(4) as threads:
        seen = threads.map(lambda it: Tools(it).sh("ls; echo $A; touch mine; export A=1"), sessions)
        assert list(seen) == [""] * len(sessions)
    assert len(site.environments(fleet)) == len(site.workspaces(fleet)) == len(sessions)


@on("docker", "ssh")
def test_an_embedded_stack_leaves_nothing_on_its_backend(site, monkeypatch, sleeper, no_process_is_left):
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    with Client.embedded({"profiles": profile(**site.terminal)}) as client:
        Tools(client.session("s")).start(f"touch file; {sleeper}")
        eventually(sleeper.count)
    assert (site.environments(None), site.workspaces(None), sleeper.count()) == ([], [], 0)
