"""More threads than connections: a long wait for one is not an outage, and an outage ends every wait."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store import calls
from hermes_tasks.store.connection import Store
from support.sessions import APPEND, Tools
from support.waiting import TIMEOUT, eventually


def one_connection(fleet, reply_timeout):
    return closing(Store(BrokerAddress.parse(fleet.redis.url, "hermes"), 1, reply_timeout))


@pytest.mark.parametrize("reply", ["status_reply", "error_reply"])
def test_threads_wait_past_the_reply_timeout_while_the_broker_answers_others(fleet, reply):
    with one_connection(fleet, 2) as store, ThreadPoolExecutor(30) as threads:

        def hold_the_connection():
            with store.commands() as commands, commands.client() as connection:
                time.sleep(0.1)
                return connection.eval(f"return redis.{reply}('ERR answered')", 0)

        jobs = [threads.submit(hold_the_connection) for _ in range(30)]
        assert {str(it.exception() or it.result()).split()[-1] for it in jobs} == {"answered"}


def test_a_signal_handler_can_use_the_broker_while_its_thread_is_first_in_line(fleet):
    main, is_held, is_handling, answers = threading.get_ident(), threading.Event(), threading.Event(), []
    # The interrupted wait takes the wake-up, so the handler gets the connection only at its timeout.
    with one_connection(fleet, 4) as store, ThreadPoolExecutor(1) as threads:

        def hold_the_connection():
            with store.commands() as commands, commands.client():
                is_held.set()
                eventually(lambda: commands.connection_pool.pool.not_empty._waiters, "a thread to wait")
                signal.pthread_kill(main, signal.SIGUSR1)
                is_handling.wait(TIMEOUT)

        def ping(*_):
            with store.commands() as commands:
                answers.append(commands.ping())

        previous = signal.signal(signal.SIGUSR1, lambda *_: (is_handling.set(), ping()))
        try:
            holder = threads.submit(hold_the_connection)
            assert is_held.wait(TIMEOUT)
            ping()
            holder.result(TIMEOUT)
        finally:
            signal.signal(signal.SIGUSR1, previous)
    assert answers == [True, True]


def test_a_frozen_broker_fails_the_whole_line_and_not_one_thread_after_another(fleet):
    with one_connection(fleet, 1) as store, ThreadPoolExecutor(10 * TIMEOUT) as threads:
        fleet.redis.process.send_signal(signal.SIGSTOP)
        try:
            done, waiting = wait([threads.submit(store.ping) for _ in range(10 * TIMEOUT)], TIMEOUT)
        finally:
            fleet.redis.process.send_signal(signal.SIGCONT)
    assert not waiting
    assert {type(it.exception()) for it in done} == {BrokerUnavailableError}


def test_a_call_is_sent_although_every_attempt_waits_past_the_time_for_sending(fleet, monkeypatch):
    fleet.worker()
    session, submit, outcomes = fleet.client().session("s"), calls.submit, []

    def submit_after_a_wait(*arguments):
        assert len(outcomes) < 10
        time.sleep(0.5)
        outcomes.append((stored := submit(*arguments)).outcome)
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(TIMINGS, "submit_timeout", 0.3)
        patch.setattr(calls, "submit", submit_after_a_wait)
        assert session.call("terminal", APPEND).status == "ok"
    assert (outcomes[0], outcomes[-1]) == ("late", "sent")
    assert Tools(session).sh("cat runs") == "x"
