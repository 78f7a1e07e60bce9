"""Threads that act as gateways: they submit, cancel and close at random."""

import random
import threading
import time
from contextlib import suppress

from hermes_tasks import BrokerUnavailableError

RESULT_TIMEOUT = 120
PROGRAM = "assert terminal({!r})['exit_code'] == 0"


class Callers:
    """Makes calls from any number of threads, and pauses when it has made as many as `allow` permits."""

    def __init__(self, client, profiles, history):
        self.sessions = {
            (profile, str(number)): client.session(str(number), profile=profile)
            for profile in profiles
            for number in range(3)
        }
        self.made = 0
        self._client, self._history = client, history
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
            entries = [self._submit(name, rng) for _ in range(count)]
            with suppress(BrokerUnavailableError):
                if rng.random() < 0.15:
                    time.sleep(rng.random() / 20)
                    rng.choice(entries).call.cancel()
                elif rng.random() < 0.01:
                    self._client.session(name[1], profile=name[0]).close()
            for entry in entries:
                entry.result = entry.call.result(RESULT_TIMEOUT)

    def _reserve_calls(self, wanted):
        with self._changed:
            self._changed.wait_for(lambda: self.made < self._allowed or self._is_last)
            count = max(0, min(wanted, self._allowed - self.made))
            self.made += count
            return count

    def _submit(self, name, rng):
        """Submit a call, trying new ones until the broker accepts one. `made` counts only accepted calls."""
        deadline = time.monotonic() + RESULT_TIMEOUT
        while True:
            entry = self._history.begin()
            before, after = rng.choices(["", "sleep .05", "sleep .4"], [6, 3, 1], k=2)
            command = "\n".join([before, self._history.command(entry), after])
            tool = "execute_code" if rng.random() < 0.1 else "terminal"
            arguments = {"command": command} if tool == "terminal" else {"code": PROGRAM.format(command)}
            timeout = rng.random() / 5 if rng.random() < 0.05 else None
            try:
                entry.call = self.sessions[name].submit(tool, arguments, timeout=timeout)
            except BrokerUnavailableError as error:
                entry.was_never_sent = "never will be" not in str(error)
                assert time.monotonic() < deadline, "The broker has not healed."
                time.sleep(0.3)
            else:
                return entry
