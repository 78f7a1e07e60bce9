"""A worker's metrics, its health and its JSON log."""

import json
import re
import signal
import subprocess
from contextlib import closing

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from hermes_tasks import ConfigError
from hermes_tasks.monitoring.http_server import start_monitor
from hermes_tasks.monitoring.metrics import MAX_DEFERRED_TOOL_LABELS
from support.catalog import plain
from support.guarding import ASKS, MARK, install, new_session, requests_of
from support.machine import COMMAND, ROOT, need, open_folder
from support.services import Fleet, Worker, clean_environment
from support.sessions import ONE_AT_A_TIME, keep_busy, outcome_of, run_until
from support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.xdist_group(__name__)
SECRET = 'pä"ss\\word-1'
PROFILES = {
    "default": {},
    "single": ONE_AT_A_TIME["default"],
    "asking": {"approvals": {"mode": "manual", **ASKS}},
    "sourced": {
        "mcp_servers": {
            "plain": plain(env={"TOKEN": "${A_TOKEN}"}),
            "broken": {"command": "/no/such/program"},
        }
    },
    "elsewhere": {"terminal": {"backend": "docker"}},
}
MONITORED = {"HERMES_TASKS_MONITOR": "0", "HERMES_TASKS_LOG_FORMAT": "json", "A_TOKEN": SECRET}
HOOK = """
import os, time
from hermes_tasks.worker import lease
def pre_call(call):
    if (path := call.arguments.get("path", "")).endswith("unstick"):
        heartbeat, seconds = lease.workers.heartbeat, lease.TIMINGS.heartbeat_stuck
        def stuck(*arguments):
            lease.TIMINGS.heartbeat_stuck = 0.1
            while not os.path.exists(path):
                time.sleep(0.02)
            lease.workers.heartbeat, lease.TIMINGS.heartbeat_stuck = heartbeat, seconds
            return heartbeat(*arguments)
        lease.workers.heartbeat = stuck
    if call.arguments.get("path") == "raise":
        raise RuntimeError("It leaks " + os.environ["A_TOKEN"])
"""


def url_of(worker):
    return eventually(lambda: re.search(r"are at (http://127\.0\.0\.1:\d+)", worker.log))[1]


def get(worker, path):
    with requests.Session() as http:
        http.trust_env = False
        return http.get(url_of(worker) + path, timeout=TIMEOUT)


def health(worker):
    return [(it.status_code, it.text.strip()) for it in (get(worker, "/healthz"), get(worker, "/readyz"))]


def samples(worker, name, **labels):
    return [
        it
        for family in text_string_to_metric_families(get(worker, "/metrics").text)
        for it in family.samples
        if it.name == f"hermes_tasks_{name}" and labels.items() <= it.labels.items()
    ]


def value(worker, name, **labels):
    (sample,) = samples(worker, name, **labels)
    return sample.value


def lines(service):
    return list(map(json.loads, service.log.splitlines()))


@pytest.fixture(scope="module")
def watched():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "leaky.py").write_text(HOOK)
        fleet.worker(profiles=PROFILES, env=MONITORED | install(folder, "hermes_tasks.hooks", leaky="leaky"))
        yield fleet


@pytest.fixture
def worker(watched):
    return watched.workers[0]


@pytest.fixture
def client(watched):
    with watched.client() as client:
        yield client


