import pytest

from support.sessions import APPEND, Tools, keep_busy, outcome_of, run_until
from support.waiting import TIMEOUT, eventually

SCOPES = pytest.mark.parametrize("scope", ["limits", "limits.session"])


def limited(scope="limits", terminal=None, **limits):
    limits = {"session": limits} if scope == "limits.session" else limits
    return {"default": {"limits": limits, "terminal": terminal or {}}, "other": {}}


def sessions_for(scope, client):
    """Two sessions that share the scope's limits, and one that does not."""
    first = client.session("first")
    if scope == "limits":
        return first, client.session("second"), client.session("first", profile="other")
    return first, first.delegate("child"), client.session("second")


def refusal_of(call):
    result = call.result(0)
    assert (result.status, result.error.code, result.error.details["started"]) == (
        "error",
        "overloaded",
        False,
    )
    assert f"Retry in {result.error.details['retry_after']} s" in result.text
    return result.error.details["limit"], result.error.details["retry_after"]


@SCOPES
def test_calls_past_the_concurrency_limit_wait_for_a_slot_across_workers(fleet, scope):
    for worker in [fleet.start_worker(profiles=limited(scope, concurrent_calls=3)) for _ in range(2)]:
        worker.ready()
    (folder := fleet.folder / "running").mkdir()
    *sessions, outsider = sessions_for(scope, fleet.client())
    command = f"cd {folder}; touch $$; until [ -e ../running.go ]; do sleep .05; done; ls | wc -l; rm $$"
    calls = [session.submit("terminal", {"command": command}) for _ in range(8) for session in sessions]
    eventually(lambda: len(list(folder.iterdir())) == 3)
    assert Tools(outsider).sh(f"ls {folder} | wc -l; touch {folder}.go") == "3"
    assert max(int(call.result(TIMEOUT).value["output"]) for call in calls) <= 3
    assert fleet.keys("*:admitted", "*:waiting", "*:turns", "queued") == []


def test_a_sessions_calls_start_in_order_and_sessions_are_served_round_robin(fleet):
    fleet.worker(profiles=limited(concurrent_calls=1))
    client, ledger = fleet.client(), fleet.folder / "ledger"
    run_until(client.session("a"), fleet.folder / "go")
    names = ["a1", "a2", "a3", "a4", "b1", "b2"]
    calls = [client.session(it[0]).submit("terminal", {"command": f"echo {it} >> {ledger}"}) for it in names]
    calls[1].cancel()
    (fleet.folder / "go").touch()
    assert [call.result(TIMEOUT).status for call in calls].count("ok") == 5
    assert ledger.read_text().split() == ["a1", "b1", "a3", "b2", "a4"]


@SCOPES
def test_a_full_queue_refuses_at_once_and_frees_the_idempotency_key(fleet, scope):
    fleet.worker(profiles=limited(scope, concurrent_calls=1, queued_calls=2))
    client = fleet.client()
    first, second, outsider = sessions_for(scope, client)
    run_until(first, fleet.folder / "go")
    waiting = [session.submit("terminal", APPEND) for session in (first, second)]
    refused = second.submit("terminal", APPEND, idempotency_key="k")
    assert refusal_of(refused)[0] == refusal_of(client.get_call(refused.id))[0] == f"{scope}.queued_calls"
    assert [event.type for event in refused.events()] == ["finished"]
    Tools(outsider).sh(f"touch {fleet.folder}/go")
    assert [outcome_of(call) for call in waiting] == [("ok", None)] * 2
    assert second.call("terminal", APPEND, idempotency_key="k").status == "ok"


@SCOPES
def test_the_rate_counts_the_last_minute_and_not_a_repeat_of_a_key(fleet, scope):
    fleet.worker(profiles=limited(scope, calls_per_minute=2))
    first, second, outsider = sessions_for(scope, fleet.client())
    assert [it.call("terminal", APPEND, idempotency_key="k").status for it in (first, second) * 2] == [
        "ok"
    ] * 4
    (arrivals,), redis = fleet.keys("*:arrivals"), fleet.redis.admin

    def age_the_earliest(seconds):
        redis.lset(arrivals, -1, int(redis.lindex(arrivals, -1)) - seconds * 1000)

    age_the_earliest(20)
    limit, retry_after = refusal_of(first.submit("terminal", APPEND))
    assert (limit, 10 < retry_after <= 40) == (f"{scope}.calls_per_minute", True)
    assert outsider.call("terminal", APPEND).status == "ok"
    age_the_earliest(retry_after)
    assert [first.call("terminal", APPEND).status for _ in range(2)] == ["ok", "error"]
    first.close()
    assert len(fleet.environments()) == (2 if scope == "limits" else 1)


