"""A worker that has been given up for dead, and has yet to learn of it."""

import signal
from collections import Counter
from contextlib import closing

from hermes_tasks.store import workers
from hermes_tasks.store.scripts import load_script
from recovery.programs import receipts, submit
from recovery.testbed import Stage
from support.guarding import MARK, requests_of
from support.machine import guest_of
from support.proxy import Proxy
from support.sessions import keep_busy, outcome_of
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until


@on("local")
def test_it_starts_no_tool_and_ends_no_wait_and_then_takes_its_own_calls_over(testbed, timings):
    def hold_heartbeats(request):
        seen.update(name for name, digest in digests.items() if digest in request)
        return digests["heartbeat"] in request

    timings(approval_poll_interval=0.1)
    seen, stage, redis = Counter(), Stage(testbed, "fenced"), testbed.fleet.redis
    digests = {it: load_script(it, False).digest.encode() for it in ("heartbeat", "report", "ask_approval")}
    with closing(Proxy(redis)) as proxy:
        testbed.start_worker("first", url=proxy.url)
        tools = stage.child("deferred")
        stage.cue("end")
        stage.give("end")
        asking = submit(tools, f"terminal({MARK['command']!r})")
        arguments = {"folder": str(stage.folder)}
        calling = submit(tools, f"print('in'); wait('{stage.cue('gap')}'); tool_call('hold', {arguments})")
        (request,) = requests_of(asking)
        output_until(calling, "in")

        proxy.holds = hold_heartbeats
        finished = stage.in_background(lambda: calling.result(TIMEOUT))  # a waiting client reaps workers
        eventually(lambda: not redis.admin.exists("hermes:leases"), "the worker to be reaped")
        seen.clear()
        eventually(lambda: seen["ask_approval"] > 2, "the worker to look for the answer")
        seen.clear()
        stage.give("gap")
        eventually(lambda: seen["report"], "the worker to get the program's call")
        polls = seen["ask_approval"]  # they measure time, in which the tool would start
        eventually(lambda: seen["ask_approval"] > polls + 3)
        proxy.holds = lambda request: False

        assert stage.client.answer(request.id, "once")
        assert receipts(asking, asking.result(TIMEOUT)) == [(".1", "terminal", "ok")]
        assert ([it.status for it in finished.result().calls], stage.count_runs()) == (["lost"], 0)


def test_one_that_was_attaching_keeps_the_call_under_its_next_lease(fleet, sleeper, short_leases):
    def sweep():
        workers.request_sweeps(client._context.store, 0)
        return redis.zrange("hermes:leases", 0, -1)

    client, redis = fleet.client(), fleet.redis.admin
    first = fleet.worker("first")
    call = keep_busy(client.session("s"), sleeper)
    second = fleet.worker("second")
    (key,), guest = fleet.keys("environment:*"), guest_of(sleeper)
    guest.suspend()  # so that the second worker is frozen in its handshake
    first.process.terminate()
    eventually(lambda: redis.hget(key, "holder").startswith("second"), "the takeover to begin")
    second.process.send_signal(signal.SIGSTOP)
    eventually(lambda: not sweep(), "it to be reaped")
    second.process.send_signal(signal.SIGCONT)
    eventually(lambda: second.log.count("Taking over") == 2, "it to take the call over again")
    guest.resume()

    assert client.session("s").call("terminal", {"command": "true"}, timeout=TIMEOUT).status == "ok"
    environments, environment_id = "hermes:environments", key.rpartition(":")[2]
    redis.zadd(environments, {environment_id: 0})
    eventually(lambda: sweep() and redis.zscore(environments, environment_id), "the environment's check")
    call.cancel()
    assert outcome_of(call) == ("cancelled", "cancelled")
