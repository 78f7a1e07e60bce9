"""Threads that act as gateways: they submit, cancel and close at random."""

import random
import threading
import time
from contextlib import suppress

from chaos import workloads
from hermes_tasks import BrokerUnavailableError, ExecError, Result, UnknownCallError

RESULT_TIMEOUT = 120


class Callers:
    """Makes calls from any number of threads, and pauses when it has made as many as `allow` permits.

    `slow_share` of the calls run for seconds. Unless `interferes`, no call is cancelled or given a deadline.
    """

    def __init__(self, client, profiles, history, *, slow_share, interferes=True):
        self.sessions = {
            (profile, str(number)): client.session(str(number), profile=profile)
            for profile in profiles
            for number in range(3)
        }
        self.made = 0
        self._client, self._history = client, history
        self._slow_share, self._interferes = slow_share, interferes
        self._allowed, self._is_last = 0, False
        self._changed = threading.Condition()

    def allow(self, total, *, is_last=False):
        with self._changed:
            self._allowed, self._is_last = total, is_last
            self._changed.notify_all()

    def run(self, seed):
        rng = random.Random(seed)
        while count := self._reserve_calls(rng.choice([1, 1, 2, 3, 6])):
            name = rng.choice(list(self.sessions))
            works = [self._choose(rng) for _ in range(count)]
            entries = [self._submit(name, it, rng) for it in works if it.work.tool != "exec"]
            with suppress(BrokerUnavailableError):
                if self._interferes and entries and rng.random() < 0.15:
                    time.sleep(rng.random() * rng.choice([0.05, 0.05, 2 * self._slow_share]))
                    rng.choice(entries).call.cancel()
                elif self._interferes and rng.random() < 0.01:
                    self.close(name)
            for entry in works:
                if entry.work.tool == "exec":
                    self._exec(name, entry)
            for entry in entries:
                finish(entry)

    def close(self, name):
        """Close a session, so that its next call starts an environment."""
        self._client.session(name[1], profile=name[0]).close()

    def _reserve_calls(self, wanted):
        with self._changed:
            self._changed.wait_for(lambda: self.made < self._allowed or self._is_last)
            count = max(0, min(wanted, self._allowed - self.made))
            self.made += count
            return count

    def _choose(self, rng):
        entry = self._history.begin()
        entry.work = workloads.choose(self._history.ledger, entry.token, rng, self._slow_share)
        return entry

    def _exec(self, name, entry):
        """Run `session.exec`, and record its outcome as a result. It has no `Call` whose events to follow."""
        try:
            done = self.sessions[name].exec(entry.work.arguments["command"], stdin=entry.work.stdin)
        except ExecError as error:
            entry.result = error.result
        except BrokerUnavailableError:
            pass  # it may or may not have been accepted
        else:
            output = done.stdout.decode() if done.stderr == entry.work.stdin else "The input was changed."
            entry.result = Result(status="ok", value={"output": output, "exit_code": done.exit_code})
        entry.ended = time.time()

    def _submit(self, name, entry, rng):
        """Submit a call, trying new ones until the broker accepts one."""
        deadline = time.monotonic() + RESULT_TIMEOUT
        while True:
            work = entry.work
            timeout = rng.random() / 5 if self._interferes and rng.random() < 0.05 else None
            try:
                entry.call = self.sessions[name].submit(work.tool, work.arguments, timeout=timeout)
            except BrokerUnavailableError as error:
                entry.was_never_sent = "never will be" not in str(error)
                assert time.monotonic() < deadline, "The broker has not healed."
                time.sleep(0.3)
                entry = self._history.begin()
                entry.work = workloads.quick_command(self._history.ledger, entry.token, rng)
            else:
                return entry


def finish(entry):
    """Follow a call's events as they come, and record them with its result."""
    with suppress(UnknownCallError):
        entry.events = list(entry.call.events(timeout=RESULT_TIMEOUT))
    entry.result, entry.ended = entry.call.result(RESULT_TIMEOUT), time.time()
