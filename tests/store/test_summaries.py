"""Listing sessions: their labels, how long they exist, and their usage."""

import time

import pytest

from hermes_tasks.model.errors import UnknownSessionError
from hermes_tasks.model.result import Result
from hermes_tasks.store import calls, sessions, summaries, workers
from hermes_tasks.store.labels import encode_labels
from hermes_tasks.store.summaries import FoundSession
from hermes_tasks.toolsets.scope import Selection
from support.waiting import eventually

scripts = pytest.mark.scripts


def open_session(broker, name, labels=None, profile="default", create=True):
    encoded = None if labels is None else encode_labels(labels)
    record = sessions.SessionRecord(profile, name, [Selection()], labels=encoded)
    return sessions.open_session(broker.store, record, create=create)


def listed(broker, profile=None, **labels):
    cursor = ""
    while cursor is not None:
        page, cursor = summaries.list_sessions(broker.store, profile, encode_labels(labels), cursor)
        yield from page


def ids(broker, profile=None, **labels):
    return [it.id for it in listed(broker, profile, **labels)]


def close(broker, session):
    sessions.close_session(broker.store, session.key, "last")


def delete(broker, session, only_if_known=False):
    return sessions.delete_session(
        broker.store, session.key, session.key, session.profile, "last", only_if_known=only_if_known
    )


def listing_keys(broker):
    return [key for kind in ("summar*", "index:*") for key in broker.admin.keys(broker.key(kind))]


def found(broker, name, labels=(), used_ago=60, kept_for=60):
    root = sessions.session_key(broker.store, "default", name)
    return FoundSession(root, "default", name, dict(labels), time.time() - used_ago, time.time() + kept_for)


@scripts("list_sessions")
def test_roots_are_listed_newest_first_by_profile_and_labels(broker):
    first = open_session(broker, "a", {"user": "1", "plan": "free"})
    broker.session("child", first)
    open_session(broker, "b", {"user": "1", "plan": "paid"}, profile="other")
    open_session(broker, "c", {"user": "2", "plan": "paid"})
    open_session(broker, "d")
    broker.submit(first)
    assert (ids(broker), ids(broker, "default"), ids(broker, "none")) == (list("dcba"), list("dca"), [])
    assert (ids(broker, user="1"), ids(broker, user="1", plan="paid")) == (["b", "a"], ["b"])
    assert (ids(broker, "default", plan="paid"), ids(broker, user=""), ids(broker, x="1")) == (["c"], [], [])


def test_ids_and_labels_are_text(broker):
    texts = ["*", "a:b", "a", "a=b", "a\nb", 'q"\\', "é😀", " ", ""]
    names = [*texts, "x" * 1000 + "1", "x" * 1000 + "2", "\udc80\0"]
    for name, value in zip(names, [*texts, "", "", ""], strict=True):
        open_session(broker, name, {"k:*": value})
    assert ids(broker) == names[::-1]
    for text in texts[:-1]:
        assert [(it.id, it.labels) for it in listed(broker, **{"k:*": text})] == [(text, {"k:*": text})]


def test_opening_with_other_labels_replaces_them_but_restoring_does_not(broker):
    first = open_session(broker, "s", {"user": "1", "old": "x"})
    assert open_session(broker, "s").labels == first.labels
    open_session(broker, "s", {"user": "2"})
    restored = sessions.open_session(broker.store, first)
    assert (ids(broker, user="1"), ids(broker, old="x"), ids(broker, user="2")) == ([], [], ["s"])
    broker.admin.flushall()
    sessions.open_session(broker.store, restored)
    assert ids(broker, user="2") == ["s"]
    open_session(broker, "s", {})
    assert ([it.labels for it in listed(broker)], broker.admin.keys("*:label:*")) == ([{}], [])


def test_a_listing_is_stable_while_sessions_are_used_created_and_deleted(broker, monkeypatch):
    monkeypatch.setattr(summaries, "PAGE_SIZE", 3)
    opened = {str(n): open_session(broker, str(n), {"user": "u", "odd": str(n % 2)}) for n in range(20)}
    seen = []
    for info in listed(broker, user="u", odd="1"):
        seen.append(info.id)
        broker.submit(opened["1"])
        delete(broker, opened[info.id])
        open_session(broker, info.id, info.labels)
        for suffix in "abc":  # this makes another index the smallest
            open_session(broker, info.id + suffix, {"odd": "1"})
    assert seen == [str(n) for n in range(19, 0, -2)]


def test_a_filter_reads_only_the_sessions_with_its_rarest_label(broker, monkeypatch):
    monkeypatch.setattr(summaries, "PAGE_SIZE", 2)
    for number in range(10):
        open_session(broker, str(number), {"user": str(number), "plan": "free"})
    page = summaries.list_sessions(broker.store, "default", '{"plan": "free", "user": "0"}', None)
    assert ([it.id for it in page.sessions], page.cursor) == (["0"], None)


def test_labels_and_usage_outlive_a_close_and_go_with_a_deletion(broker, worker):
    with pytest.raises(UnknownSessionError, match="'default' has no session 's'"):
        open_session(broker, "s", {"user": "1"}, create=False)
    assert listing_keys(broker) + broker.admin.keys(broker.key("session*")) == []
    session = open_session(broker, "s", {"user": "1"})
    (new,) = listed(broker)
    worker.run(session)
    worker.run(broker.session("child", session), idempotency_key="k")
    broker.send(broker.new_call(broker.session("child", session), idempotency_key="k"))
    broker.submit(session, operation="info", is_audited=False)
    worker.create_environment(session)
    (used,) = listed(broker)
    assert (new.is_live, new.usage.calls, used.is_live, used.usage.calls) == (False, 0, True, 3)
    assert new.last_used <= used.last_used
    close(broker, session)
    assert list(listed(broker, user="1")) == [used.model_copy(update={"is_live": False})]
    assert open_session(broker, "s", create=False).labels == session.labels
    delete(broker, session)
    assert listing_keys(broker) == []
    with pytest.raises(UnknownSessionError):
        open_session(broker, "s", create=False)


