"""A session's gateway tools, and calls of them from a worker to a client and back."""

import pytest

from hermes_tasks.model.listing import Listing
from hermes_tasks.store import calls, gateway_tools, sessions

scripts = pytest.mark.scripts
TOOLS = [Listing(name="lookup", parameters={"type": "object"})]


def offer(worker, call_id):
    return gateway_tools.advance_call(worker.store, call_id, worker.lease, "lookup", b'{"q": 1}')


def poll(worker, call_id, *, withdraw=False):
    return gateway_tools.advance_call(worker.store, call_id, worker.lease, withdraw=withdraw)


@scripts("set_gateway_tools")
def test_gateway_tools_are_set_and_removed_on_an_open_session(broker, session):
    gateway_tools.set_tools(broker.store, session.key, "client", TOOLS)
    assert gateway_tools.get_tools(broker.store, session.key)[1] == TOOLS
    assert broker.session().has_gateway_tools
    gateway_tools.set_tools(broker.store, session.key, "client", [])
    assert gateway_tools.get_tools(broker.store, session.key) == ("", [])
    sessions.close_session(broker.store, session.key, "last")
    gateway_tools.set_tools(broker.store, session.key, "client", TOOLS)
    assert not broker.admin.exists(broker.key("session", session.key))


@scripts("advance_gateway_call", "claim_gateway_call", "renew_gateway_calls", "finish_gateway_call")
def test_one_client_claims_a_gateway_call_and_answers_it(broker, worker, session):
    channel = broker.key("client")
    to_client, to_worker = broker.listen(channel), broker.listen(worker.queue)
    call_id = worker.start(session, gateway=channel)
    assert offer(worker, call_id).state == "offered"
    assert to_client() == [f"{gateway_tools.TOPIC} {call_id}"]
    claimed = gateway_tools.claim_call(broker.store, call_id, channel)
    assert claimed == (session.key, "default", "s", "lookup", '{"q": 1}')
    assert gateway_tools.claim_call(broker.store, call_id, "rival") is None
    assert gateway_tools.renew_calls(broker.store, [call_id, "unknown"]) == ["unknown"]
    gateway_tools.finish_call(broker.store, call_id, "rival", "wrong")
    assert poll(worker, call_id) == ("taken", "2", "", 0)
    gateway_tools.finish_call(broker.store, call_id, channel, "answer")
    assert to_worker() == [f"{call_id} answered"]
    assert poll(worker, call_id) == ("done", "2", "answer", 6)


def test_the_sessions_client_is_asked_when_the_calls_own_is_gone(broker, worker, session):
    received = broker.listen(broker.key("latest"))
    gateway_tools.set_tools(broker.store, session.key, broker.key("latest"), TOOLS)
    call_id = worker.start(session, gateway=broker.key("gone"))
    offer(worker, call_id)
    assert received() == [f"{gateway_tools.TOPIC} {call_id}"]


def test_a_call_frees_its_slot_while_a_gateway_runs_its_tool(broker, session):
    worker = broker.worker(limits={"concurrent_calls": 1})
    call_id, waiting = worker.start(session), broker.submit(session)
    offer(worker, call_id)
    assert (broker.is_admitted(call_id), broker.queued_in(worker.queue)) == (False, [waiting])
    poll(worker, call_id, withdraw=True)
    assert broker.is_admitted(call_id)


@pytest.mark.parametrize(("is_claimed", "state"), [(False, "withdrawn"), (True, "abandoned")])
def test_a_cancel_withdraws_a_gateway_call(broker, worker, session, is_claimed, state):
    call_id, channel = worker.start(session), broker.key("client")
    offer(worker, call_id)
    if is_claimed:
        gateway_tools.claim_call(broker.store, call_id, channel)
    calls.cancel(broker.store, call_id, "requested")
    assert gateway_tools.claim_call(broker.store, call_id, channel) is None
    assert poll(worker, call_id).state == state
    assert gateway_tools.renew_calls(broker.store, [call_id]) == [call_id]
    assert offer(worker, call_id).state == "withdrawn"


def test_a_gateway_call_of_an_earlier_epoch_is_lost(broker, worker, session):
    call_id = worker.start(session)
    offer(worker, call_id)
    broker.start_new_epoch()
    assert gateway_tools.claim_call(broker.store, call_id, "client") is None
    assert poll(worker, call_id).state == "lost"


@scripts("delete_gateway_call")
def test_a_large_outcome_is_fetched_once_and_then_takes_no_room(broker, worker, session):
    call_id = worker.start(session)
    offer(worker, call_id)
    gateway_tools.claim_call(broker.store, call_id, "client")
    gateway_tools.finish_call(broker.store, call_id, "client", "x" * 50_000)
    assert poll(worker, call_id)[2:] == ("", 50_000)
    assert broker.admin.zscore(broker.key("stored", "default"), session.key) > 50_000
    assert gateway_tools.fetch_outcome(broker.store, call_id).text() == "x" * 50_000
    assert broker.admin.zscore(broker.key("stored", "default"), session.key) is None
    assert gateway_tools.fetch_outcome(broker.store, call_id).size == 0
