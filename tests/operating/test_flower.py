"""Flower through its API, beside a worker that Celery's own command has started."""

import json
import re
from contextlib import closing

import psutil
import pytest
import requests
import yaml

from hermes_tasks.monitoring.flower import is_installed
from support.machine import missing, open_folder
from support.operating import CELERY, Flower, celery, start
from support.services import Fleet
from support.waiting import TIMEOUT, eventually, until_started

pytestmark = pytest.mark.xdist_group(__name__)
PROFILES = {
    "default": {"approvals": {"tools": {"write_file": "deny"}}},
    "narrow": {
        "limits": {"session": {"concurrent_calls": 1, "queued_calls": 1}},
        "terminal": {"reattach_seconds": 0},  # so that a call is lost with its worker
    },
    "unserved": {},
}
PRIVATE = "kept-from-flower"


def start_celery_worker(fleet):
    argv = [
        *CELERY,
        "worker",
        "-n",
        "stock@box",
        "-l",
        "INFO",
        "-Q",
        "hermes.default.local,hermes.narrow.local",
    ]
    files = {"CONFIG": fleet.folder / "config.yaml", "STATE_DIR": fleet.folder / "state"}
    return start(fleet, argv, **{f"HERMES_TASKS_{name}": str(it) for name, it in files.items()})


@pytest.fixture(scope="module")
def fleet():
    if not is_installed():
        missing("The extra 'flower'")
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        (folder / "config.yaml").write_text(yaml.safe_dump({"profiles": PROFILES}))
        fleet.celery_worker = start_celery_worker(fleet).ready()
        yield fleet


@pytest.fixture(scope="module")
def early(fleet):
    """A call that has ended before Flower starts."""
    call = fleet.client().session("early").submit("terminal", {"command": f"echo {PRIVATE}"})
    assert call.result(TIMEOUT).value["output"] == PRIVATE
    return call


@pytest.fixture(scope="module")
def flower(fleet, early):
    return Flower.start(fleet, HERMES_TASKS_BROKER_URL=fleet.redis.url_of("flower"))


def test_each_call_shows_how_it_really_ended(fleet, flower, early, sleeper):
    client, wait = fleet.client(), {"command": f"{sleeper} # {PRIVATE}"}
    session, narrow = client.session("s"), client.session("n", profile="narrow")
    unserved = client.session("u", profile="unserved").submit("terminal", wait)
    lost = until_started(narrow.submit("terminal", wait))
    queued, overloaded = narrow.submit("terminal", wait), narrow.submit("terminal", wait)
    assert flower.task(queued.id, "RECEIVED")["worker"] is None
    assert flower.task(lost.id, "STARTED")["worker"] == "stock@box"
    queued.cancel()
    program = session.submit("execute_code", {"code": f"read_file('{PRIVATE}'); raise OSError('{PRIVATE}')"})
    denied = session.submit("write_file", {"path": "a", "content": PRIVATE})
    late = session.submit("terminal", wait, timeout=0.3)
    for call in (program, denied, late):
        call.result(TIMEOUT)
    fleet.celery_worker.process.kill()
    fleet.celery_worker.process.wait()
    fleet.celery_worker = start_celery_worker(fleet).ready()
    unserved.result(TIMEOUT)
    ids = {"default": "s", "narrow": "n", "unserved": "u"}
    for call_id, tool, profile, state, result in [
        (early.id, "terminal", "default", "SUCCESS", "ok"),
        (queued.id, "terminal", "narrow", "REVOKED", "cancelled"),
        (overloaded.id, "terminal", "narrow", "FAILURE", "error: overloaded"),
        (lost.id, "terminal", "narrow", "FAILURE", "lost: worker_lost"),
        (unserved.id, "terminal", "unserved", "FAILURE", "error: no_worker"),
        (denied.id, "write_file", "default", "FAILURE", "denied: blocked"),
        (late.id, "terminal", "default", "FAILURE", "timeout"),
        (program.id, "execute_code", "default", "FAILURE", "error: tool_failed"),
        (f"{program.id}.1", "read_file", "default", "FAILURE", "error: tool_failed"),
    ]:
        task = flower.task(call_id, state)
        label = {
            "tool": tool,
            "profile": profile,
            "session": "early" if call_id == early.id else ids[profile],
        }
        assert (task["kwargs"], task["result"]) == (repr(label), result)
    assert flower.task(program.id, "FAILURE")["children"] == [f"{program.id}.1"]
    assert [it["hostname"] for it in flower.get("workers?json=1").json()["data"]] == ["stock@box"]


