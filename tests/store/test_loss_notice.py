"""A session that has lost files counts as told only once a result with the notice is stored."""

import pytest

from hermes_tasks.store import recovery
from hermes_tasks.store.environments import Checkout

LOSS = Checkout(store="shared", is_portable=True, missing_since=1000)


def start_with_notice(broker, worker, session, environment):
    claimed = worker.claim(broker.submit(session))
    assert recovery.record_environment(broker.store, claimed, environment.id, ["Files are missing."])
    return claimed


@pytest.mark.parametrize("has_run_before", [False, True])
def test_the_notice_of_a_call_that_is_lost_is_repeated(broker, session, has_run_before):
    first = broker.worker("first", store_id="shared")
    if has_run_before:
        recovery.record_environment(broker.store, first.claim(broker.submit(session)), "earlier")
    environment = first.create_environment(session, LOSS)
    lost = start_with_notice(broker, first, session, environment)
    first.leave()
    assert broker.outcome(lost.id) == ("lost", "worker_lost")

    second = broker.worker("second", store_id="shared")
    assert second.heads.read(session.key).untold_loss_at == 1000
    repeated = start_with_notice(broker, second, session, environment)
    assert repeated.session.last_environment == ("earlier" if has_run_before else None)
    second.finish(repeated.id)
    assert second.heads.read(session.key).untold_loss_at is None
    assert second.claim(broker.submit(session)).session.last_environment == environment.id


def test_a_new_child_does_not_use_the_notice_up(broker, session):
    worker = broker.worker(store_id="shared")
    environment = worker.create_environment(session, LOSS)
    worker.finish(start_with_notice(broker, worker, broker.session("child", session), environment).id)
    assert worker.heads.read(session.key).untold_loss_at == 1000
