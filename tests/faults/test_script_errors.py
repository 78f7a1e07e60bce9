"""Errors in Lua scripts, which are not retried, and outages of Redis, which are."""

import uuid
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from hermes_tasks import BrokerUnavailableError
from hermes_tasks.model.errors import StoreError
from hermes_tasks.store import scripts
from hermes_tasks.store.connection import retry_while_unavailable
from hermes_tasks.store.feed import CallFeed
from support.sessions import APPEND, Tools, keep_busy, outcome_of, run_until
from support.waiting import TIMEOUT, eventually

ABORTED = ("lost", "broker_reset")


@pytest.fixture
def tools(module_fleet):
    with module_fleet.client() as client:
        session = client.session(uuid.uuid4().hex)
        yield Tools(session)
        assert Tools(client.session("bystander")).sh("echo fine") == "fine"


@contextmanager
def damaged(fleet, name):
    """Put a string where a script expects another type."""
    fleet.redis.admin.set(f"hermes:{name}", "damaged", ex=600)
    yield
    fleet.redis.admin.delete(f"hermes:{name}")


def holders(fleet, call, *patterns):
    """Return the keys of the sets of unfinished calls that contain this call."""
    names = fleet.keys(*patterns or ("lease:*:calls", "*:admitted", "session:*:calls"))
    return [it for it in names if fleet.redis.admin.sismember(it, call.id)]


def test_a_call_ends_though_the_script_that_ends_calls_fails(module_fleet, tools, tmp_path):
    call = run_until(tools.session, tmp_path / "go")
    with damaged(module_fleet, "audit:default"):
        (tmp_path / "go").touch()
        assert outcome_of(call) == ABORTED
    assert "The broker failed on the call" in call.result().error.message
    assert "The script finish failed" in module_fleet.workers[0].log
    assert holders(module_fleet, call) == []


def test_a_call_that_cannot_be_audited_does_not_run(module_fleet, tools):
    with damaged(module_fleet, "audit:default"):
        assert outcome_of(tools.session.submit("terminal", APPEND)) == ABORTED
    assert tools.sh("ls") == ""


@pytest.mark.parametrize("part", ["", ":events", ":audited", ":waiters"])
def test_a_cancel_ends_a_call_whose_record_is_damaged(module_fleet, tools, sleeper, part):
    call = keep_busy(tools.session, sleeper, timeout=60)
    module_fleet.redis.admin.set(f"hermes:call:{call.id}{part}", "damaged", ex=600)
    call.cancel()
    eventually(lambda: not holders(module_fleet, call, "lease:*:calls"), "the call to end")
    assert outcome_of(call)[0] in ("lost", "cancelled")
    eventually(lambda: not sleeper.count(), "its command to be killed")


def test_a_damaged_environment_fails_its_own_calls_at_once(module_fleet, tools):
    with damaged(module_fleet, "profile:default:environments"):
        result = tools.terminal(command="true")
    assert (result.error.code, result.error.details["started"]) == ("backend_unavailable", False)
    assert tools.sh("echo again") == "again"


def test_a_submit_that_fails_leaves_nothing_behind(module_fleet, tools):
    with damaged(module_fleet, "recent"), pytest.raises(StoreError, match=r"WRONGTYPE.*common\.lua:\d+"):
        tools.session.submit("terminal", APPEND, idempotency_key="once")
    assert tools.session.call("terminal", APPEND, idempotency_key="once", timeout=TIMEOUT).status == "ok"


def test_damaged_records_stop_no_heartbeat_reaping_or_feed(module_fleet, tools):
    admin, worker = module_fleet.redis.admin, module_fleet.workers[0]
    feed = CallFeed(tools.session._core.context.store, datetime.now(UTC))
    admin.sadd("hermes:audited", "other")
    with (
        damaged(module_fleet, "call:bad"),
        damaged(module_fleet, "lease:dead"),
        damaged(module_fleet, "audit:other"),
    ):
        admin.zadd("hermes:queued", {"bad": "+inf"})
        call = tools.session.submit("terminal", {"command": "true"})
        assert outcome_of(call) == ("ok", None)
        assert (call.id, "ok") in [(it.id, it.status) for it in feed.read()]
        admin.zadd("hermes:queued", {"bad": 0})
        admin.zadd("hermes:leases", {"dead": 0})
        eventually(lambda: not admin.exists("hermes:queued", "hermes:lease:dead"), "both to be cleared")
    eventually(lambda: "A step of the script heartbeat failed" in worker.log)
    assert "no longer knows this worker" not in worker.log


@pytest.mark.parametrize(
    ("source", "is_outage"),
    [
        ("return nothing.field", False),
        ("this is not Lua", False),
        ("cjson.decode('{')", False),
        ("redis.call('NO-SUCH-COMMAND')", False),
        ("redis.call('INCRBY', key('n'), 'x')", False),
        ("error('LOADING is only a word here')", False),
        *(
            (f"error({{err = '{code} for now'}})", True)
            for code in (
                "LOADING",
                "READONLY",
                "OOM",
                "MISCONF",
                "NOREPLICAS",
                "BUSY",
                "MASTERDOWN",
                "TRYAGAIN",
            )
        ),
    ],
)
def test_only_an_outage_is_tried_again(module_fleet, monkeypatch, source, is_outage):
    name, real, tries = uuid.uuid4().hex, scripts._read_file, []
    monkeypatch.setattr(
        scripts, "_read_file", lambda it: f"{source}\n" if it == f"scripts/{name}" else real(it)
    )
    with module_fleet.client() as client, pytest.raises(BrokerUnavailableError if is_outage else StoreError):
        retry_while_unavailable(
            lambda: tries.append(1) or client._context.store.run(name), lambda: len(tries) < 2
        )
    assert len(tries) == 1 + is_outage


def test_a_result_waits_while_redis_refuses_writes(module_fleet, tools, tmp_path):
    admin, call = module_fleet.redis.admin, run_until(tools.session, tmp_path / "go")
    admin.config_set("min-replicas-to-write", 1)
    (tmp_path / "go").touch()
    with pytest.raises(TimeoutError):
        call.result(0.6)
    admin.config_set("min-replicas-to-write", 0)
    assert outcome_of(call) == ("ok", None)