def test_queue_wait_duration_and_outcome_and_what_waits(worker, client, sleeper):
    tools, by = new_session(client, profile="single"), {"profile": "single", "backend": "local"}
    assert value(worker, "fleet_failures_total", profile="single", code="queue_timeout") == 0
    busy = keep_busy(tools.session, sleeper)
    waiting = tools.session.submit("execute_code", {"code": "read_file('missing')"})
    assert outcome_of(tools.session.submit("terminal", MARK, timeout=0.3)) == ("timeout", "timeout")
    gauges = [("calls_running", {}), ("environments", by), ("calls_held_back", {"profile": "single"})]
    assert [value(worker, name, **labels) for name, labels in gauges] == [1, 1, 1]
    busy.cancel()
    assert outcome_of(waiting) == ("ok", None)

    ended = samples(worker, "calls_total", **by)
    assert {(*map(it.labels.get, ("tool", "nested", "status", "code")), it.value) for it in ended} == {
        ("terminal", "false", "cancelled", "cancelled", 1),
        ("execute_code", "false", "ok", "", 1),
        ("read_file", "true", "error", "tool_failed", 1),
    }
    # Each spans the whole of the call that timed out.
    assert value(worker, "queue_wait_seconds_sum", tool="execute_code", **by) >= 0.3
    assert value(worker, "call_duration_seconds_sum", tool="terminal", **by) >= 0.3
    assert not samples(worker, "queue_wait_seconds_count", tool="read_file", **by)
    for _ in range(2):  # no worker saw it, and it is counted once
        assert value(worker, "fleet_failures_total", profile="single", code="queue_timeout") == 1
    assert value(worker, "fleet_failures_total", profile="elsewhere", code="no_worker") == 0
    tools.session.close()
    assert value(worker, "environments", **by) == 0


def test_approvals(worker, client):
    session = new_session(client, profile="asking").session
    for choice in ("deny", "session"):
        call = session.submit("terminal", MARK)
        (request,) = requests_of(call)
        assert value(worker, "approvals_open", profile="asking") == 1
        client.answer(request.id, choice)
        call.result(TIMEOUT)
    session.call("terminal", MARK)
    answers = {it.labels["answer"]: it.value for it in samples(worker, "approvals_total")}
    assert answers == {"deny": 1, "session": 1, "granted": 1}
    assert [
        value(worker, it, profile="asking") for it in ("approvals_open", "approval_wait_seconds_count")
    ] == [0, 2]


def test_tool_sources(worker):
    def states():
        found = samples(worker, "tool_source_state")
        return {it.labels["toolset"]: it.labels["state"] for it in found if it.value}

    eventually(lambda: states() == {"mcp-plain": "up", "mcp-broken": "down"}, states)
    assert value(worker, "tool_source_tools", toolset="mcp-plain") > 0


def test_a_model_cannot_create_unlimited_labels(worker, client):
    def numbered(number):
        def function() -> int:
            return number

        function.__name__ = f"real_{number}"
        return function

    count = MAX_DEFERRED_TOOL_LABELS + 3
    tools = new_session(client, gateway_tools=list(map(numbered, range(count))))
    for number in range(3):
        tools.session.call(f'made_up_{number}"\n', {})
        tools.tool_call(name=f"made_up_{number}")
    for number in range(count):
        assert tools.tool_call(name=f"real_{number}").status == "ok"
    counts = {it.labels["tool"]: it.value for it in samples(worker, "calls_total", profile="default")}
    assert (counts["(unknown)"], counts["(gateway)"], counts["real_0"]) == (6, 3, 1)
    assert "made_up" not in get(worker, "/metrics").text


def test_promtool_accepts_the_metrics_and_they_are_those_that_the_rules_and_docs_name(worker):
    text = get(worker, "/metrics").text
    subprocess.run([need("promtool"), "check", "metrics"], input=text, text=True, check=True)
    served = set(re.findall(r"# TYPE hermes_tasks_(\w+)", text))
    files = [*ROOT.glob("deploy/prometheus/*"), *ROOT.glob("deploy/kubernetes/*")]
    used = {it for file in files for it in re.findall(r"hermes_tasks_(\w+)", file.read_text())}
    assert {it.removesuffix("_bucket") for it in used} <= served
    assert served <= set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))


