"""Removes the chunks that nothing needs. docs/architecture.md explains the steps, and why they are safe.

All of a collection's state is in the store. A collector may stop at any point, and several may run at once.
"""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.snapshots.errors import DamagedObjectError, StoreFullError
from hermes_tasks.snapshots.markers import (
    CONDEMNED,
    DELETING,
    MARKING,
    SEALED,
    WHOLE_PACK,
    ChunkSets,
    encode_chunk_sets,
    get_damage_key,
    get_step_key,
    read_chunk_sets,
    read_markers,
    report_damage,
)
from hermes_tasks.snapshots.marking import Marks
from hermes_tasks.snapshots.pack_format import MAX_CHUNK_BYTES, PACK_BYTES, read_index
from hermes_tasks.snapshots.repacking import find_damaged_chunks, remove_chunks
from hermes_tasks.snapshots.survey import KEPT_HEADS, StoredIntent, Survey

ABANDONED_INTENT_SECONDS = 7 * 24 * 3600
KEPT_STEPS = 8
"""A listing can miss the current step only if the collections move this far while it runs."""
MAX_ROUNDS = 8
MAX_RESERVE_BYTES = PACK_BYTES + 2 * MAX_CHUNK_BYTES
MIN_RESERVE_BYTES = 16 * 1024


class CollectionReport(NamedTuple):
    """What a collector has found wrong."""

    damaged: list[DamagedObjectError]
    """Some of the objects that are needed and cannot be read."""
    is_blocked: bool
    """Whether chunks were kept because a record or a manifest that cannot be read might need them."""


def collect(survey: Survey, get_time: Callable[[], float]) -> CollectionReport:
    """Take the steps that are due, starting from a survey, until there is nothing to do but wait."""
    report = CollectionReport([], False)
    for count in range(MAX_ROUNDS):
        with closing(Survey(survey.store, survey.cache) if count else survey) as current:
            collection_round = _Round(current, get_time())
            has_changed = collection_round.run()
        report = collection_round.report or report
        if not has_changed:
            break
    return report


