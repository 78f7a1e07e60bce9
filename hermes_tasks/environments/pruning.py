"""Prunes a snapshot store's records, counts each session's bytes, and collects the packs.

This runs in the child process that `pruner.py` starts.
"""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from hermes_tasks.config.state import StateFolder
from hermes_tasks.environments.heads import Heads
from hermes_tasks.environments.pruner import PruningJob, PruningOutcome
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.snapshots.caches import ValueCache, get_cache_path
from hermes_tasks.snapshots.collection import collect
from hermes_tasks.snapshots.errors import DamagedObjectError, SnapshotStoreError, StoreFullError
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.marking import NeedsReader
from hermes_tasks.snapshots.records import Head, Origin, SnapshotRecord
from hermes_tasks.snapshots.survey import RecordSummary, StoredSession, Survey
from hermes_tasks.store import pruning, summaries
from hermes_tasks.store.connection import Store
from hermes_tasks.store.heads import HeadRecords
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.pruning import PruningReport, Review, SessionFacts

NICENESS = 10
DELETION_KEPT_SECONDS = 400 * 24 * 3600
"""For how long the store remembers a deletion, for the sake of a worker that is away."""


def prune_and_collect(store: Store, worker_store: WorkerStore, default_retention: float) -> PruningReport:
    """Do all that is due in a store. This is safe beside any other work on it, even another pruning."""
    snapshot_store = worker_store.snapshot_store
    cache = ValueCache(get_cache_path(worker_store.cache_folder, "collection", snapshot_store))
    with closing(cache), closing(Survey(snapshot_store, cache)) as survey:
        # This comes first because it reads no manifest, and sessions that Redis has lost are waiting for it.
        _RecordPruner(store, worker_store, survey).prune(default_retention)
        needs = NeedsReader(survey)
        for session in survey.iter_sessions():
            summaries.set_stored_bytes(store, session.root, needs.read(session.trees).stored_bytes)
        report = collect(survey, time.time)
    return PruningReport(damaged=list(map(str, report.damaged)), is_blocked=report.is_blocked)


class _RecordPruner:
    """Deletes the records of a survey that are no longer kept, and tells Redis of sessions that it lacks."""

    def __init__(self, store: Store, worker_store: WorkerStore, survey: Survey) -> None:
        self._store = store
        self._survey = survey
        self._heads = Heads(store, HeadRecords(store, lambda: ""), SessionLocks(store), worker_store)
        self._may_prune_heads = survey.may_prune_heads()
        with store.commands() as commands:
            self._now = float(commands.time()[0])

    def prune(self, default_retention: float) -> None:
        sessions = self._iter_sessions()
        while page := list(islice(sessions, summaries.PAGE_SIZE)):
            facts = list(map(_get_facts, page))
            reviews = pruning.review_sessions(self._store, self._heads.store_id, facts, default_retention)
            for session, review in zip(page, reviews, strict=True):
                self._prune_session(session, review)
        for root, deleted_at in self._survey.list_deletions(before=self._now - DELETION_KEPT_SECONDS):
            self._survey.store.forget_deletion(root, deleted_at)

    def _iter_sessions(self) -> Iterator[StoredSession]:
        """Yield the sessions that have records from after their last deletion, and remove earlier records."""
        for session in self._survey.iter_sessions():
            if session.has_deleted_records:
                self._survey.store.remove_deleted_records(session.root)
            if session.heads or session.snapshots or session.damaged:
                yield session

    def _prune_session(self, session: StoredSession, review: Review) -> None:
        survey, records = self._survey, (*session.snapshots, *reversed(session.heads))
        if review.verdict == "ended":
            # A later session of this name has other keys. The head goes last, or an older one would count.
            damaged = (error.key for error in session.damaged)
            for key in (*session.old_heads, *damaged, *(record.key for record in records)):
                survey.delete(key)
            return
        times = (session.damaged_time or math.inf, *(record.time for record in records))
        if review.deleted_at and min(times) <= review.deleted_at:
            with suppress(StoreFullError):  # a collection will make room
                survey.store.delete_session(session.root, review.deleted_at)
                survey.note_deletion(session.root, review.deleted_at)
        if review.verdict in ("unregistered", "unlisted"):
            with suppress(DamagedObjectError):  # the collection reports it
                self._register(session, review)
        for key in session.old_heads if self._may_prune_heads else ():
            survey.delete(key)
        if review.snapshot_retention_seconds is not None:
            for snapshot in session.snapshots:
                if not snapshot.is_named and snapshot.time + review.snapshot_retention_seconds <= self._now:
                    survey.delete(snapshot.key)

    def _register(self, session: StoredSession, review: Review) -> None:
        root, heads = session.root, self._heads
        if review.verdict == "unregistered":
            state, _ = heads.read(root)  # which mirrors the head, and starts a retention
            if session.snapshots and state.exists and not state.snapshots_store:
                heads.records.record_snapshots(root, heads.store_id, session.heads[0].retention_seconds or 0)
        records = [record for record in (*session.heads, *session.snapshots) if record.has_identity]
        if newest := max(records, key=lambda record: record.time, default=None):
            origin = self._read_origin(newest)
            found = summaries.FoundSession(root, origin.profile, origin.id, origin.labels, newest.time)
            summaries.register_sessions(self._store, [found])

    def _read_origin(self, record: RecordSummary) -> Origin:
        if record.generation:
            head = self._survey.store.read_record(record.key, Head)
            return Origin(profile=head.profile or "", id=head.name or "", labels=head.labels)
        origin = self._survey.store.read_record(record.key, SnapshotRecord).origin
        assert origin is not None
        return origin


def _get_facts(session: StoredSession) -> SessionFacts:
    head = session.heads[0] if session.heads else None
    times = [record.time for record in (*session.heads, *session.snapshots)]
    return SessionFacts(
        root=session.root,
        profile=session.profile,
        # Behind a damaged head, an older one must not be taken for the session's.
        generation=head.generation if head and not session.is_head_damaged else None,
        time=max(session.damaged_time, *times, 0),
        retention_seconds=head.retention_seconds if head else None,
        has_snapshots=bool(session.snapshots),
    )


def main(job_json: bytes) -> None:
    """Do a `PruningJob`, and print a `PruningOutcome`."""
    os.nice(NICENESS)
    logging.basicConfig(level=logging.ERROR)
    job = PruningJob.model_validate_json(job_json)
    try:
        worker_store = WorkerStore(job.shared_store, StateFolder.open(job.state_folder), job.store_namespace)
        with suppress(StoreFullError):
            worker_store.probe()  # which refuses a store that has been replaced
        store = Store(BrokerAddress(job.broker_url, job.namespace), connections=1)
        outcome = PruningOutcome(report=prune_and_collect(store, worker_store, job.default_retention))
    except (SnapshotStoreError, HermesTasksError) as error:
        outcome = PruningOutcome(failure=str(error))
    print(outcome.model_dump_json(), flush=True)
    os._exit(0)  # without waiting for any request that hangs
