"""Child processes for costly work: their answers, limits, ends and futures."""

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
        (tmp_path / "release_file").touch()


def scope_of(session):
    cancel_scope = CancelScope()
    cancel_scope.root_session = session
    cancel_scope.cancel_after(2 * TIMEOUT, "deadline")
    return cancel_scope


def run(function, *arguments, limits=DEFAULT, until=None, **options):
    return run_in_child(partial(function, *arguments), until or scope_of("a"), "It", limits, **options)


def started(release_file):
    return [int(it.name.rpartition("-")[2]) for it in release_file.parent.glob(f"{release_file.name}-*")]


def test_payloads_travel_both_ways():
    data = bytes(range(256)) * 10_000
    assert run(work.reverse, Payload(data))["reversed"].read() == data[::-1]


def test_a_child_has_nothing_of_the_worker_or_of_an_earlier_child():
    run(work.surroundings, "first")
    kept, variables, descriptors = run(work.surroundings, "second")
    assert (kept, "WORKERS_TOKEN" in variables) == (["second"], False)
    assert descriptors == 4  # the standard three, and the one that lists them


def test_a_call_error_arrives_intact_and_a_bug_with_its_traceback():
    with pytest.raises(CallFailedError) as refusal:
        run(work.refuse)
    with pytest.raises(CallFailedError) as expected:
        work.refuse()
    assert (vars(refusal.value), str(refusal.value)) == (vars(expected.value), str(expected.value))
    with pytest.raises(RuntimeError, match=r"(?s)in fail.*KeyError: 'a bug'"):
        run(work.fail)


def test_a_call_error_frees_the_arguments_without_a_garbage_collection():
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
    release_file, cancel_scope = tmp_path / "release_file", scope_of("a")
    if code == "timeout":
        run(work.pid)  # so that the server has imported the module
        cancel_scope.cancel_after(1.5, "deadline")
    job = threads.submit(run, work.wait_for, release_file, until=cancel_scope)
    [pid] = eventually(lambda: started(release_file))
    if code == "cancelled":
        cancel_scope.cancel("requested")
    assert (job.exception(TIMEOUT).code, psutil.pid_exists(pid)) == (code, False)


def test_killing_the_fork_server_kills_its_children_and_it_is_restarted(server, threads, tmp_path):
    job = threads.submit(run, work.wait_for, tmp_path / "release_file")
    child = psutil.Process(*eventually(lambda: started(tmp_path / "release_file")))
    server._process.kill()
    assert job.exception(TIMEOUT).cause == "start"
    assert child.wait(TIMEOUT) == -signal.SIGKILL  # the tests adopt orphans
    assert run(work.pid) != os.getpid()


def test_small_work_runs_inline_until_it_proves_slow(monkeypatch):
    monkeypatch.setattr(inline, "MAX_CPU_SECONDS", 0.1)  # longer than a garbage collection
    for _ in range(3):
        assert run(work.pid, is_small=True) == os.getpid()
        assert run(work.spin, 0.15, is_small=True) != os.getpid()
    assert run(work.pid, is_small=True) != os.getpid()
    assert run(work.pid, is_small=True, until=scope_of("b")) == os.getpid()


def test_of_a_sessions_slow_small_jobs_only_the_first_few_run_inline(threads):
    slow = [threads.submit(run, work.spin, 0.05, int, is_small=True) for _ in range(5)]
    assert run(work.pid, is_small=True, until=scope_of("quiet")) == os.getpid()
    assert [it.result(TIMEOUT) for it in slow].count(os.getpid()) == 3


def test_a_sessions_many_small_jobs_queue_for_the_slot_one_at_a_time(monkeypatch):
    monkeypatch.setattr(inline, "_CANCEL_POLL_INTERVAL", TIMEOUT)  # each poll would requeue a job
    order, arrived = [], []

    def use_slot(session):
        arrived.append(session)
        with inline.hold_slot(scope_of(session)):
            order.append(session)
            time.sleep(0.01)

    with ThreadPoolExecutor(51) as thread_pool, inline.hold_slot(scope_of("first")):
        for count, session in enumerate(["busy"] * 50 + ["quiet"], 1):
            thread_pool.submit(use_slot, session)
            eventually(lambda count=count: len(arrived) == count)
    assert (len(order), order.index("quiet") < 25) == (51, True), order


