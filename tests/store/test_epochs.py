"""A call starts only in the epoch in which it was stored, and a new epoch begins when writes may be lost."""

from contextlib import closing

import pytest

from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.store import calls, diagnostics, proposals
from support.brokers import Redis
from support.store import Broker


@pytest.fixture
def start_redis(short_path):
    started = []
    yield (
        lambda *options: started.append(Redis(short_path / str(len(started)), options=options)) or started[-1]
    )
    for redis in started:
        redis.stop()


def test_a_queued_call_of_an_earlier_epoch_is_lost(broker, worker, session):
    claimed, cancelled, running = broker.submit(session), broker.submit(session), worker.start(session)
    broker.start_new_epoch()
    assert worker.claim(claimed) == "lost"
    calls.cancel(broker.store, cancelled, "requested")
    assert broker.outcome(claimed) == broker.outcome(cancelled) == ("lost", "broker_reset")
    assert worker.finish(running)


def test_an_unanswered_submit_is_repeated_only_in_its_own_epoch(broker, worker, session):
    epoch = broker.store.clock_sample.epoch
    same = broker.send(broker.new_call(session), unanswered_epoch=epoch)
    broker.start_new_epoch()
    later = broker.send(broker.new_call(session), not_after=1, unanswered_epoch=epoch)
    assert broker.queued_in(broker.shared_queue) == [same.id]
    assert broker.outcome(later.id) == ("lost", "broker_reset")


def test_a_proposal_of_an_earlier_epoch_is_not_applied(broker, worker, session):
    proposal = calls.ProposedCall("p", "terminal", b"{}", "binding", b"{}")
    worker.finish(worker.start(session), proposed=[proposal])
    broker.start_new_epoch()
    assert proposals.list_pending(broker.store) == []
    broker.send(calls.call_for_proposal(broker.store, "p", "applying"))
    assert worker.claim("applying") == "lost"


@pytest.mark.parametrize(("appendonly", "keeps_epoch"), [("yes", True), ("no", False)])
def test_a_restart_keeps_the_epoch_only_with_an_append_only_file(
    start_redis, timings, appendonly, keeps_epoch
):
    redis = start_redis("--appendonly", appendonly, "--appendfsync", "no")
    with closing(Broker(redis, timings)) as broker:
        broker.session()
        before = broker.store.clock_sample.epoch
        if not keeps_epoch:
            redis.admin.save()
        redis.stop()
        redis.start()
        broker.store.close()
        assert broker.admin.hget(broker.key("broker"), "epoch") == before
        broker.session()
        assert (broker.store.clock_sample.epoch == before) == keeps_epoch


def test_a_promotion_starts_a_new_epoch(start_redis, store_redis, timings):
    redis = start_redis("--appendonly", "no")
    with closing(Broker(redis, timings)) as broker:
        token = broker.session().token
        before = broker.store.clock_sample.epoch
        redis.admin.replicaof("127.0.0.1", store_redis.port)  # it has no login there, so it keeps its data
        redis.admin.replicaof("no", "one")
        assert broker.session().token == token
        assert broker.store.clock_sample.epoch != before


@pytest.mark.scripts("check_server")
def test_the_server_check_writes_nothing_and_needs_info(broker):
    diagnostics.check_scripts(broker.store)
    assert broker.admin.keys(f"{broker.namespace}*") == []
    broker.admin.execute_command("ACL", "SETUSER", "hermes", "-info")
    try:
        with pytest.raises(BrokerUnavailableError, match="INFO"):
            diagnostics.check_scripts(broker.store)
    finally:
        broker.admin.execute_command("ACL", "SETUSER", "hermes", "+info")
