"""Which proxy and CA variables reach commands and stdio servers. Nothing connects to these addresses."""

import os

import pytest

from hermes_tasks.backends import variables
from hermes_tasks.catalog.sources import process_handle
from hermes_tasks.config.terminal import Terminal
from support.services import clean_environment
from support.sessions import Tools
from support.sites import on

PROXY = "http://proxy.invalid:3128"
WITH_PASSWORD = "http://me:hunter2x@proxy.invalid:3128"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [it for it in os.environ if it.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@on("local", "confined", "docker", "apptainer", "ssh")
def test_commands_get_what_works_where_they_run(fleet, site):
    bundle = site.folder / "company.pem"
    bundle.write_text("certificates")
    bundle.chmod(0o644)
    env = {"FTP_PROXY": PROXY, "ftp_proxy": WITH_PASSWORD, "NODE_EXTRA_CA_CERTS": str(bundle)}
    profiles = {"default": {"terminal": {"confine_network": True}}}
    pool = (
        {"backends": ["local"], "policy": {"terminal": {"confine": True}}} if site.pool == "local" else None
    )
    fleet.worker(profiles=profiles, env=env, pool=pool)
    seen = Tools(fleet.client().session("s")).sh(
        'echo "$FTP_PROXY|$ftp_proxy|$(cat "${NODE_EXTRA_CA_CERTS:-/dev/null}")"'
    )
    expected = {
        "local": f"{PROXY}||certificates",
        "docker": f"{PROXY}||",
        "singularity": f"{PROXY}||",
        "ssh": "||",
    }
    assert seen == expected[site.terminal["backend"]]


@on("local")
def test_the_doctor_says_why_a_proxy_is_withheld(fleet):
    config = fleet.folder / "config.yaml"
    fleet.site.write_config(config, {"default": {}})
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url, ftp_proxy=WITH_PASSWORD)
    report = fleet.command(
        "doctor", "--config", config, "--state-dir", fleet.folder / "state", env=env
    ).stdout
    assert "Commands are not given ftp_proxy" in report
    assert "hunter2x" not in report


@pytest.mark.parametrize(
    ("address", "is_given"),
    [
        (PROXY, True),
        ("socks5h://me@[2001:db8::1]:1080", True),
        ("proxy.invalid:3128", True),
        (WITH_PASSWORD, False),
        ("me:pw@proxy.invalid:3128", False),
        ("http://me:a/b#c@d@proxy.invalid", False),
        ("http://me%3Apw@proxy.invalid", False),
    ],
)
def test_a_proxy_is_passed_on_unless_it_holds_a_password(monkeypatch, address, is_given):
    monkeypatch.setenv("https_proxy", address)
    for given in (
        variables.scrubbed(),
        process_handle.build_environment({}),
        variables.for_container(Terminal(backend="docker")),
    ):
        assert given.get("https_proxy") == (address if is_given else None)


def test_a_servers_own_proxy_replaces_the_workers_in_both_spellings(monkeypatch):
    monkeypatch.setenv("https_proxy", PROXY)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/ca.pem")
    given = process_handle.build_environment({"HTTPS_PROXY": "own"})
    assert (given.get("https_proxy"), given["HTTPS_PROXY"], given["NODE_EXTRA_CA_CERTS"]) == (
        None,
        "own",
        "/ca.pem",
    )


def test_a_container_gets_only_a_proxy_that_it_can_reach_and_bypasses_it_for_its_own_loopback(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", "corp.invalid, localhost")
    assert variables.for_container(Terminal(backend="docker")) == {}
    for shares_loopback in (
        Terminal(backend="singularity"),
        Terminal(backend="docker", docker_extra_args="--net host"),
    ):
        assert variables.for_container(shares_loopback)["http_proxy"] == "http://127.0.0.1:3128"
    monkeypatch.setenv("https_proxy", PROXY)
    bypassed = "corp.invalid,localhost,127.0.0.1,::1"
    expected = {"https_proxy": PROXY, "no_proxy": bypassed, "NO_PROXY": bypassed}
    assert variables.for_container(Terminal(backend="docker")) == expected
    assert variables.for_container(Terminal(backend="docker", docker_network=False)) == {}
    assert variables.for_container(Terminal(backend="modal")) == {}
