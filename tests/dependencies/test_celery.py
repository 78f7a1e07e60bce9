"""What `hermes_tasks/broker` and the Lua scripts assume about private parts and formats of Celery and kombu.

Each test checks one assumption against a real Redis, most of them with a real Celery worker. If one fails
after an upgrade, its message names the file to adapt. `test_flower.py` covers Celery's command line.
"""

import inspect
import json
import sys
import threading
from base64 import b64decode
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from celery.app.defaults import DEFAULTS
from celery.worker import control as celery_control
from kombu.asynchronous import Hub
from kombu.transport import redis as kombu_redis
from redis.exceptions import OutOfMemoryError

from hermes_tasks.broker.app import make_app
from hermes_tasks.broker.beat import make_beat_service
from hermes_tasks.broker.messages import build_revoke_message, control_channel, parse_revoked_ids
from hermes_tasks.broker.thread_pool import ThreadPool
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.formats import FORMAT
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store
from support import consumer_probe
from support.brokers import Redis
from support.consumer_probe import CLOSED_QUEUE, LATE_QUEUE, OWN_QUEUE
from support.dependencies import assumed_by
from support.machine import open_folder
from support.services import Worker, clean_environment
from support.waiting import TIMEOUT, eventually

LUA = "store/lua/lib/routing.lua"
SCRATCH_QUEUE = "hermes.worker.scratch"


@contextmanager
def start_broker():
    with open_folder() as folder:
        redis = Redis(folder / "redis")
        address = BrokerAddress.parse(redis.url, "hermes")
        try:
            with closing(Store(address)) as store, make_app(address) as app:
                yield SimpleNamespace(folder=folder, redis=redis, address=address, store=store, app=app)
        finally:
            redis.stop()


@pytest.fixture(scope="module")
def broker():
    with start_broker() as broker:
        yield broker


@contextmanager
def run_probe(broker):
    argv = [sys.executable, "-P", consumer_probe.__file__, broker.redis.url]
    probe = Worker(broker.folder / "probe.log", argv, clean_environment())
    try:
        with assumed_by("broker/consumer.py"):
            probe.ready()
        yield probe
    finally:
        probe.process.kill()
        probe.process.wait()


@pytest.fixture(scope="module")
def probe(broker):
    with run_probe(broker) as probe:
        yield probe


def wait_for_line(probe, line):
    eventually(lambda: line in probe.log.splitlines(), f"the probe to print {line!r}")


def lua_message(broker):
    """Return a message as `push_task` in Lua builds it. It is for the task `wake`."""
    workers.wake(broker.store, SCRATCH_QUEUE)
    return json.loads(broker.redis.admin.rpop(SCRATCH_QUEUE))


def send_task(broker, task_id, queue=OWN_QUEUE, task="call_tool", **headers):
    message = lua_message(broker)
    message["headers"] |= {"task": task, "id": task_id, "root_id": task_id, **headers}
    message["properties"]["correlation_id"] = task_id
    broker.redis.admin.lpush(queue, json.dumps(message))


@contextmanager
def subscribed(broker, pattern):
    """Yield a function that returns the messages published so far on the matching channels."""
    with broker.redis.admin.pubsub() as pubsub:
        pubsub.psubscribe(pattern)
        assert pubsub.get_message(timeout=TIMEOUT)["type"] == "psubscribe"
        received = []

        def read():
            while message := pubsub.get_message():
                received.append(message["data"])
            return received

        yield read


def body_of(message):
    return json.loads(b64decode(json.loads(message)["body"]))


def task_events(messages, task_id):
    bodies = [body_of(message) for message in messages]
    events = [event for body in bodies for event in (body if isinstance(body, list) else [body])]
    return [event["type"] for event in events if event.get("uuid") == task_id]


# The task message that Lua builds


def test_the_lua_message_has_the_form_of_celerys_own(broker):
    with assumed_by(LUA):
        broker.app.send_task("wake", queue=SCRATCH_QUEUE)
        theirs, ours = json.loads(broker.redis.admin.rpop(SCRATCH_QUEUE)), lua_message(broker)
        assert ours.keys() == theirs.keys()
        assert ours["properties"].keys() == theirs["properties"].keys()
        assert ours["headers"].keys() - theirs["headers"].keys() == {"sent", "format"}
        assert all(ours[key] == theirs[key] for key in ("content-type", "content-encoding"))
        arguments, keywords, canvas = json.loads(b64decode(theirs["body"]))
        assert json.loads(b64decode(ours["body"])) == [arguments, keywords, {}]
        assert not any(canvas.values())


def test_a_worker_runs_the_lua_message_from_an_undeclared_list(broker, probe):
    with assumed_by(LUA):
        send_task(broker, "ok-lua")
        wait_for_line(probe, "ran ok-lua")
        send_task(broker, "any", task="sweep")
        wait_for_line(probe, "swept")


