"""Opening, closing and deleting sessions, and what is kept of their background processes and files."""

import pytest

from hermes_tasks.store import calls, events, processes, recovery, seen_files, sessions
from hermes_tasks.toolsets.scope import Selection
from support.store import session_ref

scripts = pytest.mark.scripts
PROCESS = {"id": "p1", "started_at": 1, "exit_code": 0, "output": "printed"}
EXITED = {"call_id": "c", "process_id": "p1", "exit_code": 0, "text": "printed"}


def read_events(broker, session, channel="nobody", after=events.FIRST_CURSOR):
    return events.read_session_events(broker.store, session.key, session.token, channel, after)


def ended_processes(broker, session):
    return list(processes.read_ended(broker.store, session_ref(session), lambda _: True))


def delete(broker, session, root=None, *, only_if_known=False):
    root_key = (root or session).key
    return sessions.delete_session(
        broker.store, session.key, root_key, "default", "last", only_if_known=only_if_known
    )


@scripts("open_session")
def test_opening_a_session_again_keeps_its_token_and_can_only_narrow_its_scope(broker):
    wide, narrow = Selection(toolsets=["file", "web"]), Selection(toolsets=["file"])
    first = broker.session(selection=wide, cwd="/a", image="image")
    assert broker.session(selection=wide).selections == [wide]
    again = broker.session(selection=narrow, cwd="/b")
    assert (again.token, again.cwd, again.image) == (first.token, "/b", "image")
    assert again.selections == [wide, narrow.model_copy(update={"is_resumed": True})]
    assert broker.session("child", again).selections == [Selection(), *again.selections]


@scripts("close_provisional_session")
def test_a_provisional_opening_is_undone_unless_the_session_is_in_use(broker, worker):
    def open_provisionally(name):
        requested = sessions.SessionRecord("default", name, [Selection()], is_provisional=True)
        return sessions.open_session(broker.store, requested)

    def is_left_open(session):
        sessions.close_provisional_session(broker.store, session.key, "last")
        return sessions.find_token(broker.store, session.key) is not None

    broker.session("earlier")
    idle, busy, earlier, later = map(open_provisionally, ("idle", "busy", "earlier", "later"))
    broker.submit(busy)
    own = Selection(toolsets=[], additional_tools=["terminal"])
    assert broker.session("later", selection=own).selections == [own]
    assert list(map(is_left_open, (idle, busy, earlier, later))) == [False, True, True, True]


def test_restoring_a_session_does_not_undo_newer_overrides(broker, worker):
    first = broker.session(cwd="/a")
    broker.session(cwd="/b")
    assert sessions.open_session(broker.store, first).cwd == "/b"
    broker.admin.delete(broker.key("session", first.key))
    restored = sessions.open_session(broker.store, first)
    assert restored.cwd == "/a"
    assert worker.claim(broker.submit(restored)).session.last_environment == "forgotten"


def test_closing_a_child_cancels_only_its_subtree(broker, worker, session):
    worker.create_environment(session)
    child = broker.session("child", session)
    grandchild = broker.session("grandchild", child)
    of_root, running, queued = worker.start(session), worker.start(child), broker.submit(grandchild)
    assert sessions.close_session(broker.store, child.key, "last")
    assert worker.heartbeat().running == {of_root: "", running: "session_closed"}
    assert broker.outcome(queued) == ("cancelled", "session_closed")
    assert broker.session("orphan", child) is None
    last = worker.claim("last")
    assert last.operation == "close_children"
    assert session_ref(grandchild) in last.arguments


@scripts("delete_session", "pending_removals")
def test_deleting_a_root_removes_its_results_and_asks_each_place_to_remove_its_files(broker, worker, session):
    environment = worker.create_environment(session)
    finished, running = worker.run(session, idempotency_key="k"), worker.start(session)
    other, to_worker = broker.worker("other", "there"), broker.listen(worker.queue)
    is_closing, was_known, places, _ = deletion = delete(broker, session)
    assert (is_closing, was_known, sorted(places)) == (True, True, ["here", "there"])
    assert not calls.exists(broker.store, finished)
    assert broker.admin.keys(broker.key("key", "*")) == []
    assert to_worker() == [f"{running} session_closed", "heartbeat"]
    worker.finish(running)
    assert broker.admin.ttl(broker.key("call", running)) <= 60
    assert broker.workspaces.pending_removal("here", session.key) == environment.id
    other.leave()
    assert sessions.pending_removals(broker.store, session.key, "default", deletion) == (1, 1, True)
    broker.workspaces.forget("here", session.key)
    assert sessions.pending_removals(broker.store, session.key, "default", deletion) == (0, 1, True)


