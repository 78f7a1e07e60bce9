"""A fleet on `broker_config/tls.conf`, in which gateways, workers and Flower have only their own users."""

import json
import re
import subprocess
from contextlib import closing, suppress

import pytest
import requests

from hermes_tasks import BrokerUnavailableError
from support.brokers import tls_options
from support.guarding import ASKS, MARK, marks, new_session
from support.machine import COMMAND, ROOT, free_port, need, open_folder
from support.services import Fleet, Worker, clean_environment, run_command
from support.sessions import keep_busy, outcome_of
from support.waiting import TIMEOUT, eventually

pytestmark = pytest.mark.xdist_group(__name__)
PROFILES = {
    "default": {
        "approvals": {"mode": "manual", **ASKS},
        "limits": {"calls_per_minute": 1000, "session": {"concurrent_calls": 1}},
    }
}


class Secured(Fleet):
    def __init__(self, folder):
        self.port = free_port()
        super().__init__(folder, config="tls.conf", options=["--tls-port", self.port, *tls_options(folder)])

    def url_of(self, user):
        url = (
            self.redis.url_of(user)
            .replace("redis:", "rediss:")
            .replace(f":{self.redis.port}/", f":{self.port}/")
        )
        return f"{url}?ssl_ca_certs={self.folder}/crt"

    def env_of(self, user, **more):
        return clean_environment(HERMES_TASKS_BROKER_URL=self.url_of(user), **more)

    def serve(self, name, user, **env):
        self._beats.append(Worker(self.folder / f"{name}.log", [*COMMAND, name], self.env_of(user, **env)))
        return self._beats[-1]

    def refusals(self):
        """Return the ACL refusals since the last call. Redis logs them even if a library hides the error."""
        entries = self.redis.admin.acl_log(128)
        self.redis.admin.acl_log_reset()
        return {(it["username"], str(it["object"])) for it in entries}


@pytest.fixture(scope="module")
def secured():
    with open_folder() as folder, closing(Secured(folder)) as fleet:
        worker = fleet.start_worker("only", profiles=PROFILES, url=fleet.url_of("worker"))
        beat = fleet.serve("beat", "worker")
        fleet.flower = fleet.serve(
            "flower", "flower", FLOWER_PORT="0", FLOWER_BASIC_AUTH="a:b", FLOWER_ADDRESS="127.0.0.1"
        )
        for service in (worker, beat, fleet.flower):
            service.ready()
        yield fleet


@pytest.fixture
def client(secured):
    with secured.client(secured.url_of("gateway")) as client:
        yield client


def test_the_certificate_is_checked_and_no_user_has_anothers_password(secured):
    url = secured.url_of("gateway")
    for wrong, words in [
        (url.partition("?")[0], "certificate"),
        (url.replace("//gateway", "//worker"), "password"),
    ]:
        with pytest.raises(BrokerUnavailableError, match=words):
            secured.client(wrong).session("s")
    assert secured.refusals() == {("worker", "AUTH")}


def test_the_gateways_user_can_do_all_that_a_client_does(secured, client, sleeper, tmp_path):
    def shout(text: str) -> str:
        return text.upper()

    tools = new_session(client, gateway_tools=[shout], on_approval=lambda request: "always")
    session = tools.session
    assert tools.run("print(tool_call('shout', {'text': 'a'}))").strip() == "A"
    assert (tools.terminal(**MARK).status, marks(tools)) == ("ok", 1)
    child = session.delegate("child", toolsets=["file"])
    assert (
        child.call("write_file", {"path": "a", "content": "a" * 20_000}, idempotency_key="k").status == "ok"
    )
    session.download("a", tmp_path / "a")
    session.upload(tmp_path / "a", "b")
    assert tools.sh("wc -c < b") == "20000"
    tools.start("true", notify_on_complete=True)
    assert next(session.events(timeout=TIMEOUT)).type == "process_exited"

    running = keep_busy(session, sleeper)
    queued = session.submit("terminal", MARK)
    for call in (queued, running):
        call.cancel()
        assert outcome_of(call) == ("cancelled", "cancelled")
    session.close()

    ran = run_command("audit", "--json", "--session", session.id, env=secured.env_of("gateway"))
    ends = {it["id"]: it for it in map(json.loads, ran.stdout.splitlines()) if it["phase"] == "end"}
    assert [ends[it.id]["status"] for it in (queued, running)] == ["cancelled", "cancelled"]
    assert {("shout", "allow"), ("terminal", "approve")} <= {
        (it["tool"], it["decision"]) for it in ends.values()
    }
    ran = run_command("status", "--json", env=secured.env_of("gateway"))
    assert [it["name"] for it in json.loads(ran.stdout)["workers"]] == ["only"]
    assert secured.refusals() == set()


def test_flowers_user_shows_calls_and_workers_and_revokes(secured, client, sleeper):
    def api(method, path):
        with requests.Session() as http:
            http.trust_env = False
            url = re.search(r"ready at (\S+)", secured.flower.log)[1]
            return http.request(method, f"{url}/api/{path}", auth=("a", "b"), timeout=TIMEOUT)

    def state():
        with suppress(ValueError):
            return api("GET", f"task/info/{call.id}").json()["state"]

    call = keep_busy(new_session(client).session, sleeper)
    eventually(lambda: state() == "STARTED", "Flower to show it")
    eventually(lambda: api("GET", "workers?status=1").json() == {"hermes@only": True}, "a heartbeat")
    eventually(lambda: api("GET", "queues/length").json()["active_queues"], "the queues")
    assert api("POST", f"task/revoke/{call.id}").ok
    assert outcome_of(call) == ("cancelled", "cancelled")
    eventually(lambda: state() == "REVOKED", "Flower to show its end")
    # Flower's user may not write to the call's record, so its revoke goes through the workers.
    assert secured.refusals() == {("flower", "hsetnx")}


@pytest.mark.parametrize(
    ("user", "commands"),
    [
        (
            "flower",
            ["INFO", "LPUSH hermes.default.local x", "HSET hermes:call:x a b", "DEL hermes:audit:x"],
        ),
        ("flower", ["XRANGE hermes:call:x:events - +", "HMGET hermes:session:x secret", "PSUBSCRIBE *"]),
        ("gateway", ["BRPOP hermes.default.local 1", "SCAN 0", "PSUBSCRIBE *", "PUBLISH /0.celery.pidbox x"]),
        (
            "worker",
            ["GET another", "FLUSHALL", "CONFIG SET appendonly no", "ACL SETUSER x", "SCAN 0", "KEYS *"],
        ),
    ],
)
def test_what_a_user_may_not_do(secured, user, commands):
    """Uses ACL DRYRUN, so none of the commands is run."""
    for command in commands:
        assert "permissions" in secured.redis.admin.execute_command("ACL", "DRYRUN", user, *command.split())


@pytest.mark.parametrize("user", ["gateway", "flower"])
def test_a_worker_does_not_start_as_another_user(secured, user, tmp_path):
    ran = run_command("worker", "--state-dir", str(tmp_path), env=secured.env_of(user))
    assert (ran.returncode, "the rights of 'worker'" in ran.stderr) == (2, True), ran.stderr
    assert [name for name, _ in secured.refusals()] == [user]


def test_redis_does_not_start_until_the_passwords_are_filled_in(tmp_path):
    folder = ROOT / "broker_config"
    argv = [need("redis-server"), folder / "redis.conf", "--dir", tmp_path, "--aclfile", folder / "users.acl"]
    argv += ["--port", str(free_port())]
    ran = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (ran.returncode, ran.stdout.count("The password hash must be")) == (1, 3)
