"""Records each call and its result, and checks them against a file to which each command appends a token."""

import itertools
import math
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from chaos.workloads import Work
from hermes_tasks import Call, Result

AFTEREFFECT_SECONDS = 3
"""For how long after a fault's repair a new call may still be affected by it."""


@dataclass
class Entry:
    token: str
    work: Work | None = field(default=None, repr=False)
    call: Call | None = None
    result: Result | None = None
    events: list | None = field(default=None, repr=False)
    """As its caller received them. It is None if the broker forgot the call meanwhile."""
    was_never_sent: bool = False
    began: float = field(default_factory=time.time)
    ended: float = math.inf

    @property
    def outcome(self):
        if self.result is None:
            return "not accepted"
        return " ".join(filter(None, [self.result.status, self.result.error and self.result.error.code]))

    @property
    def must_be_absent(self):
        error = self.result and self.result.error
        return self.was_never_sent or (error and error.details.get("started") is False)

    @property
    def was_taken_over(self):
        """Whether it succeeded on another worker than the one that started it."""
        return self.outcome == "ok" and any(
            it.worker != self.result.worker for it in self.events_of("started")
        )

    def events_of(self, kind):
        return [it for it in self.events or [] if it.type == kind]


class History:
    def __init__(self, ledger):
        self.ledger = ledger
        self.entries = []
        self._compared = set()
        self._numbers = itertools.count()
        self._excuses = []
        ledger.touch()
        ledger.chmod(0o666)

    def begin(self):
        entry = Entry(f"call-{next(self._numbers)}")
        self.entries.append(entry)
        return entry

    def command(self, entry):
        return f"echo {entry.token} >> {self.ledger}"

    @contextmanager
    def excuse(self, *effects):
        """Allow these effects for the calls that overlap the block. It may change the set that it is given.

        An effect is the code of an error, or "missing_events".
        """
        effects, began = set(effects), time.time()
        yield effects
        self._excuses.append((effects, began, time.time() + AFTEREFFECT_SECONDS))

    def compare_with_broker(self, client):
        """Check that each finished call has one `finished` event, with the result that its caller got."""
        for entry in [it for it in self.entries if it.call and it.result and it.token not in self._compared]:
            self._compared.add(entry.token)
            if entry.outcome != "error overloaded":  # kept only briefly
                events = client.get_call(entry.call.id).events(timeout=30)
                assert [it.result for it in events if it.type == "finished"] == [entry.result]

    def allow_forgetting(self):
        """Exempt the calls so far from `compare_with_broker`, after a fault that may lose their records."""
        self._compared.update(it.token for it in list(self.entries))

    def check(self):
        """Check each call against its result. Return how many calls had each outcome."""
        runs = Counter(self.ledger.read_text().split())
        assert [token for token, count in runs.items() if count > 1] == [], "These ran twice."
        assert {token.partition(".")[0] for token in runs} <= {it.token for it in self.entries}
        faults = [f"{fault}: {it}" for it in self.entries for fault in self._find_faults(it, runs)]
        assert not faults, "\n".join([f"{len(faults)} faults:", *(it[:2000] for it in faults[:20])])
        return Counter(it.outcome for it in self.entries)

    def count_takeovers(self):
        return Counter(it.work.tool for it in self.entries if it.was_taken_over)

    def _is_excused(self, entry, effect):
        return any(
            effect in effects and entry.began < end and entry.ended > start
            for effects, start, end in self._excuses
        )

    def _find_faults(self, entry, runs):
        result = entry.result
        if entry.must_be_absent and runs[entry.token]:
            yield "It ran"
        if result is None:
            if entry.call:
                yield "It is not final"
            return
        if result.status == "lost" and not self._is_excused(entry, result.error.code):
            yield "It was lost, though a worker reached its environment"
        is_error = result.status == "error" and result.error.code != "overloaded"
        if is_error and not any(
            self._is_excused(entry, it) for it in ("environment_lost", result.error.code)
        ):
            yield "It failed"
        if result.status == "ok" and not runs[entry.token]:
            yield "It never ran"
        if entry.work and result.status == "ok":
            yield from _find_faults_in_result(entry, runs)
        if entry.work and entry.events is not None and not self._is_excused(entry, "missing_events"):
            yield from _find_faults_in_events(entry)


def _nested_ids(entry):
    return sorted(f"{entry.call.id}.{number + 1}" for number in range(entry.work.nested_calls))


def _find_faults_in_result(entry, runs):
    work, result = entry.work, entry.result
    if result.value["output"].strip() != work.output.strip() or result.value.get("exit_code"):
        yield "Its output is not whole"
    if work.nested_calls:
        if sorted((it.id, it.status) for it in result.calls) != [(it, "ok") for it in _nested_ids(entry)]:
            yield "Its receipts are wrong"
        if not all(runs[f"{entry.token}.{number + 1}"] for number in range(work.nested_calls)):
            yield "A nested call never ran"


def _find_faults_in_events(entry):
    is_ok = entry.result.status == "ok"
    if len(entry.events_of("started")) not in ((1,) if is_ok else (0, 1)):
        yield "It has not one `started` event"
    outputs = [
        it for it in entry.events_of("output") if it.call_id == entry.call.id and it.stream == "stdout"
    ]
    text = "".join(it.text for it in outputs)
    if not (text == entry.work.output if is_ok else entry.work.output.startswith(text)):
        yield f"Its live output was {text!r}"
    for kind in ("nested_started", "nested_finished"):
        ids = sorted(it.call_id for it in entry.events_of(kind))
        if ids != (_nested_ids(entry) if is_ok else sorted(set(ids))):
            yield f"Its `{kind}` events were for {[it.rpartition('.')[2] for it in ids]}"
