"""Checkpoints: what a worker knows about a program's finished calls, kept in the guest for the next worker.

Each reply to a nested call carries one, so the guest has the checkpoint of exactly those calls whose results
the program has seen, and no call waits for a write to Redis. The guest is not trusted, so each is signed.
"""

import hmac
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.encoded import json_chunks
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.execution.proposals import ProposalBuffer
from hermes_tasks.execution.recorder import CallRecorder
from hermes_tasks.masking.masker import LearnedSecrets
from hermes_tasks.model.result import Receipt
from hermes_tasks.store.audit import AuditEntry
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.nested_tracker import get_number

_MEMORY_PER_BYTE = 8


class NestedCallLog:
    """Audits the ends of one top-level call's nested calls, keeps their receipts, and makes checkpoints."""

    def __init__(self, recorder: CallRecorder, proposals: ProposalBuffer, key: str) -> None:
        """`key` signs the checkpoints. It must be the same for every worker that runs the call."""
        self._recorder = recorder
        self._proposals = proposals
        self._key = key.encode()
        self._entries: dict[str, AuditEntry] = {}
        self._saved_secrets = self._saved_reads = 0
        self._saved_masks: set[str] = set()

    def add(self, entry: AuditEntry) -> None:
        """Record the end of a nested call."""
        self._entries[entry["id"]] = entry
        self._recorder.record(entry, at_once=False)

    @property
    def last_number(self) -> int:
        return max(map(get_number, list(self._entries)), default=0)

    def receipts(self) -> list[Receipt]:
        return [Receipt.model_validate(self._entries[it]) for it in sorted(self._entries, key=get_number)]

    def build_checkpoint(self, program: ToolContext, call_id: str) -> Payload:
        """Return a finished call's checkpoint. It also has what the program has read since the last one.

        Checkpoints must therefore be built by one thread at a time, and be sent in the same order.
        """
        # Only secrets that came from the environment's own files and output may go back to its guest.
        remembered = program.mask.remembered()
        secrets = dict(islice(remembered.secrets.items(), self._saved_secrets, None))
        masks = remembered.literal_masks - self._saved_masks
        reads = program.partial_reads.changes[self._saved_reads :]
        self._saved_secrets += len(secrets)
        self._saved_masks |= masks
        self._saved_reads += len(reads)
        fields = {
            "entry": self._entries.get(call_id),
            "proposal": self._proposals.export(call_id),
            "secrets": secrets,
            "masks": list(masks),
            "reads": reads,
        }
        text = Payload(json_chunks(fields))
        return Payload(chain([self._sign(text.chunks()), b" "], text.chunks()))

    def restore(self, program: ToolContext, checkpoints: Payload) -> None:
        """Take in the checkpoints of earlier workers, one on each line."""
        with reserve(
            _MEMORY_PER_BYTE * checkpoints.size, CancelScope.shielded(program.cancel_scope.root_session)
        ):
            for line in checkpoints.read().split(b"\n")[:-1]:
                signature, _, text = line.partition(b" ")
                if not hmac.compare_digest(signature, self._sign(iter([text]))):
                    raise ProtocolError
                self._restore_one(program, json.loads(text))

    def _restore_one(self, program: ToolContext, fields: dict[str, Any]) -> None:
        program.mask.absorb(LearnedSecrets(fields["secrets"], set(fields["masks"])))
        for version, state in fields["reads"]:
            program.partial_reads.set(version, state)
        if fields["entry"] and fields["entry"]["id"] not in self._entries:
            self.add(fields["entry"])  # Redis ignores it if the earlier worker has stored it
            if fields["proposal"]:
                self._proposals.restore(fields["proposal"])

    def _sign(self, chunks: Iterator[bytes]) -> bytes:
        signature = hmac.new(self._key, digestmod="sha256")
        for chunk in chunks:
            signature.update(chunk)
        return signature.hexdigest()[:32].encode()