def test_a_closed_session_with_no_files_is_listed_and_can_be_deleted(broker, session):
    close(broker, session)
    assert ids(broker) == ["s"]
    assert (delete(broker, session, only_if_known=True).was_known, ids(broker)) == (True, [])


@pytest.mark.parametrize("cleaner", ["beat", "a listing", "a new session", "the same id"])
def test_a_closed_session_expires_with_its_retention(broker, worker, cleaner):
    still_open, session = open_session(broker, "open"), open_session(broker, "s", {"user": "1"})
    worker.run(session)
    environments = [worker.create_environment(it, retention_seconds=0.01) for it in (still_open, session)]
    close(broker, session)
    for environment in environments:
        worker.environments.retire(environment.id, "closed")
        worker.environments.remove(environment.id)
    eventually(lambda: broker.workspaces.is_overdue(session.key))
    with pytest.raises(UnknownSessionError):
        open_session(broker, "s", create=False)
    {
        "beat": lambda: workers.request_sweeps(broker.store, 0),
        "a listing": lambda: ids(broker),
        "a new session": lambda: open_session(broker, "new"),
        "the same id": lambda: open_session(broker, "s"),
    }[cleaner]()
    assert broker.admin.keys("*:label:*") == []
    *new, oldest = listed(broker)
    assert (oldest.id, [it for it in new if it.usage.calls or it.labels]) == ("open", [])


def test_a_session_exists_while_its_files_are_kept_even_if_redis_lost_it(broker):
    root = sessions.session_key(broker.store, "default", "s")
    broker.worker(workspaces=[root])
    assert open_session(broker, "s", create=False).key == root


@scripts("register_sessions")
def test_a_session_that_is_found_in_the_store_is_listed_unless_it_is_gone(broker):
    delete(broker, open_session(broker, "deleted"))
    open_session(broker, "reopened")
    open_session(broker, "relabelled", {"user": "2"})
    names = ["lost", "deleted", "reopened", "relabelled"]
    in_store = [found(broker, it, {"user": "1"}) for it in names]
    in_store += [found(broker, "expired", kept_for=-1), found(broker, "whole")._replace(id="who…")]
    for _ in range(2):
        summaries.register_sessions(broker.store, in_store)
    assert (ids(broker), ids(broker, user="1")) == (["relabelled", "reopened", "lost"], ["reopened", "lost"])
    assert summaries.read_identity(broker.store, in_store[0].root) == ("default", "lost", {"user": "1"})
    assert summaries.read_identity(broker.store, in_store[1].root) is None
    assert open_session(broker, "lost", create=False)


@scripts("record_stored_bytes")
def test_stored_bytes_are_added_and_replaced_until_the_session_is_deleted(broker, session):
    for _ in range(2):
        summaries.add_stored_bytes(broker.store, session.key, 3 * 10**12)
    assert [it.usage.stored_bytes for it in listed(broker)] == [6 * 10**12]
    summaries.set_stored_bytes(broker.store, session.key, 5)
    assert [it.usage.stored_bytes for it in listed(broker)] == [5]
    delete(broker, session)
    summaries.add_stored_bytes(broker.store, session.key, 1)
    assert listing_keys(broker) == []


def cpu_seconds(broker):
    return [it.usage.cpu_seconds for it in listed(broker)]


@scripts("record_cpu_time")
def test_cpu_time_is_counted_once_however_often_it_is_reported(broker, worker, session):
    first = worker.create_environment(session)
    for total_ms in (100, 100, 300, 200):
        summaries.record_cpu_time(broker.store, first.id, total_ms)
    assert cpu_seconds(broker) == [0.3]
    call_id, cpu_time = worker.start(session), calls.CpuTime(first.id, 400, engine_ms=50)
    for _ in range(2):
        calls.finish(broker.store, call_id, worker.lease, Result(status="ok"), cpu_time=cpu_time)
    assert cpu_seconds(broker) == [0.45]
    worker.environments.retire(first.id, "expired")
    worker.environments.remove(first.id)
    summaries.record_cpu_time(broker.store, first.id, 5000)
    summaries.record_cpu_time(broker.store, worker.create_environment(session).id, 100)
    assert cpu_seconds(broker) == [0.55]


def test_a_guest_cannot_claim_more_cpu_time_than_its_cores_have_had(broker, worker, session):
    began = time.monotonic()
    environment = worker.create_environment(session, max_cores=2)
    for _ in range(10):
        summaries.record_cpu_time(broker.store, environment.id, 2**53)
    assert 2 <= cpu_seconds(broker)[0] <= 2 * (1.01 + time.monotonic() - began)


def test_a_deleted_sessions_cpu_time_is_not_added_to_its_successors(broker, worker, session):
    environment, call_id = worker.create_environment(session), worker.start(session)
    delete(broker, session)
    summaries.record_cpu_time(broker.store, environment.id, 100)
    assert listing_keys(broker) == []
    broker.session()
    cpu_time = calls.CpuTime(environment.id, 400, engine_ms=50)
    calls.finish(broker.store, call_id, worker.lease, Result(status="ok"), cpu_time=cpu_time)
    assert cpu_seconds(broker) == [0]
