"""The memory budget and payloads, which bound what a worker keeps in memory."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks.common.budget import UNCOUNTED_BYTES, MemoryBudget
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, MAX_INLINE_PAYLOADS, Payload
from hermes_tasks.model.result import CallFailedError
from support.waiting import TIMEOUT, eventually

CAPACITY = 8 * UNCOUNTED_BYTES
HUGE = 10 * CAPACITY


def scope_for(session, seconds=TIMEOUT):
    cancel_scope = CancelScope()
    cancel_scope.root_session = session
    cancel_scope.cancel_after(seconds, "deadline")
    return cancel_scope


def is_granted_to_another_thread(budget, size, session):
    def reserve():
        with budget.reserve(size, scope_for(session, 0.05)):
            pass

    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(reserve).exception()
    assert error is None or error.code == "timeout"
    return error is None


def test_a_session_that_holds_all_it_can_leaves_room_for_another():
    budget = MemoryBudget(CAPACITY)
    with budget.reserve(HUGE, scope_for("greedy")), budget.reserve(CAPACITY // 2, scope_for("greedy")):
        assert not is_granted_to_another_thread(budget, 2 * UNCOUNTED_BYTES, "greedy")
        assert not is_granted_to_another_thread(budget, HUGE, "other")
        assert is_granted_to_another_thread(budget, CAPACITY // 2, "other")
        assert is_granted_to_another_thread(budget, UNCOUNTED_BYTES, "greedy")
    assert is_granted_to_another_thread(budget, HUGE, "other")


def test_the_thread_that_is_over_the_budget_can_always_have_more():
    budget = MemoryBudget(CAPACITY)
    with budget.reserve(HUGE, scope_for("a")), budget.reserve(HUGE, scope_for("a", 0.05)):
        assert not is_granted_to_another_thread(budget, HUGE, "a")


def test_waiting_sessions_are_served_round_robin():
    budget, order, threads = MemoryBudget(CAPACITY), [], []

    def use(session):
        with budget.reserve(HUGE, scope_for(session)):
            order.append(session)

    with budget.reserve(HUGE, scope_for("first")):
        for session in "aaabb":
            threads.append(threading.Thread(target=use, args=[session]))
            threads[-1].start()
            eventually(lambda: len(budget._waiting) == len(threads), "it to wait")
    for thread in threads:
        thread.join()
    assert "".join(order) == "ababa"


def test_an_error_in_the_block_gives_the_memory_back():
    budget = MemoryBudget(CAPACITY)
    with pytest.raises(CallFailedError), budget.reserve(HUGE, scope_for("a")):
        raise CallFailedError("tool_failed", "It failed.")
    assert is_granted_to_another_thread(budget, HUGE, "b")


def test_many_payloads_take_no_more_memory_than_a_few():
    tracemalloc.start()
    try:
        payloads = [Payload([b"%5d" % it, bytes(INLINE_BYTES - 5)]) for it in range(2 * MAX_INLINE_PAYLOADS)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.2 * MAX_INLINE_PAYLOADS * INLINE_BYTES
    assert [it.read() for it in payloads] == [
        b"%5d" % it + bytes(INLINE_BYTES - 5) for it in range(2 * MAX_INLINE_PAYLOADS)
    ]
