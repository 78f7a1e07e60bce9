"""Child processes for costly work: their answers, limits, ends and turns."""

import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from hermes_tasks.catalog.registry import ToolRegistry
from hermes_tasks.catalog.view import CatalogView
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.offloading import run_on_output
from hermes_tasks.environments.output import plain_text
from hermes_tasks.masking.masker import NO_MASK
from hermes_tasks.model.listing import Listing, Origin
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload import inline, jobs
from hermes_tasks.offload.jobs import MIB, ChildFailedError, ChildLimits, run_in_child
from hermes_tasks.offload.processes import ForkServer
from hermes_tasks.offload.slots import SlotPool
from hermes_tasks.tools import lint
from hermes_tasks.toolsets.scope import Scope
from support import child_work as work
from support.waiting import TIMEOUT, eventually

DEFAULT = ChildLimits()


@pytest.fixture(scope="module", autouse=True)
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKERS_TOKEN", "s3cret")
        patch.setattr(jobs, "fork_server", ForkServer())
        jobs.fork_server.start()
        yield jobs.fork_server
        jobs.fork_server._requests.close()
        assert jobs.fork_server._process.wait(TIMEOUT) == 0


@pytest.fixture(autouse=True)
def _no_child_is_left(server, monkeypatch):
    monkeypatch.setattr(inline, "_barred_until", {})
    monkeypatch.setattr(jobs, "_QUICK_CPU_SECONDS", 0.1)
    yield
    eventually(lambda: not psutil.Process(server._process.pid).children(), "the children to end")


@pytest.fixture
def threads(tmp_path):
    with ThreadPoolExecutor(16) as threads:
        yield threads
        (tmp_path / "gate").touch()


def of(owner):
    cancel_scope = CancelScope()
    cancel_scope.root_session = owner
    cancel_scope.cancel_after(2 * TIMEOUT, "deadline")
    return cancel_scope


def run(function, *arguments, limits=DEFAULT, until=None, **options):
    return run_in_child(partial(function, *arguments), until or of("a"), "It", limits, **options)


def started(gate):
    return [int(it.name.rpartition("-")[2]) for it in gate.parent.glob(f"{gate.name}-*")]


def test_payloads_travel_both_ways():
    data = bytes(range(256)) * 10_000
    assert run(work.reverse, Payload(data))["reversed"].read() == data[::-1]


def test_a_child_has_nothing_of_the_worker_or_of_an_earlier_child():
    run(work.surroundings, "first")
    kept, variables, descriptors = run(work.surroundings, "second")
    assert (kept, "WORKERS_TOKEN" in variables) == (["second"], False)
    assert descriptors == 4  # the standard three, and the one that lists them


def test_a_refusal_arrives_whole_and_a_bug_with_its_traceback():
    with pytest.raises(CallFailedError) as refusal:
        run(work.refuse)
    with pytest.raises(CallFailedError) as expected:
        work.refuse()
    assert (vars(refusal.value), str(refusal.value)) == (vars(expected.value), str(expected.value))
    with pytest.raises(RuntimeError, match=r"(?s)in fail.*KeyError: 'a bug'"):
        run(work.fail)


def test_a_refusal_frees_the_works_data_without_a_collection():
    payload = Payload(b"x")
    held = weakref.ref(payload)
    gc.disable()
    try:
        with suppress(CallFailedError):
            run(work.refuse, payload)
        del payload
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("job", "limits", "cause"),
    [
        ((work.allocate, 100 * MIB), ChildLimits(memory_bytes=50 * MIB), "memory"),
        ((work.reverse, Payload(bytes(8 * MIB))), ChildLimits(memory_bytes=4 * MIB), "memory"),
        ((work.crash,), DEFAULT, "memory"),
        ((work.spin_in_c,), ChildLimits(cpu_seconds=0.1), "time"),
        ((work.sleep, TIMEOUT), ChildLimits(wall_seconds=0.1), "time"),
        ((work.answer, 2 * MIB), DEFAULT, "answer"),
        ((work.answer, 2 * MIB, Payload), ChildLimits(payload_bytes=MIB), "answer"),
    ],
)
def test_a_limit_ends_only_that_child(job, limits, cause):
    with pytest.raises(ChildFailedError) as failure:
        run(*job, limits=limits)
    assert (failure.value.code, failure.value.cause) == ("limit_exceeded", cause)
    assert run(work.allocate, 30 * MIB, limits=ChildLimits(memory_bytes=50 * MIB)) == 30 * MIB


@pytest.mark.parametrize("code", ["cancelled", "timeout"])
def test_a_cancel_or_a_deadline_kills_the_child(threads, tmp_path, code):
    gate, cancel_scope = tmp_path / "gate", of("a")
    if code == "timeout":
        run(work.pid)  # so that the server has imported the module
        cancel_scope.cancel_after(1.5, "deadline")
    job = threads.submit(run, work.wait_for, gate, until=cancel_scope)
    [pid] = eventually(lambda: started(gate))
    if code == "cancelled":
        cancel_scope.cancel("requested")
    assert (job.exception(TIMEOUT).code, psutil.pid_exists(pid)) == (code, False)


def test_a_killed_server_takes_its_children_and_is_replaced(server, threads, tmp_path):
    job = threads.submit(run, work.wait_for, tmp_path / "gate")
    child = psutil.Process(*eventually(lambda: started(tmp_path / "gate")))
    server._process.kill()
    assert job.exception(TIMEOUT).cause == "start"
    assert child.wait(TIMEOUT) == -signal.SIGKILL  # the tests adopt orphans
    assert run(work.pid) != os.getpid()


