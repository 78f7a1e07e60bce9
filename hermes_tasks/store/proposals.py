"""Lists the proposals that can still be applied. `lua/lib/proposals.lua` keeps their index."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_records

_PAGE_SIZE = 500
_DESCRIPTIONS_PAGE_SIZE = 20
"""A description can take over a megabyte."""


class PendingProposal(NamedTuple):
    """A proposal that has not been applied, without its description."""

    id: str
    profile: str
    session: str
    """The name of the session that proposed it."""
    tool: str
    time: datetime
    expires: datetime

    @property
    def call_id(self) -> str:
        """The id of the top-level call that proposed it."""
        return self.id.partition(".")[0]


def list_pending(store: Store) -> list[PendingProposal]:
    """Return the proposals that can be applied, oldest first. A program's come in the order of its calls."""
    epoch, ids = store.run("list_proposals")
    pending = []
    for start in range(0, len(ids), _PAGE_SIZE):
        page = ids[start : start + _PAGE_SIZE]
        records = read_records(store, "proposal", page, "epoch profile name tool created expiry")
        pending += [
            PendingProposal(
                proposal_id,
                record["profile"],
                record["name"],
                record["tool"],
                _to_time(record["created"]),
                _to_time(record["expiry"]),
            )
            for proposal_id, record in records.items()
            if record["epoch"] == epoch
        ]
    # The ids of one program's calls differ only in a final number, so a longer id is a later call.
    return sorted(pending, key=lambda it: (it.time, it.call_id, len(it.id), it.id))


def read_descriptions(
    store: Store, proposals: list[PendingProposal]
) -> Iterator[tuple[PendingProposal, dict[str, Any]]]:
    """Yield each proposal with its masked `arguments` and `text`. Skip any that has gone meanwhile."""
    for start in range(0, len(proposals), _DESCRIPTIONS_PAGE_SIZE):
        page = {it.id: it for it in proposals[start : start + _DESCRIPTIONS_PAGE_SIZE]}
        for proposal_id, record in read_records(store, "proposal", list(page), "rendered").items():
            yield page[proposal_id], json.loads(record["rendered"])


def _to_time(milliseconds: str) -> datetime:
    return datetime.fromtimestamp(int(milliseconds) / 1000, UTC)