def test_the_log_is_json_with_call_ids_and_no_secret_or_argument(worker, client):
    session = client.session('"chat"')
    call = session.submit("execute_code", {"code": "read_file('raise')  # private"})
    call.result(TIMEOUT)
    own = [it for it in lines(worker) if it.get("call_id", "").startswith(call.id)]
    assert [(it["call_id"].removeprefix(call.id), it["level"], it.get("status")) for it in own] == [
        ("", "info", None),
        (".1", "info", None),
        (".1", "error", None),
        (".1", "info", "denied"),
        ("", "info", "ok"),
    ]
    assert own[2]["exception"].endswith("It leaks [redacted-secret:A_TOKEN]")
    assert (own[-1]["tool"], own[-1]["session"]) == ("execute_code", '"chat"')
    assert not re.search("word-1|private", worker.log)
    assert not re.search(f"chat|private|{call.id}", get(worker, "/metrics").text)


def test_beat_logs_json_even_of_its_own_failure(watched, worker):
    eventually(lambda: value(worker, "beat_age_seconds") > 2, "beat to be missed")
    argv = [*COMMAND, "beat", "--log-format", "json"]
    beat = Worker(
        watched.folder / "beat.log", argv, clean_environment(HERMES_TASKS_BROKER_URL=watched.redis.url)
    )
    try:
        assert lines(beat.ready())[0]["message"].startswith("Beat is ready")
        eventually(lambda: value(worker, "beat_age_seconds") <= 2, "a sweep")
    finally:
        beat.stop()
    ran = watched.command(
        "beat", "--log-format", "json", "--broker", watched.redis.url.replace("//hermes", "//x")
    )
    assert (ran.returncode, json.loads(ran.stderr)["level"]) == (125, "error")


def test_a_worker_whose_heartbeats_hang_is_not_alive(worker, client, tmp_path):
    new_session(client).read_file(path=str(tmp_path / "unstick"))
    eventually(lambda: health(worker) == [(503, "stuck")] * 2, "it to be stuck")
    (tmp_path / "unstick").touch()
    eventually(lambda: health(worker) == [(200, "ok")] * 2, "it to recover")


def test_a_wrong_or_taken_address_is_refused(worker):
    wrong = dict.fromkeys(["yes", "70000", "http://127.0.0.1:1"], "must look like")
    for address, words in {**wrong, url_of(worker).removeprefix("http://"): "already in use"}.items():
        with pytest.raises(ConfigError, match=words):
            start_monitor(address, None)


def test_a_full_worker_shows_its_queue_and_stays_alive_through_an_outage_and_a_stop(fleet):
    worker = fleet.worker(pool={"concurrency": 1}, env={"HERMES_TASKS_MONITOR": "0"})
    assert health(worker) == [(200, "ok"), (200, "ok")]
    assert (get(worker, "/").status_code, value(worker, "concurrency")) == (404, 1)
    listening = [it.laddr.ip for it in psutil.Process(worker.process.pid).net_connections() if not it.raddr]
    assert listening == ["127.0.0.1"]
    client = fleet.client()
    call = run_until(client.session("a"), fleet.folder / "go")
    queued = [client.session(name).submit("terminal", MARK) for name in "bc"]
    assert value(worker, "queue_depth", profile="default", backend="local") == 2
    for each in queued:
        each.cancel()

    fleet.redis.stop()
    eventually(lambda: health(worker) == [(200, "ok"), (503, "no broker")], "it to be unready")
    assert (value(worker, "broker_up"), value(worker, "calls_running")) == (0, 1)
    fleet.redis.start()
    eventually(lambda: health(worker)[1] == (200, "ok"), "it to be ready again")
    worker.process.send_signal(signal.SIGTERM)
    eventually(lambda: health(worker) == [(200, "ok"), (503, "stopping")], "it to stop")
    (fleet.folder / "go").touch()
    assert (outcome_of(call), worker.process.wait(TIMEOUT)) == (("ok", None), 0)
    assert not re.search("Traceback|A call has", worker.log)