def test_deleting_a_child_leaves_the_roots_results_and_files(broker, worker, session):
    child = broker.session("child", session)
    of_root, of_child = worker.run(session), worker.run(child)
    assert delete(broker, child, session).places == []
    assert (calls.exists(broker.store, of_root), calls.exists(broker.store, of_child)) == (True, False)


def test_an_unknown_session_is_deleted_only_on_request(broker, worker, session):
    delete(broker, session)
    assert delete(broker, session, only_if_known=True)[:3] == (False, False, [])
    assert delete(broker, session)[:3] == (False, False, ["here"])


def test_the_last_environment_is_recorded_only_under_the_current_token(broker, worker, session):
    call = worker.claim(broker.submit(session))
    recovery.record_environment(broker.store, call, "current")
    earlier = call.session.model_copy(update={"session_ref": f"{session.key}.0123"})
    recovery.record_environment(broker.store, call.model_copy(update={"session": earlier}), "earlier")
    assert worker.claim(broker.submit(session)).session.last_environment == "current"


@scripts("emit_session_event", "read_session_events")
def test_a_sessions_events_are_read_until_it_closes(broker, session):
    channel = broker.key("client")
    received = broker.listen(channel)
    assert read_events(broker, session, channel).events == []
    sessions.emit_event(broker.store, session_ref(session), "process_exited", EXITED)
    sessions.emit_event(broker.store, f"{session.key}.0123", "process_exited", EXITED)
    (event,) = read_events(broker, session).events
    assert (event.process_id, received()) == ("p1", [events.session_topic(broker.store, session.key)])
    assert read_events(broker, session, channel, event.cursor).state == "unfinished"
    sessions.close_session(broker.store, session.key, "last")
    assert (len(received()), read_events(broker, session).state) == (1, "done")


@scripts("record_process_end")
def test_the_end_of_a_process_is_announced_once(broker, worker, session):
    environment = worker.create_environment(session)
    processes.record_start(broker.store, environment.id, session_ref(session), PROCESS, "c", True)
    for _ in range(2):
        processes.record_end(broker.store, environment.id, session_ref(session), PROCESS, EXITED)
    assert not worker.environments.read(environment.id).has_processes
    assert ended_processes(broker, session) == [PROCESS]
    assert [it.text for it in read_events(broker, session).events] == ["printed"]
    sessions.close_session(broker.store, session.key, "last")
    assert ended_processes(broker, session) == []


@scripts("record_process_start")
@pytest.mark.parametrize("notify", [True, False])
@pytest.mark.parametrize("is_reported_late", [True, False])
def test_a_process_is_lost_with_its_environment(broker, worker, session, notify, is_reported_late):
    environment = worker.create_environment(session)
    if is_reported_late:
        worker.environments.remove(environment.id)
    processes.record_start(broker.store, environment.id, session_ref(session), PROCESS, "c", notify)
    worker.environments.remove(environment.id)
    assert [(it["ending"], it["exit_code"]) for it in ended_processes(broker, session)] == [("lost", -1)]
    assert [it.exit_code for it in read_events(broker, session).events] == ([-1] if notify else [])


@scripts("save_seen_files", "take_seen_files")
@pytest.mark.parametrize(("next_place", "is_passed_on"), [("here", True), ("there", False)])
def test_seen_files_pass_once_to_the_next_environment_with_the_same_files(
    broker, worker, session, next_place, is_passed_on
):
    first, second = worker.environment_spec(session), worker.environment_spec(session, place=next_place)
    versions = {session_ref(session): [["/a", 1, 2]]}
    assert seen_files.take(broker.store, first) == {}
    seen_files.save(broker.store, first, {**versions, "abc.def": [["/of a closed session", 1, 2]]})
    assert seen_files.take(broker.store, second) == (versions if is_passed_on else {})
    seen_files.save(broker.store, first, versions)  # too late, since its successor has started
    assert seen_files.take(broker.store, second) == {}


@scripts("find_session")
def test_looking_for_a_session_neither_creates_nor_changes_it(broker, session):
    record = broker.admin.hgetall(broker.key("session", session.key))
    assert [sessions.find_token(broker.store, it) for it in (session.key, "other")] == [session.token, None]
    assert broker.admin.keys(broker.key("session", "*")) == [broker.key("session", session.key)]
    assert broker.admin.hgetall(broker.key("session", session.key)) == record