def test_no_page_has_an_argument_an_output_or_a_password(fleet, flower, early, sleeper):
    call = until_started(
        fleet.client().session("s", labels={"user": PRIVATE}).submit("terminal", {"command": str(sleeper)})
    )
    flower.task(call.id, "STARTED")
    pages = ["worker/stock@box", "", "broker", "metrics", "api/tasks", "api/workers", "api/queues/length"]
    replies = [flower.get(page) for page in (*pages, f"task/{early.id}", f"task/{call.id}")]
    call.cancel()
    assert [reply.status_code for reply in replies] == [200] * len(replies)
    shown = "".join(reply.text for reply in replies) + flower.service.log
    assert ("hermes.default.local" in shown, call.id in replies[0].text) == (True, True)
    assert [it for it in (PRIVATE, sleeper.seconds, fleet.redis.password) if it in shown] == []


def test_the_search_finds_the_calls_of_a_session_and_its_children(fleet, flower, sleeper):
    def search(query):
        form = {"draw": 1, "start": 0, "length": 100, "search[value]": query, "order[0][column]": 0}
        form |= {"columns[0][data]": "uuid", "order[0][dir]": "asc"}
        return {it["uuid"] for it in flower.post("tasks/datatable", data=form).json()["data"]}

    client, odd_id = fleet.client(), "<img src=x> \"a\\b' OR c=d"
    session = client.session("chat-4")
    running = until_started(session.submit("terminal", {"command": str(sleeper)}))
    program = session.delegate("helper").submit("execute_code", {"code": "terminal('true')"})
    longer, odd = (client.session(it).submit("tool_search", {"query": "a"}) for it in ("chat-42", odd_id))
    flower.task(running.id, "STARTED")
    for call in (program, longer, odd):
        flower.task(call.id, "SUCCESS", "FAILURE")
    assert search("kwargs:session=chat-4") == {running.id, program.id, f"{program.id}.1"}
    assert search("kwargs:session=chat-4 kwargs:child=helper") == {program.id, f"{program.id}.1"}
    assert search('kwargs:"session=<img src=x> \\"a\\\\b\' OR c=d"') == {odd.id}
    assert list(flower.get("api/tasks", params={"search": "kwargs:session=chat-42"}).json()) == [longer.id]
    page = flower.get(f"task/{odd.id}").text
    assert ("&lt;img src=x&gt;" in page, "<img src=x>" in page) == (True, False)
    running.cancel()


@pytest.mark.parametrize("terminate", ["true", "false"])
def test_revoke_and_terminate_cancel(fleet, flower, sleeper, terminate):
    call = fleet.client().session("s").submit("terminal", {"command": str(sleeper)})
    eventually(sleeper.count)
    assert [flower.post(f"api/task/revoke/{it}").status_code for it in ("no", f"{call.id}.1")] == [404, 404]
    assert flower.post(f"api/task/revoke/{call.id}", data={"terminate": terminate}).ok
    assert (call.result(TIMEOUT).error.details["reason"], sleeper.count()) == ("revoked", 0)
    flower.task(call.id, "REVOKED")


def open_routes(flower):
    """Each of Flower's routes, by each method, that answers a request without the right login."""
    from flower.urls import handlers

    patterns = [it[0] if isinstance(it, tuple) else it.regex.pattern for it in handlers]
    paths = {re.sub(r"\(?\.[*+]\)?", "x", it).rstrip("$?") for it in patterns} | {"/static/css/flower.css"}
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
    attempts = [("GET", {}), ("POST", {}), ("GET", {"auth": ("admin", "é")}), ("GET", {"headers": upgrade})]
    with requests.Session() as anonymous:
        anonymous.trust_env = False
        return {
            path
            for path in paths
            for method, more in attempts
            if anonymous.request(
                method, f"{flower.url}/{path.lstrip('/')}", timeout=TIMEOUT, **more
            ).status_code
            != 401
        }