# Control messages


@pytest.mark.parametrize("command", ["revoke", "terminate"])
def test_a_revoke_is_published_on_the_channel_and_in_the_form_that_we_parse(broker, command):
    with (
        assumed_by("broker/messages.py"),
        subscribed(broker, control_channel(broker.address, "hermes")) as read,
    ):
        getattr(broker.app.control, command)(["a", "b"])
        assert parse_revoked_ids(eventually(read, "the broadcast")[0]) == ["a", "b"]


def test_a_worker_understands_the_revoke_that_we_build(broker, probe):
    with assumed_by("broker/messages.py"):
        channel = control_channel(broker.address, "hermes")
        broker.redis.admin.publish(channel, build_revoke_message("hermes", "ok-built"))
        (reply,) = broker.app.control.broadcast("revoked", reply=True, limit=1, timeout=TIMEOUT)
        assert "ok-built" in reply["hermes@probe"]


# Revokes


def test_the_message_of_a_revoked_task_is_discarded_with_a_signal(broker, probe):
    with assumed_by("broker/revokes.py"):
        broker.app.control.revoke("ok-revoked", reply=True, limit=1, timeout=TIMEOUT)
        send_task(broker, "ok-revoked")
        wait_for_line(probe, "revoked ok-revoked")
        assert "ran ok-revoked" not in probe.log


def test_a_revoke_can_be_forgotten(broker, probe):
    with assumed_by("broker/revokes.py"):
        broker.app.control.revoke("ok-orphan", reply=True, limit=1, timeout=TIMEOUT)
        send_task(broker, "ok-orphan")
        wait_for_line(probe, "revoked ok-orphan")
        send_task(broker, "ok-orphan")
        wait_for_line(probe, "ran ok-orphan")


def test_the_warning_about_a_missing_result_backend_has_the_words_that_we_filter(broker, probe):
    with assumed_by("broker/revokes.py"):
        assert "as revoked in backend" in inspect.getsource(celery_control)
        broker.app.control.revoke("ok-quiet", reply=True, limit=1, timeout=TIMEOUT)
        assert "in backend" not in probe.log


# The thread pool and the choice of queues


def test_terminating_a_running_task_sends_the_revoked_signal(broker, probe):
    with assumed_by("broker/thread_pool.py"):
        send_task(broker, "blocked-1")
        wait_for_line(probe, "ran blocked-1")
        broker.app.control.revoke("blocked-1", terminate=True)
        wait_for_line(probe, "revoked blocked-1")


def test_the_pool_is_given_the_headers_of_each_task(broker, probe):
    with assumed_by("broker/thread_pool.py"):
        send_task(broker, "ok-counted", profile="counted")
        wait_for_line(probe, "released counted")
        assert probe.log.index("acquired counted") < probe.log.index("ran ok-counted")


def test_kombu_reads_only_the_queues_that_the_cycle_returns(broker, probe):
    with assumed_by("broker/thread_pool.py"):
        send_task(broker, "ok-closed", CLOSED_QUEUE)
        for task_id in ("ok-open-1", "ok-open-2", "ok-open-3"):  # a whole round of the three queues
            send_task(broker, task_id)
            wait_for_line(probe, f"ran {task_id}")
        assert broker.redis.admin.llen(CLOSED_QUEUE) == 1


def test_another_thread_can_wake_the_event_loop():
    with assumed_by("broker/thread_pool.py"), closing(Hub()) as hub:
        pool, idle = ThreadPool(1), object()
        pool.register_with_event_loop(hub)
        loop = threading.Thread(target=lambda: next(hub.create_loop(), idle), daemon=True)
        hub.fire_timers = lambda **_: 2 * TIMEOUT  # how long the loop sleeps when it has nothing to do
        loop.start()
        eventually(lambda: pool.wake_event_loop() or not loop.is_alive(), "the loop to wake")


# Tasks


def test_a_task_can_read_a_custom_header(broker, probe):
    with assumed_by("broker/tasks.py"):
        send_task(broker, "ok-newer", format=FORMAT + 1)
        eventually(lambda: "The message of the call ok-newer" in probe.log, "the refusal")
        assert "ran ok-newer" not in probe.log


def test_a_task_can_have_a_strategy_that_runs_nothing(broker, probe):
    with assumed_by("broker/tasks.py"), subscribed(broker, "/0.hermes.events*") as read:
        send_task(broker, "only-a-wake", task="wake")
        send_task(broker, "ok-after-wake")
        eventually(lambda: "task-succeeded" in task_events(read(), "ok-after-wake"), "the next task's event")
        assert task_events(read(), "only-a-wake") == []
        assert "only-a-wake" not in probe.log