def test_small_work_runs_inline_until_it_proves_slow(monkeypatch):
    monkeypatch.setattr(inline, "MAX_CPU_SECONDS", 0.1)  # more than a collection takes
    for _ in range(3):
        assert run(work.pid, is_small=True) == os.getpid()
        assert run(work.spin, 0.15, is_small=True) != os.getpid()
    assert run(work.pid, is_small=True) != os.getpid()
    assert run(work.pid, is_small=True, until=of("b")) == os.getpid()


def test_of_a_sessions_slow_small_jobs_only_the_first_few_run_inline(threads):
    slow = [threads.submit(run, work.spin, 0.05, int, is_small=True) for _ in range(5)]
    assert run(work.pid, is_small=True, until=of("quiet")) == os.getpid()
    assert [it.result(TIMEOUT) for it in slow].count(os.getpid()) == 3


def test_a_sessions_many_small_jobs_take_one_place_in_line(monkeypatch):
    monkeypatch.setattr(inline, "_CANCEL_POLL_INTERVAL", TIMEOUT)  # a check moves a job to the back
    order, arrived = [], []

    def take_turn(owner):
        arrived.append(owner)
        with inline.hold_slot(of(owner)):
            order.append(owner)
            time.sleep(0.01)

    with ThreadPoolExecutor(51) as crowd, inline.hold_slot(of("first")):
        for count, owner in enumerate(["busy"] * 50 + ["quiet"], 1):
            crowd.submit(take_turn, owner)
            eventually(lambda count=count: len(arrived) == count)
    assert (len(order), order.index("quiet") < 25) == (51, True), order


def test_a_cancel_ends_each_wait_for_the_inline_turn(threads, monkeypatch):
    monkeypatch.setattr(inline, "_SLOT_TIMEOUT", 2 * TIMEOUT)
    call = SimpleNamespace(cancel_scope=of("a"), mask=NO_MASK)

    def take_turn():
        with inline.hold_slot(call.cancel_scope):
            return "done"

    with inline.hold_slot(of("busy")):
        job = threads.submit(run, work.pid, is_small=True, until=call.cancel_scope)
        output = threads.submit(run_on_output, call, partial(plain_text, b"a" * 2000), 2000)
        turn = threads.submit(take_turn)
        call.cancel_scope.cancel("requested")
        assert job.exception(TIMEOUT).code == "cancelled"
        assert (output.result(TIMEOUT), turn.result(TIMEOUT)) == ("a" * 2000, "done")
    assert run(work.pid, is_small=True) == os.getpid()


def test_a_worker_that_is_short_of_processes_gives_no_verdict_on_data(monkeypatch):
    monkeypatch.setattr(jobs.fork_server, "fork", Mock(side_effect=BlockingIOError))
    broken = Payload(b"[" + b"1," * 50_000)
    assert lint.check("a.json", broken, of("a"))["status"] == "skipped"
    with pytest.raises(ChildFailedError, match="short of processes"):
        lint.check_or_raise("a.json", broken, of("a"))


def test_a_near_name_among_thousands_is_found_in_a_child(monkeypatch):
    origin = Origin("mcp", "many")
    listings = [Listing(name=f"list_the_items_of_{it * 7919}", parameters={}) for it in range(3000)]
    registry = ToolRegistry(origin, "", listings, print)
    provider = SimpleNamespace(origin=origin, problem=None, wait_for_registry=lambda *_: registry)
    view = CatalogView([provider], Scope((), (), (), (origin,), (), frozenset(), False), of("a"))
    monkeypatch.setattr(jobs.fork_server, "fork", fork := Mock(wraps=jobs.fork_server.fork))
    assert view.suggest_names("list_the_itmes_of_791900", [])[0] == "mcp__many__list_the_items_of_791900"
    assert fork.call_count == 1


def test_one_sessions_costly_jobs_leave_room_for_another(threads, tmp_path):
    gate = tmp_path / "gate"
    costly = [threads.submit(run, work.wait_for, gate, until=of("busy")) for _ in range(5)]
    eventually(lambda: len(started(gate)) >= 3)
    run(work.spin, 0.5, until=of("quiet"))  # too long for a short try
    assert not any(it.done() for it in costly)
    gate.touch()
    assert [it.result(TIMEOUT) for it in costly] == [None] * 5


def test_a_cheap_job_passes_when_every_slot_is_taken(threads, tmp_path):
    gate = tmp_path / "gate"
    costly = [threads.submit(run, work.wait_for, gate, until=of(name)) for name in "abcd"]
    eventually(lambda: len(started(gate)) == 4)
    assert run(work.allocate, 10, until=of("quiet")) == 10
    longer = threads.submit(run, work.spin, 0.5, until=of("quiet"))
    eventually(lambda: jobs._slots._waiting and not jobs._quick_slots._held, "the job to wait for a slot")
    assert not any(it.done() for it in (*costly, longer))
    gate.touch()
    assert longer.result(TIMEOUT) != os.getpid()


def test_the_session_that_has_used_least_goes_next_and_a_cancel_leaves_the_queue(threads):
    slots, order = SlotPool(2), []

    def take(cancel_scope):
        with slots.hold(1, cancel_scope):
            order.append(cancel_scope.root_session)

    take(of("used"))
    waiting = [of(name) for name in ("used", "leaves", "fresh")]
    with slots.hold(1, of("stays")), ExitStack() as other:
        other.enter_context(slots.hold(1, of("goes")))
        turns = []
        for cancel_scope in waiting:
            turns.append(threads.submit(take, cancel_scope))
            eventually(lambda: len(slots._waiting) == len(turns))
        waiting[1].cancel("requested")
        assert turns[1].exception(TIMEOUT).code == "cancelled"
        other.close()
        turns[0].result(TIMEOUT)
    assert order == ["used", "fresh", "used"]
