"""Records each call and its result, and checks them against a file to which each command appends a token."""

import itertools
from collections import Counter
from dataclasses import dataclass

from hermes_tasks import Call, Result


@dataclass
class Entry:
    token: str
    call: Call | None = None
    result: Result | None = None
    was_never_sent: bool = False

    @property
    def outcome(self):
        if self.call is None:
            return "not accepted"
        return " ".join(filter(None, [self.result.status, self.result.error and self.result.error.code]))

    @property
    def must_be_absent(self):
        error = self.result and self.result.error
        return self.was_never_sent or (error and error.details.get("started") is False)


class History:
    def __init__(self, ledger):
        self.ledger = ledger
        self.entries = []
        self._compared = set()
        self._numbers = itertools.count()

    def begin(self):
        entry = Entry(f"call-{next(self._numbers)}")
        self.entries.append(entry)
        return entry

    def command(self, entry):
        return f"echo {entry.token} >> {self.ledger}"

    def compare_with_broker(self, client):
        """Check that each finished call has one `finished` event, with the result that its caller got."""
        for entry in [it for it in self.entries if it.result and it.token not in self._compared]:
            self._compared.add(entry.token)
            if entry.outcome != "error overloaded":  # kept only briefly
                events = client.get_call(entry.call.id).events(timeout=30)
                assert [it.result for it in events if it.type == "finished"] == [entry.result]

    def allow_forgetting(self):
        """Exempt the calls so far from `compare_with_broker`, after a fault that may lose their records."""
        self._compared.update(it.token for it in list(self.entries))

    def check(self):
        """Check that no call ran twice or against its result. Return how many calls had each outcome."""
        runs = Counter(self.ledger.read_text().split())
        assert [token for token, count in runs.items() if count > 1] == [], "These ran twice."
        assert runs.keys() <= {it.token for it in self.entries}
        assert [it for it in self.entries if it.call and not it.result] == [], "These are not final."
        assert [it for it in self.entries if it.outcome == "ok" and not runs[it.token]] == [], (
            "These never ran."
        )
        assert [it for it in self.entries if it.must_be_absent and runs[it.token]] == [], "These ran."
        return Counter(it.outcome for it in self.entries)