@pytest.mark.parametrize(("status", "event"), [("error", "task-failed"), ("cancelled", "task-revoked")])
def test_a_task_can_send_its_own_last_event(broker, probe, status, event):
    with assumed_by("broker/tasks.py"), subscribed(broker, "/0.hermes.events*") as read:
        send_task(broker, f"{status}-1", profile=status)
        wait_for_line(probe, f"released {status}")
        send_task(broker, f"ok-after-{status}")
        eventually(lambda: "task-succeeded" in task_events(read(), f"ok-after-{status}"), "a later event")
        assert task_events(read(), f"{status}-1") == ["task-received", "task-started", event]


# The consumer


def test_a_queue_can_be_added_while_the_worker_runs(broker, probe):
    with assumed_by("broker/consumer.py"):
        send_task(broker, "ok-late", LATE_QUEUE)
        wait_for_line(probe, "ran ok-late")


def test_the_shutdown_command_can_be_replaced_and_should_stop_ends_the_worker():
    with start_broker() as broker, run_probe(broker) as probe, assumed_by("broker/consumer.py"):
        send_task(broker, "ok-outlasting")
        wait_for_line(probe, "ran ok-outlasting")
        broker.app.control.shutdown()
        assert probe.process.wait(TIMEOUT) == 0
        wait_for_line(probe, "default timeout None")
        assert "stopping before False\nstopping after True" in probe.log


# Connections


def test_the_broker_variables_of_celery_are_ignored(broker, monkeypatch):
    for name in ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL"):
        monkeypatch.setenv(name, "memory://")
    with assumed_by("broker/app.py"), make_app(broker.address) as app:
        assert app.connection_for_read().port == app.connection_for_write().port == broker.redis.port


def test_kombu_takes_all_of_our_transport_options(broker):
    with assumed_by("broker/app.py"), broker.app.connection_for_read() as connection:
        options = broker.app.conf.broker_transport_options
        assert {name: getattr(connection.default_channel, name) for name in options} == options
        assert {*options, "queue_order_strategy"} <= set(kombu_redis.Channel.from_transport_options)


def test_celery_knows_all_of_our_settings(broker):
    with assumed_by("broker/app.py"):
        assert broker.app.conf.changes.keys() - DEFAULTS.keys() <= {"deprecated_settings"}


def test_the_wait_between_reconnections_can_be_shortened(broker):
    class InterruptedWaitError(Exception):
        pass

    waits = []

    def give_up_after_two(_error, wait):
        waits.append(wait)
        if len(waits) == 2:
            raise InterruptedWaitError

    with assumed_by("broker/kombu_patches.py"):
        # Nothing listens on this socket.
        address = BrokerAddress.parse(f"unix://{broker.folder}/absent.sock", "hermes")
        with pytest.raises(InterruptedWaitError):
            make_app(address).connection_for_read().ensure_connection(give_up_after_two)
        assert waits == [0.25, 0.5]


def test_inspect_stats_takes_the_transport_options_from_info(broker):
    with assumed_by("broker/kombu_patches.py"):
        assert broker.app.connection_for_write().info()["transport_options"]
        assert broker.app.connection_for_read().info()["transport_options"] == {}


def test_the_patched_channel_overrides_methods_that_kombu_has(broker, monkeypatch):
    def refuse(*_):
        raise OutOfMemoryError

    with assumed_by("broker/kombu_patches.py"), broker.app.connection_for_read() as connection:
        channel = connection.default_channel
        channel.exchange_declare("hermes.full")
        monkeypatch.setattr(kombu_redis.Channel, "_size", refuse)
        monkeypatch.setattr(kombu_redis.Channel, "_queue_bind", refuse)
        assert channel.queue_declare("hermes.full").message_count == 0
        channel.queue_bind("hermes.full", "hermes.full", "key")


def test_closing_a_channel_does_not_restore_its_unacknowledged_messages(broker):
    queue = "hermes.worker.unacknowledged"
    send_task(broker, "ok-unacknowledged", queue)
    with assumed_by("broker/kombu_patches.py"):
        with broker.app.connection_for_read() as connection:
            assert connection.default_channel.basic_get(queue, no_ack=False)
        assert not broker.redis.admin.exists(queue, SCRATCH_QUEUE)


# Beat


def test_beat_calls_apply_entry_and_opens_no_connection(broker, monkeypatch):
    monkeypatch.setattr(TIMINGS, "sweep_interval", 0.05)
    intervals = []
    with assumed_by("broker/beat.py"):
        address = BrokerAddress.parse(f"unix://{broker.folder}/absent.sock", "hermes")
        beat = make_beat_service(address, intervals.append)
        thread = threading.Thread(target=beat.start, daemon=True)
        thread.start()
        try:
            eventually(lambda: len(intervals) > 1, "two sweeps to be due")
        finally:
            beat.stop()
        thread.join(TIMEOUT)
        assert (set(intervals), thread.is_alive()) == ({0.05}, False)