def test_a_cancel_ends_each_wait_for_the_inline_slot(threads, monkeypatch):
    monkeypatch.setattr(inline, "_SLOT_TIMEOUT", 2 * TIMEOUT)
    context = SimpleNamespace(cancel_scope=scope_of("a"), mask=NO_MASK)

    def use_slot():
        with inline.hold_slot(context.cancel_scope):
            return "done"

    with inline.hold_slot(scope_of("busy")):
        job = threads.submit(run, work.pid, is_small=True, until=context.cancel_scope)
        output = threads.submit(run_on_output, context, partial(plain_text, b"a" * 2000), 2000)
        slot_user = threads.submit(use_slot)
        context.cancel_scope.cancel("requested")
        assert job.exception(TIMEOUT).code == "cancelled"
        assert (output.result(TIMEOUT), slot_user.result(TIMEOUT)) == ("a" * 2000, "done")
    assert run(work.pid, is_small=True) == os.getpid()


def test_a_worker_that_is_short_of_processes_gives_no_verdict_on_data(monkeypatch):
    monkeypatch.setattr(jobs.fork_server, "fork", Mock(side_effect=BlockingIOError))
    broken = Payload(b"[" + b"1," * 50_000)
    assert lint.check("a.json", broken, scope_of("a"))["status"] == "skipped"
    with pytest.raises(ChildFailedError, match="short of processes"):
        lint.check_or_raise("a.json", broken, scope_of("a"))


def test_a_near_name_among_thousands_is_found_in_a_child(monkeypatch):
    origin = Origin("mcp", "many")
    listings = [Listing(name=f"list_the_items_of_{it * 7919}", parameters={}) for it in range(3000)]
    registry = ToolRegistry(origin, "", listings, print)
    provider = SimpleNamespace(origin=origin, problem=None, wait_for_registry=lambda *_: registry)
    view = CatalogView([provider], Scope((), (), (), (origin,), (), frozenset(), False), scope_of("a"))
    monkeypatch.setattr(jobs.fork_server, "fork", fork := Mock(wraps=jobs.fork_server.fork))
    assert view.suggest_names("list_the_itmes_of_791900", [])[0] == "mcp__many__list_the_items_of_791900"
    assert fork.call_count == 1


def test_one_sessions_costly_jobs_leave_room_for_another(threads, tmp_path):
    release_file = tmp_path / "release_file"
    costly = [threads.submit(run, work.wait_for, release_file, until=scope_of("busy")) for _ in range(5)]
    eventually(lambda: len(started(release_file)) >= 3)
    run(work.spin, 0.5, until=scope_of("quiet"))  # too long for a short try
    assert not any(it.done() for it in costly)
    release_file.touch()
    assert [it.result(TIMEOUT) for it in costly] == [None] * 5


def test_a_cheap_job_runs_when_every_slot_is_taken(threads, tmp_path):
    release_file = tmp_path / "release_file"
    costly = [threads.submit(run, work.wait_for, release_file, until=scope_of(name)) for name in "abcd"]
    eventually(lambda: len(started(release_file)) == 4)
    assert run(work.allocate, 10, until=scope_of("quiet")) == 10
    longer = threads.submit(run, work.spin, 0.5, until=scope_of("quiet"))
    eventually(lambda: jobs._slots._waiting and not jobs._quick_slots._held, "the job to wait for a slot")
    assert not any(it.done() for it in (*costly, longer))
    release_file.touch()
    assert longer.result(TIMEOUT) != os.getpid()


def test_the_session_that_has_used_least_goes_next_and_a_cancel_leaves_the_queue(threads):
    slots, order = SlotPool(2), []

    def take(cancel_scope):
        with slots.hold(1, cancel_scope):
            order.append(cancel_scope.root_session)

    take(scope_of("used"))
    waiting = [scope_of(name) for name in ("used", "leaves", "fresh")]
    with slots.hold(1, scope_of("stays")), ExitStack() as other:
        other.enter_context(slots.hold(1, scope_of("goes")))
        futures = []
        for cancel_scope in waiting:
            futures.append(threads.submit(take, cancel_scope))
            eventually(lambda: len(slots._waiting) == len(futures))
        waiting[1].cancel("requested")
        assert futures[1].exception(TIMEOUT).code == "cancelled"
        other.close()
        futures[0].result(TIMEOUT)
    assert order == ["used", "fresh", "used"]