class _Round:
    """Does what one survey allows. Each step needs a survey that was begun after the step before it."""

    def __init__(self, survey: Survey, now: float) -> None:
        self.survey = survey
        self.report: CollectionReport | None = None
        self._store = survey.store
        self._markers = survey.markers
        self._now = now
        self._young_since = now - TIMINGS.collection_grace / 4
        """A newer pack probably belongs to a save that is still running."""

    def run(self) -> bool:
        """Return whether the store has changed in a way that calls for another round."""
        try:
            return self._run()
        except StoreFullError:
            if not (reserve := list(self._store.bucket.list(self._store.key("reserve")))):
                raise
            for info in reserve:
                self._store.bucket.delete(info.key)
            return True

    def _run(self) -> bool:
        kind, listed = self._markers.kind, self._read_listed_chunks()
        if kind == CONDEMNED and (
            listed is None or self._now - self._markers.step_time >= TIMINGS.collection_grace
        ):
            return self._take_step()
        if kind == DELETING:
            self._delete_settled_intents()
        digest = self.survey.compute_digest(self._young_since)
        if listed is not None and self.survey.cache.get("unchanged") == digest:
            self.report = CollectionReport([], False)
            return False
        marks = Marks(self.survey)
        if kind == DELETING and self._remove_chunks(listed or {}, marks):
            return True
        unneeded = self._find_unneeded(marks)
        self._check_packs(marks)
        self.report = CollectionReport(list(marks.damaged.values()), marks.is_blocked)
        if kind == MARKING:
            return self._take_step(unneeded)
        if kind == SEALED:
            still_unneeded = {
                pack: ordinals & unneeded.get(pack, 0) for pack, ordinals in (listed or {}).items()
            }
            return self._take_step({pack: ordinals for pack, ordinals in still_unneeded.items() if ordinals})
        if kind == DELETING and (unneeded or listed is None):
            return self._take_step()
        self._fill_reserve()
        if not marks.damaged:
            self.survey.cache.put("unchanged", digest)
        self.survey.cache.evict_unused()
        return False

    def _read_listed_chunks(self) -> ChunkSets | None:
        """Return the chunks of the latest step that lists any, or None if its object is damaged."""
        try:
            return read_chunk_sets(self._store, self._markers.condemning_step)
        except DamagedObjectError:  # writers reuse nothing until a later step lists chunks
            return None

    def _take_step(self, chunks: ChunkSets | None = None) -> bool:
        """Create the next step's object. If another collector has done so, its object counts."""
        bucket, step = self._store.bucket, self._markers.step + 1
        bucket.create(get_step_key(self._store, step), encode_chunk_sets(chunks or {}))
        oldest_kept = get_step_key(self._store, max(0, step - KEPT_STEPS))
        for info in tuple(bucket.list(self._store.key("collection", "steps"))):
            if info.key < oldest_kept:
                bucket.delete(info.key)
        return True

    def _find_unneeded(self, marks: Marks) -> ChunkSets:
        unneeded = {}
        for pack in self.survey.iter_packs():
            ordinals = marks.find_unneeded(pack)
            if ordinals and (pack.generation or pack.latest.modified <= self._young_since):
                unneeded[pack.id] = ordinals
        return unneeded

    def _remove_chunks(self, chunks: ChunkSets, marks: Marks) -> bool:
        """Remove the chunks that the step lists, and return whether there was anything left to remove."""
        has_changed = False
        for is_whole in (True, False):  # whole packs go first, since that takes no space
            for pack in self.survey.iter_packs():
                # Nothing can need these chunks, unless the store was copied while a collection ran.
                needed = marks.get_needed(pack.id)
                ordinals = chunks.get(pack.id, 0) & ~needed
                if (ordinals == WHOLE_PACK) != is_whole:
                    continue
                with suppress(DamagedObjectError):  # without its index, a pack can only go as a whole
                    if (
                        is_whole
                        or len(pack.objects) > 1
                        or (ordinals and ordinals & marks.read_ordinals(pack))
                    ):
                        has_changed |= remove_chunks(self._store, pack, ordinals, needed)
        return has_changed

    def _delete_settled_intents(self) -> None:
        settled = [stored.key for stored in self.survey.iter_intents() if self._is_settled(stored)]
        # An intent that was settled after the next collection began is evidence for that one.
        if settled and read_markers(self._store).step == self._markers.step:
            for key in settled:
                self.survey.delete(key)
        for key in self.survey.list_stray_finished_marks():
            self.survey.delete(key)

    def _is_settled(self, stored: StoredIntent) -> bool:
        """Return whether an intent's record has been written, or would never be read."""
        intent = stored.intent
        if stored.is_finished or self._now - stored.modified > ABANDONED_INTENT_SECONDS:
            return True
        if isinstance(intent, DamagedObjectError):
            return False
        if intent.time <= (self.survey.get_deletion_time(intent.root) or -1):
            return True
        session = self.survey.get_session(intent.root)
        if intent.generation is None:
            return any(record.key.endswith(f"/{intent.snapshot_id}") for record in session.snapshots)
        generations = [head.generation for head in session.heads]
        is_superseded = len(generations) == KEPT_HEADS and intent.generation < generations[-1]
        return is_superseded or intent.generation in generations

    def _check_packs(self, marks: Marks) -> None:
        """Report the needed packs that are lost or damaged, and clear the markers of those that are not."""
        for pack in marks.iter_unlisted_packs():
            try:
                read_index(self._store, pack)
            except DamagedObjectError as error:
                marks.note_damage(error)
                report_damage(self._store, pack)
        for pack in self._markers.damaged_packs:
            try:
                key, damaged = find_damaged_chunks(self._store, pack)
                damage = DamagedObjectError(key)
            except DamagedObjectError as error:
                damaged, damage = WHOLE_PACK, error
            if damaged & marks.get_needed(pack):
                marks.note_damage(damage)
            # Writers check every pack again after a step, which a marking one has just been.
            elif not damaged or (self._markers.kind == MARKING and not self.survey.get_pack(pack)):
                self._store.bucket.delete(get_damage_key(self._store, pack))

    def _fill_reserve(self) -> None:
        """Keep an object whose deletion makes room in a full store, for the steps and for rewriting."""
        wanted = min(sum(pack.latest.size for pack in self.survey.iter_packs()) // 16, MAX_RESERVE_BYTES)
        if wanted < MIN_RESERVE_BYTES:
            wanted = 0
        bucket, key = self._store.bucket, self._store.key("reserve", "bytes")
        size = sum(info.size for info in bucket.list(self._store.key("reserve")))
        if not wanted * 0.9 <= size <= wanted * 4:
            bucket.delete(key)
            if wanted:
                with suppress(StoreFullError):
                    bucket.create(key, os.urandom(wanted))
