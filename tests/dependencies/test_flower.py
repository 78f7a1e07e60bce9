"""What our code assumes about private or undocumented parts of Flower, tornado and Celery's command line.

These tests need no broker. If one fails after an upgrade, its message names the file to adapt.
"""

import asyncio
import inspect
import logging
import os
import pickle
import re
import subprocess
import sys
from copy import copy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery.bin.celery import celery as celery_command
from click.testing import CliRunner

from hermes_tasks.broker import celery_cli
from hermes_tasks.broker.app import make_app, wrap_revoke
from hermes_tasks.broker.event_state import NO_WORKER, TaskEvent, TaskSummary, TaskTable
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.monitoring.flower import is_installed
from support.dependencies import assumed_by
from support.machine import missing

LOGIN = {"auth_username": "admin", "auth_password": "secret"}
RECEIVED = TaskEvent("received", 1.0, {"name": "call_tool", "kwargs": "{}"})


@pytest.fixture(autouse=True)
def _flower_is_installed():
    if not is_installed():
        missing("flower")


@pytest.fixture
def address(tmp_path):
    return BrokerAddress(f"unix://{tmp_path}/no-server.sock", "hermes")


@pytest.fixture
def state():
    with assumed_by("monitoring/flower/mirror.py"):
        from flower.events import EventsState

        return EventsState()


@pytest.fixture
def with_flower(address):
    """Return a function that runs `scenario(flower, fetch)` against our Flower application on loopback."""

    async def run(scenario):
        from flower.options import options as defaults
        from tornado.httpclient import AsyncHTTPClient

        from hermes_tasks.monitoring.flower.server import _Flower

        values = {name.replace("-", "_"): copy(value) for name, value in defaults.as_dict().items()}
        values |= {"address": "127.0.0.1", "port": 0, "basic_auth": ["admin:secret"]}
        flower = _Flower(SimpleNamespace(address=address), SimpleNamespace(**values))
        port = flower.start_http_server()

        def fetch(path, **options):
            return AsyncHTTPClient().fetch(f"http://127.0.0.1:{port}{path}", raise_error=False, **options)

        await scenario(flower, fetch)

    return lambda scenario: asyncio.run(run(scenario))


def test_find_handler_sees_every_request(with_flower):
    async def scenario(_flower, fetch):
        for path in ("/", "/metrics", "/static/favicon.ico", "/no/such/route"):
            assert (await fetch(path)).code == 401, path
        assert (await fetch("/api/task/revoke/x", method="POST", body="")).code == 401
        assert (await fetch("/healthcheck")).code == 200

    with assumed_by("monitoring/flower/server.py"):
        with_flower(scenario)


def test_our_metrics_handler_replaces_flowers(with_flower):
    async def scenario(flower, fetch):
        assert b"flower_" in (await fetch("/metrics", **LOGIN)).body
        flower.options.basic_auth, flower.options.auth = [], ".*@example.org"
        assert (await fetch("/metrics", follow_redirects=False)).code == 302, "no redirect to the OAuth login"

    with assumed_by("monitoring/flower/login.py"):
        with_flower(scenario)


def test_revoking_goes_through_run_blocking_to_the_apps_control(with_flower):
    async def scenario(flower, fetch):
        outcomes = [True, False, BrokerUnavailableError("down")]
        flower.capp.control.revoke = revoke = Mock(side_effect=outcomes)
        codes = [(await fetch("/api/task/revoke/x", method="POST", body="", **LOGIN)).code for _ in outcomes]
        assert codes == [200, 404, 503]
        revoke.assert_called_with("x", terminate=False, signal="SIGTERM")

    with assumed_by("monitoring/flower/revoke.py"):
        with_flower(scenario)


def test_the_apps_revoke_can_be_wrapped(address):
    with assumed_by("broker/app.py"):
        app = make_app(address)
        original = app.control.revoke
        wrap_revoke(app, lambda *arguments: arguments)
        assert app.control.revoke("x") == (original, "x")


def test_events_arrive_through_on_event_and_the_loop_takes_signal_handlers(with_flower):
    async def scenario(flower, _fetch):
        assert "self.on_event" in inspect.getsource(type(flower.events).run)
        assert flower.io_loop.asyncio_loop is asyncio.get_running_loop()
        assert flower.workers == {}
        flower.inspector.inspect = inspect_workers = Mock()
        event = {"hostname": "w", "timestamp": 1.0, "local_received": 1.0, "clock": 0}
        flower.events.on_event({**event, "type": "task-received", "uuid": "x"})
        flower.events.on_event({**event, "type": "worker-heartbeat"})
        await asyncio.sleep(0)
        assert (list(flower.events.state.workers), len(flower.events.state.tasks)) == (["w"], 0)
        inspect_workers.assert_called_once()
        assert callable(flower.start)
        assert callable(flower.stop)

    with assumed_by("monitoring/flower/server.py"):
        with_flower(scenario)


