"""What Redis keeps for forks and restores."""

import pytest

from hermes_tasks.execution.snapshots.forking import inherit_selections
from hermes_tasks.store import calls, forks, sessions, snapshot_calls, summaries
from hermes_tasks.toolsets.names import TOOLSETS
from hermes_tasks.toolsets.scope import Selection, ToolManifest

scripts = pytest.mark.scripts
TARGET = forks.ForkTarget("default", "fork", "token")
NARROW = [Selection(toolsets=["file"], plan_mode=True)]


@pytest.fixture
def call(broker, worker):
    source = broker.session(cwd="/project", image="image", env='{"A": "1"}', labels='{"user":"u"}')
    return worker.claim(broker.submit(source))


@scripts("create_fork")
def test_only_one_fork_gets_an_id(broker, call):
    store = broker.store
    assert [forks.create(store, call, TARGET, NARROW) for _ in range(2)] == ["created"] * 2
    assert forks.create(store, call, TARGET._replace(token="other"), []) == "exists"
    fork = broker.session("fork")
    assert (fork.cwd, fork.image, fork.env, fork.labels) == (None, "image", '{"A": "1"}', '{"user":"u"}')
    assert fork.selections[:1] == NARROW


@scripts("create_fork", "read_snapshot_call")
def test_a_call_of_a_deleted_session_makes_nothing(broker, worker, call):
    before = snapshot_calls.read(broker.store, call)
    assert before.submitted_at <= before.now
    sessions.delete_session(
        broker.store, call.session.key, call.session.key, "default", "x", only_if_known=True
    )
    assert snapshot_calls.read(broker.store, call) is None
    assert forks.create(broker.store, call, TARGET, NARROW) == "stopped"
    worker.heads.record_snapshots(call.session.key, "store", 60, before.now)
    assert not worker.heads.read(call.session.key).exists


@scripts("check_unused_fork")
@pytest.mark.parametrize("take_back", [forks.release, forks.delete_if_unused])
def test_a_failed_fork_is_taken_back_unless_it_has_been_used(broker, call, take_back):
    store = broker.store
    forks.create(store, call, TARGET, NARROW)
    take_back(store, TARGET._replace(token="other"))
    assert forks.exists(store, TARGET)
    take_back(store, TARGET)
    assert (forks.exists(store, TARGET), summaries.read_identity(store, TARGET.get_key(store))) == (
        False,
        None,
    )

    forks.create(store, call, TARGET, NARROW)
    calls.cancel(store, broker.submit(broker.session("fork")), "requested", revoke=False)
    take_back(store, TARGET)
    assert forks.exists(store, TARGET)


@scripts("record_restore")
def test_each_session_is_told_of_a_restore_once(broker, worker, call):
    root = broker.session()
    child = broker.session("child", root)
    snapshot_calls.record_restore(broker.store, call, "Restored.", is_finished=True)
    assert snapshot_calls.read(broker.store, call).has_restored
    assert worker.claim(broker.submit(root, operation="exec")).restore_notice is None
    for session in (root, child):
        told = broker.submit(session)
        assert [worker.claim(told).restore_notice for _ in range(2)] == ["Restored."] * 2
        assert worker.claim(broker.submit(session)).restore_notice is None


def test_a_child_of_a_fork_cannot_unlock_a_tool_that_the_source_lacked():
    source = [
        Selection(depth=1),
        Selection(toolsets=["web"], additional_tools=["extra"], depth=1, is_resumed=True),
    ]
    child = Selection(additional_tools=["extra"], depth=1)
    manifest = ToolManifest(tools=[], toolsets=TOOLSETS, ceilings=[], scoped_helpers=False, overrides=[])
    for selections in (source, [child, *inherit_selections(source)]):
        (allowed,) = manifest.scope(selections, False).allowlists
        assert "extra" not in allowed
