"""Each fault from which calls recover, on each backend that it can happen to, with many scenarios at once."""

import signal
from contextlib import closing

import pytest

from hermes_tasks.common.timings import TIMINGS
from recovery import commands, programs
from support.proxy import Proxy
from support.sites import on
from support.waiting import TIMEOUT, eventually

ALWAYS = [
    commands.output_is_whole_and_masked,
    commands.output_that_flows_during_the_fault_is_whole,
    commands.a_command_ends_in_the_gap,
    commands.the_guest_enforces_a_deadline,
    commands.a_cancel_in_the_gap_takes_effect,
    commands.closing_a_child_in_the_gap_takes_effect,
    commands.the_shell_and_background_processes_are_kept,
    commands.a_call_that_is_made_in_the_gap_runs_once_or_is_refused,
    programs.a_program_fails_in_the_gap,
    programs.nested_commands_in_flight_are_recovered,
    programs.a_nested_patch_in_flight_is_applied_once,
    programs.a_cancel_in_the_gap_stops_a_program_and_its_command,
    programs.a_nested_call_is_approved_in_the_gap,
    programs.a_nested_call_is_denied_in_the_gap,
    programs.a_nested_call_is_approved_after_the_gap,
]
"""These share one environment."""
COSTLY = [
    commands.closing_a_root_in_the_gap_takes_effect,
    commands.exec_returns_exact_bytes,
    commands.a_persons_shell_loses_no_output_and_no_key,
    programs.a_program_keeps_its_numbering_receipts_proposals_and_secrets,
    programs.a_program_keeps_its_call_limit,
    programs.a_program_stays_in_plan_mode,
    programs.a_plugins_tool_in_flight_is_not_repeated,
    programs.a_gateway_tool_in_flight_is_not_repeated,
    programs.run_code_lasts_as_long_as_its_worker,
]
"""These need more environments and processes, so some tests leave them out without `--every-case`."""
NEW_WORKER = [commands.a_successor_with_other_settings_ends_the_call_first]
NO_RECOVERY = [commands.without_reattach_seconds_the_call_is_lost]
LOST_WORKER = [*NEW_WORKER, *NO_RECOVERY, programs.an_mcp_tool_in_flight_is_not_repeated]


@pytest.fixture
def choose(request):
    """A function that returns the scenarios for a test, with the costly ones on the given sites."""

    def choose(more, on):
        is_wanted = request.node.callspec.params["site"] in on or request.config.getoption("--every-case")
        return ALWAYS + (COSTLY + more if is_wanted else [])

    return choose


def live_workers(fleet):
    return {lease.partition(".")[0] for lease in fleet.redis.admin.zrange("hermes:leases", 0, -1)}


def wait_for_takeovers(testbed):
    """Wait until the first worker has no call left, and no call is waiting for a worker."""
    redis = testbed.fleet.redis.admin

    def list_waiting():
        ids = [it for key in redis.keys("hermes:lease:first*:calls") for it in redis.smembers(key)]
        return [redis.hgetall(f"hermes:call:{it}") for it in ids + redis.zrange("hermes:queued", 0, -1)]

    eventually(lambda: not list_waiting(), lambda: f"the takeover of {list_waiting()}")


@on("local", "docker", "ssh")
def test_a_worker_is_killed(testbed, choose):
    def fault():
        worker.process.kill()
        testbed.final_worker = "second"
        yield
        testbed.start_worker("second")
        wait_for_takeovers(testbed)

    worker = testbed.start_worker("first")
    testbed.run(choose(LOST_WORKER, on=("local", "docker", "ssh")), fault())


def go_away_and_return(testbed, go, come_back):
    """The first worker comes back while its successor is running the calls, and must not disturb them."""
    go()
    testbed.final_worker = "second"
    yield
    testbed.start_worker("second")
    wait_for_takeovers(testbed)
    come_back()
    eventually(lambda: live_workers(testbed.fleet) == {"first", "second"}, "it to join again")


@on("local", "ssh", in_full=["docker"])
def test_a_worker_is_frozen_and_continues(testbed, choose):
    send = testbed.start_worker("first").process.send_signal
    fault = go_away_and_return(testbed, lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT))
    testbed.run(choose(LOST_WORKER, on=()), fault)


@on("local")
def test_a_worker_loses_the_broker_but_not_its_guests(testbed, choose):
    with closing(Proxy(testbed.fleet.redis)) as proxy:
        testbed.start_worker("first", url=proxy.url)
        testbed.run(choose(LOST_WORKER, on=()), go_away_and_return(testbed, proxy.cut, proxy.mend))
        assert testbed.fleet.workers[1].stop() == 0
        assert testbed.root("default").call("terminal", {"command": "true"}).worker == "first"


@on("local", "docker", in_full=["ssh"])
def test_a_stopping_worker_hands_over_at_once(testbed, choose):
    def fault():
        worker.process.terminate()
        yield
        assert worker.process.wait(TIMEOUT) == 0  # long before its grace period ends

    worker, testbed.has_gap = testbed.start_worker("first"), False
    testbed.run(choose(NEW_WORKER, on=("local",)), fault(), lambda: testbed.start_worker("second"))


@on("local")
def test_a_stopping_worker_leaves_its_calls_for_a_successor_that_comes_later(testbed, choose, timings):
    def fault():
        assert worker.stop() == 0
        testbed.final_worker = "second"
        yield
        testbed.start_worker("second")
        wait_for_takeovers(testbed)

    timings(no_worker_timeout=0.1)  # an orphan, and a close that must reach it, wait longer than this
    worker = testbed.start_worker("first", pool={"grace_seconds": 0.5})
    testbed.run(choose(NEW_WORKER, on=()), fault())


@on("docker", "ssh")
def test_the_connections_are_cut(testbed, choose):
    def fault():
        testbed.relay.cut()
        yield
        eventually(lambda: "put off" in worker.log, "the worker's first attempts to fail")
        testbed.relay.mend()

    worker = testbed.start_worker("first")
    testbed.run(choose(NO_RECOVERY, on=("ssh",)), fault())


@on("ssh", in_full=["docker"])
def test_the_connections_stall_for_good(testbed, choose, timings):
    def fault():
        testbed.relay.stall()
        yield
        testbed.relay.mend()

    timings(guest_ping_interval=TIMINGS.guest_ping_interval / 4)
    testbed.start_worker("first")
    testbed.run(choose(NO_RECOVERY, on=()), fault())
