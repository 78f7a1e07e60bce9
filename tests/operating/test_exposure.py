"""Secrets stay out of command lines, and an open broker or its readable files are reported."""

import re

import pytest

from hermes_tasks.cli.process_title import redact
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.monitoring.doctor import fleet as checks
from hermes_tasks.store.connection import Store


@pytest.mark.parametrize(
    "typed",
    [
        "worker --broker {url} --name a",
        "mcp --http --broker={url}",
        "celery -b {url} -A hermes_tasks worker",
        "celery -b{url} --result-backend {url} beat",
        "flower --basic_auth a:{secret} -basic-auth=a:{secret} --port=1",
        "flower --oauth2_secret={secret} --cookie-secret {secret} --broker_api={url}",
    ],
)
def test_only_the_secrets_are_taken_out_of_a_command_line(typed):
    words = typed.format(url="redis://:hunter2@host/0", secret="hunter2").split()
    assert redact(words) == typed.replace("a:{", "{").format(url="***", secret="***").split()


def test_a_calls_json_is_taken_out_too():
    assert redact(["call", "terminal", ' {"command": "x"}', "--json"]) == [
        "call",
        "terminal",
        "***",
        "--json",
    ]


def test_a_secret_in_an_mcp_servers_args_is_reported(monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "Zq81xTv93Lm")
    servers = {
        "variable": {"command": "x", "args": ["--token=${BANK_TOKEN}"]},
        "url": {"command": "x", "args": ["postgresql://app:Kp27wRs58Nd@db/app"]},
        "env": {"command": "x", "args": ["--port", "80"], "env": {"TOKEN": "${BANK_TOKEN}"}},
        "disabled": {"command": "x", "args": ["${BANK_TOKEN}"], "enabled": False},
    }
    log = "\n".join(load_worker_config({"profiles": {"default": {"mcp_servers": servers}}}).warnings)
    assert re.findall(r"(\w+)\.args holds a secret", log) == ["variable", "url"]
    assert not re.search("Zq81|Kp27", log)


def test_a_broker_that_needs_no_password_is_reported_though_the_url_has_one(fleet):
    def warnings():
        store = Store(BrokerAddress.parse(fleet.redis.url, "hermes"))
        found = [it.message for it in checks.check_broker(store) if it.status != "ok"]
        store.close()
        return found

    assert warnings() == []
    fleet.redis.admin.execute_command("ACL", "SETUSER", "default", "on", "nopass")
    assert ["needs no password" in it for it in warnings()] == [True]
    assert "NEEDS NO PASSWORD" in fleet.worker().log
    fleet.redis.admin.execute_command("ACL", "SETUSER", "default", "off")

    files = fleet.redis.folder / "appendonlydir"
    for path in (fleet.redis.folder, files, *files.iterdir()):
        path.chmod(0o755)
    assert [f"Other users can read {files}" in it for it in warnings()] == [True]
    fleet.redis.folder.chmod(0o700)
    assert warnings() == []
