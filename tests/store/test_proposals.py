import json

import pytest

from hermes_tasks.model.reasons import tool_changed_error
from hermes_tasks.store import calls, proposals, sessions

scripts = pytest.mark.scripts
ARGUMENTS = '{"path": "a"}'


def propose(worker, call_id, *names, text="text"):
    rendered = json.dumps({"arguments": {}, "text": text}).encode()
    proposed = [calls.ProposedCall(it, "write_file", ARGUMENTS.encode(), "binding", rendered) for it in names]
    assert worker.finish(call_id, proposed=proposed)


def pending(broker):
    return [it.id for it in proposals.list_pending(broker.store)]


def submit(broker, proposal_id, call_id):
    return broker.send(calls.call_for_proposal(broker.store, proposal_id, call_id)).id


def charged(broker, session):
    sizes = broker.admin.hgetall(broker.key("results", session.key, "bytes"))
    return {name: int(size) for name, size in sizes.items() if name.startswith("proposal:")}


@scripts("read_proposal", "list_proposals")
def test_a_proposal_is_listed_until_it_is_applied_and_is_applied_once(broker, worker, session):
    propose(worker, worker.start(session), "p.10", "p.2")
    (first, description), _ = proposals.read_descriptions(broker.store, proposals.list_pending(broker.store))
    assert (first[:4], description["text"]) == (("p.2", "default", "s", "write_file"), "text")
    call = calls.call_for_proposal(broker.store, "p.2", "applying")
    assert (call.session, call.tool, call.arguments) == (session.key, "write_file", ARGUMENTS)
    assert [submit(broker, "p.2", it) for it in ("applying", "racing")] == ["applying"] * 2
    assert worker.claim("applying").binding == "binding"
    assert (calls.call_for_proposal(broker.store, "p.2", "again"), pending(broker)) == ("applying", ["p.10"])


def test_a_proposal_whose_call_did_not_run_is_pending_again(broker, worker, session):
    propose(worker, worker.start(session), "p")
    assert calls.cancel(broker.store, submit(broker, "p", "cancelled"), "requested")
    worker.claim(submit(broker, "p", "refused"))
    assert pending(broker) == []
    calls.finish(broker.store, "refused", worker.lease, tool_changed_error(started=False).result())
    assert (pending(broker), submit(broker, "p", "third")) == (["p"], "third")


def test_proposals_are_charged_and_go_with_their_session(broker, worker, session):
    child = broker.session("child", session)
    propose(worker, worker.start(session), "own", text="x" * 50_000)
    propose(worker, worker.start(child), "childs")
    late = worker.start(child)
    assert charged(broker, session)["proposal:own"] > 50_000
    sessions.close_session(broker.store, child.key, "last")
    broker.session("child", session)
    propose(worker, late, "late")
    assert (pending(broker), list(charged(broker, session))) == (["own"], ["proposal:own"])
    sessions.close_session(broker.store, session.key, "final")
    assert calls.call_for_proposal(broker.store, "own", "other") is None
    assert (broker.admin.keys(broker.key("*proposal*")), charged(broker, session)) == ([], {})


def test_an_expired_proposal_is_not_listed_and_leaves_the_index(broker, worker, session):
    propose(worker, worker.start(session), "old")
    broker.admin.zadd(broker.key("proposals"), {"old": 1})
    assert pending(broker) == []
    propose(worker, worker.start(session), "new")
    assert broker.admin.zrange(broker.key("proposals"), 0, -1) == ["new"]