def test_flower_generates_a_login_that_all_but_the_health_check_needs(flower):
    process = psutil.Process(flower.service.process.pid)
    assert [it.laddr.ip for it in process.net_connections() if it.status == psutil.CONN_LISTEN] == [
        "127.0.0.1"
    ]
    assert open_routes(flower) == {"/healthcheck"}
    assert (flower.get("healthcheck", auth=()).text, len(flower.http.auth[1])) == ("OK", 32)
    assert flower.post("api/task/revoke/x", headers={"Origin": "https://other.example"}).status_code == 403


def test_no_setting_takes_the_login_away(fleet, flower):
    (config := fleet.folder / "flowerconfig.py").write_text(
        "basic_auth = ['']\nauth = ''\nurl_prefix = 'f'\n"
    )
    variables = {"FLOWER_UNAUTHENTICATED_API": "true", "FLOWER_BASIC_AUTH": ""}
    other = Flower.start(fleet, f"--conf={config}", command=CELERY, **variables)
    other.url = other.url.rstrip("/")
    assert open_routes(other) == {"/healthcheck"}
    assert (other.get("api/tasks").status_code, other.http.auth == flower.http.auth) == (200, False)
    other.service.stop()


def test_under_oauth_the_metrics_need_the_login_too(fleet):
    other = Flower.start(fleet, "--auth=.*@example.org", "--address=127.0.0.1")
    codes = [
        other.get(it, allow_redirects=False).status_code for it in ("metrics", "api/tasks", "healthcheck")
    ]
    assert (codes, other.http.auth) == ([302, 302, 200], None)
    other.service.stop()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--basic_auth=admin:"], "neither empty"),
        (["--basic_auth=admin:café"], "must be ASCII"),
        (["--basic_auht=a:b"], "Did you mean 'basic_auth'"),
    ],
)
def test_a_setting_that_would_leave_it_open_is_refused(fleet, arguments, cause):
    ran = fleet.command("flower", "--port=0", *arguments)
    assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr


def test_celerys_commands_inspect_and_stop_a_worker_and_flower_revokes_without_one(fleet, flower, sleeper):
    read_only, login = flower, ("--basic_auth", "ann:pw", "--address=127.0.0.1")
    flower = Flower.start(fleet, *login, command=CELERY)
    assert flower.get("api/tasks").status_code == 401
    assert "ann:pw" not in " ".join(psutil.Process(flower.service.process.pid).cmdline()) + flower.service.log
    flower.http.auth = ("ann", "pw")
    session = fleet.client().session("last", profile="narrow")
    running = until_started(session.submit("terminal", {"command": str(sleeper)}))
    waiting = session.submit("terminal", {"command": "true"})
    active = json.loads(celery(fleet, "inspect", "active", "--json", "-d", "stock@box", "-t", "30").stdout)
    assert running.id in [it["id"] for it in active["stock@box"]]
    assert celery(fleet, "control", "shutdown", "-d", "stock@box", "-t", "30").returncode == 0
    eventually(lambda: "Stopping once the running calls have ended" in fleet.celery_worker.log)
    running.cancel()
    assert fleet.celery_worker.process.wait(TIMEOUT) == 0
    assert read_only.post(f"api/task/revoke/{waiting.id}").status_code == 503
    assert flower.post(f"api/task/revoke/{waiting.id}").ok
    assert waiting.result(TIMEOUT).status == "cancelled"
    flower.task(waiting.id, "REVOKED")
    wiped = session.submit("terminal", {"command": "true"})
    flower.task(wiped.id, "RECEIVED")
    fleet.redis.admin.flushdb()
    assert flower.task(wiped.id, "FAILURE")["result"] == "lost: broker_reset"
    assert flower.service.stop() == 0
    beat = start(fleet, [*CELERY, "beat"])
    eventually(lambda: fleet.redis.admin.hget("hermes:pulse", "beat"), lambda: f"a tick: {beat.log}")
