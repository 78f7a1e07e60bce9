"""A worker whose environment has had another holder for a moment."""

from support.sessions import Tools, run_until
from support.waiting import TIMEOUT, eventually


def test_calls_go_on_after_another_worker_became_the_holder_and_died_before_attaching(fleet):
    fleet.worker()
    fleet.beat(sweep_interval=0.2)
    tools, redis = Tools(fleet.client().session("s")), fleet.redis.admin
    call = run_until(tools.session, "go", "echo whole")
    (environment_id,) = redis.zrange("hermes:environments", 0, -1)
    record = f"hermes:environment:{environment_id}"
    lease = redis.hget(record, "holder")

    redis.hset(record, "holder", "dead")
    redis.zadd("hermes:environments", {environment_id: 0})
    eventually(lambda: redis.hget(record, "holder") == lease, "the sweep")
    redis.hset(record, "holder", "dead")
    tools.sh("touch go")
    assert redis.hget(record, "holder") == lease
    assert call.result(TIMEOUT).value["output"] == "in\nwhole"
