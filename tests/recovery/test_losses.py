"""What is lost and what is kept when no worker reaches an environment in time."""

import os

from recovery.programs import submit
from support.sessions import keep_busy, outcome_of
from support.sites import on
from support.waiting import TIMEOUT, eventually


def calls_are_lost_and_the_environment_is_kept(stage):
    tools, sleeper = stage.child("impatient"), stage.sleeper
    tools.sh("export A=1")
    process = tools.start("sleep 300")
    calls = [
        keep_busy(tools.session, f"echo x >> runs; setsid {sleeper} & {sleeper}"),
        submit(tools, f"terminal('echo x >> runs; {sleeper}'); open('went-on', 'w')"),
    ]
    eventually(lambda: sleeper.count() == 3, "the commands to start")
    yield
    eventually(lambda: not sleeper.count(), "the guest to kill the commands")
    code = "worker_lost" if stage.has_lost_worker else "environment_lost"
    assert [outcome_of(call) for call in calls] == [("lost", code)] * 2
    yield
    result = tools.terminal(command="echo $A")
    assert (result.value["output"], result.notices) == ("1", [])
    assert tools.process(action="poll", session_id=process).value["status"] == "running"
    assert (stage.count_runs(), os.listdir(stage.folder)) == (2, ["runs"])
    assert [stage.client.get_call(call.id).result(TIMEOUT).status for call in calls] == ["lost"] * 2


@on("local", "docker", in_full=["ssh"])
def test_no_worker_comes_in_time(testbed):
    def fault():
        worker.process.kill()
        testbed.final_worker = "second"
        yield
        testbed.start_worker("second")

    worker = testbed.start_worker("first")
    testbed.run([calls_are_lost_and_the_environment_is_kept], fault())


@on("docker", "ssh")
def test_the_connection_does_not_come_back_in_time(testbed, timings):
    def fault():
        testbed.relay.cut()
        yield
        testbed.relay.mend()

    timings(guest_stop_timeout=2)  # a worker waits at least this long for a connection
    testbed.start_worker("first")
    testbed.run([calls_are_lost_and_the_environment_is_kept], fault())