def test_environments_are_limited_however_many_race_and_a_replacement_needs_no_room(fleet, tmp_path):
    for worker in [fleet.start_worker(profiles=limited(environments=2)) for _ in range(2)]:
        worker.ready()
    client = fleet.client()
    sessions = [client.session(str(number)) for number in range(6)]
    calls = {session: session.submit("terminal", APPEND, idempotency_key="k") for session in sessions}
    served = [session for session, call in calls.items() if call.result(TIMEOUT).status == "ok"]
    refused = [session for session in sessions if session not in served]
    assert {refusal_of(calls[session])[0] for session in refused} == {"limits.environments"}
    assert min(refusal_of(calls[session])[1] for session in refused) > 250  # of the 300 s that they can idle
    assert len(served) == len(fleet.site.environments(fleet)) == 2
    assert Tools(client.session(served[0].id, cwd=tmp_path)).sh("pwd") == str(tmp_path)
    served[1].close()
    assert refused[0].call("terminal", APPEND, idempotency_key="k").status == "ok"


@pytest.mark.parametrize("held_by", ["its limit", "a full worker"])
def test_a_call_that_waits_too_long_times_out_unstarted_with_nobody_waiting(fleet, sleeper, held_by):
    call_limit, concurrency = (1, 64) if held_by == "its limit" else (64, 1)
    fleet.worker(
        profiles=limited(concurrent_calls=call_limit, queue_timeout=2), pool={"concurrency": concurrency}
    )
    client = fleet.client()
    busy, session = keep_busy(client.session("busy"), sleeper), client.session("s")
    call = session.submit("terminal", APPEND, idempotency_key="k")
    eventually(lambda: fleet.redis.admin.hget(f"hermes:call:{call.id}", "status"))
    result = call.result(0)
    assert (result.status, result.error.details) == ("timeout", {"reason": "queue_timeout", "started": False})
    assert (busy.cancel(), Tools(session).sh("ls")) == (True, "")
    assert session.call("terminal", APPEND, idempotency_key="k").status == "ok"


@SCOPES
def test_a_raised_limit_applies_to_calls_that_are_waiting(fleet, sleeper, scope):
    worker = fleet.worker(profiles=limited(scope, concurrent_calls=1))
    session = fleet.client().session("s")
    keep_busy(session, sleeper)
    waiting = session.submit("terminal", APPEND)
    fleet.site.write_config(worker.config, limited(scope, concurrent_calls=2))
    assert outcome_of(waiting) == ("ok", None)


def test_a_program_at_the_limit_still_makes_its_own_calls(fleet):
    fleet.worker(profiles=limited(concurrent_calls=1, calls_per_minute=1), pool={"concurrency": 1})
    assert Tools(fleet.client().session("s")).run("print(terminal('echo 1')['output'])") == "1\n"


def test_a_record_that_has_expired_unfinished_frees_its_slot(fleet):
    fleet.worker(profiles=limited(concurrent_calls=1))
    fleet.redis.admin.sadd("hermes:profile:default:admitted", "expired")
    assert Tools(fleet.client().session("s")).sh("echo 1") == "1"


def test_large_arguments_are_limited_in_all_and_one_always_fits(fleet):
    fleet.worker(profiles=limited(concurrent_calls=1, argument_megabytes=1))
    session, large = fleet.client().session("s"), {"path": "f", "content": "x" * 2**21}
    run_until(session, fleet.folder / "go")
    first, second = session.submit("write_file", large), session.submit("write_file", large)
    small = session.submit("terminal", APPEND)
    assert refusal_of(second)[0] == "limits.argument_megabytes"
    (fleet.folder / "go").touch()
    assert [outcome_of(first), outcome_of(small)] == [("ok", None)] * 2
    assert session.call("write_file", large).status == "ok"


def test_calls_that_come_before_the_first_worker_keep_to_its_limits(fleet):
    worker = fleet.start_worker(profiles=limited(concurrent_calls=1))
    session = fleet.client().session("s")
    calls = [
        session.submit("terminal", {"command": "mkdir busy && sleep .1 && rmdir busy"}) for _ in range(4)
    ]
    worker.ready()
    assert [call.result(TIMEOUT).value["exit_code"] for call in calls] == [0] * 4