def test_flowers_functions_read_its_options_and_variables(tmp_path):
    # In a process of its own, because tornado's options are global.
    code = """
from flower.urls import settings
from hermes_tasks.monitoring.flower.settings import configure

options = configure(["--url-prefix", "watch", "--debug=false"], "admin:generated")
print(options.port, options.address, options.basic_auth, options.enable_events, settings["login_url"])
"""
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path), "FLOWER_PORT": "1234"}
    ran = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    with assumed_by("monitoring/flower/settings.py"):
        assert ran.stdout.strip() == "1234 127.0.0.1 ['admin:generated'] False /watch/login", ran.stderr


def test_the_warning_that_we_filter_has_the_same_logger_and_text():
    with assumed_by("monitoring/flower/settings.py"):
        from flower import inspector

        assert inspector.logger is logging.getLogger("flower.inspector")
        assert re.search(r'warning\(\s*"Inspect method %s failed",', inspect.getsource(inspector))


def test_a_task_without_a_worker_leaves_no_worker_behind(state):
    with assumed_by("broker/event_state.py"):
        TaskTable(state).update("x", NO_WORKER, [RECEIVED])
        assert (state.tasks["x"].worker, list(state.workers)) == (None, [])
        restored = TaskTable(pickle.loads(pickle.dumps(state)))  # as by --persistent
        assert list(restored.tasks()) == [TaskSummary("x", "call_tool", "RECEIVED", 1.0, "{}")]
    with assumed_by("monitoring/flower/mirror.py"):
        gauge = state.metrics.number_of_prefetched_tasks
        labels = {"worker": NO_WORKER, "task": "call_tool"}
        assert labels in [it.labels for it in gauge.collect()[0].samples]
        gauge.remove(NO_WORKER, "call_tool")
        assert labels not in [it.labels for it in gauge.collect()[0].samples]


def test_task_events_set_the_state_once_and_are_no_heartbeats(state):
    started, succeeded = TaskEvent("started", 2.0, {}), TaskEvent("succeeded", 3.0, {"runtime": 1.0})
    with assumed_by("broker/event_state.py"):
        table = TaskTable(state)
        table.update("x", "w", [RECEIVED, started])
        assert (state.tasks["x"].state, state.tasks["x"].worker.hostname) == ("STARTED", "w")
        table.update("x", "w", [RECEIVED, started, succeeded])
        table.update("x", "w", [TaskEvent("failed", 4.0, {})])
        assert state.tasks["x"].state == "SUCCESS"
        assert dict(state.counter["w"]) == {"task-received": 1, "task-started": 1, "task-succeeded": 1}
        assert not state.workers["w"].heartbeats


@pytest.fixture
def run_celery(address, monkeypatch):
    """Return a function that runs `celery ARGUMENTS` with recording hooks, and returns what they got."""
    received = []

    def service(options):
        received.append(options)
        return 7

    def load_app(_name):
        received.append(celery_cli.get_broker_option())
        app = make_app(address)
        celery_cli.replace_commands(app, worker=service, beat=service, flower=received.append)
        return app

    def run(*arguments):
        result = CliRunner().invoke(celery_command, ["-A", "ours", *arguments], catch_exceptions=False)
        return result.exit_code, received

    with assumed_by("broker/celery_cli.py"):
        from flower.command import flower

        monkeypatch.setattr(flower, "callback", flower.callback)  # to restore it afterwards
        monkeypatch.setattr(sys.modules["celery.bin.celery"], "find_app", load_app)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `--broker` sets a variable
    return run


def test_celery_worker_passes_its_options_to_our_service(run_celery, address):
    with assumed_by("broker/celery_cli.py"):
        options = "-n w@h -l INFO -f w.log --pidfile w.pid -c 3 -Q a -B -E --without-gossip --time-limit 5"
        exit_code, received = run_celery("--broker", address.url, "worker", *options.split())
        expected = celery_cli.ServiceOptions(
            "w@h", logging.INFO, "w.log", "w.pid", 3, ["a"], True, True, unsupported=["time_limit"]
        )
        assert (exit_code, received) == (7, [address.url, expected])
        assert {it.name for it in celery_command.commands["worker"].params} >= celery_cli.SUPPORTED_OPTIONS


def test_celery_beat_calls_our_service(run_celery):
    with assumed_by("broker/celery_cli.py"):
        _, (broker, options) = run_celery("beat", "--pidfile", "b.pid")
        assert (broker, options.pidfile, options.hostname, options.unsupported) == (None, "b.pid", None, [])


def test_celery_flower_calls_the_replaced_callback(run_celery):
    with assumed_by("broker/celery_cli.py"):
        assert run_celery("flower", "--port=0") == (0, [None, ("--port=0",)])


def test_a_pid_file_is_written_and_locked(tmp_path):
    with assumed_by("broker/celery_cli.py"):
        celery_cli.lock_pidfile(str(tmp_path / "free.pid"))
        assert int((tmp_path / "free.pid").read_text()) == os.getpid()
        (tmp_path / "held.pid").write_text(f"{os.getppid()}\n")
        with pytest.raises(SystemExit):
            celery_cli.lock_pidfile(str(tmp_path / "held.pid"))
