import pytest

from hermes_tasks import ConfigError
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.model.address import BrokerAddress
from support.machine import ROOT

CLEAN = """\
profiles:
  default:
    toolsets: [file, terminal]
    terminal:
      backend: docker
      timeout: 10
    approvals:
      mode: "off"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_worker_config(tmp_path / "c.yaml").served

    return load


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace('"off"', "off"),
        CLEAN.replace('"off"', '"false"'),
        CLEAN.replace('"off"', "False"),
        CLEAN.replace("docker", "Docker"),
        CLEAN.replace("10", '"10"'),
        CLEAN.replace("10", "010"),
        CLEAN.replace("[file, terminal]", "file, Terminal"),
        CLEAN + "    code_execution:\n",
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace("\n", " \t# why\n\t\n"),
        CLEAN.replace(": ", ":\t").replace(", ", ",\t"),
    ],
    ids=range(14),
)
def test_a_file_means_what_its_author_meant(load, variant):
    assert load(variant) == load(CLEAN)


@pytest.mark.parametrize("joint", [":", "=", " "])
@pytest.mark.parametrize("form", ["terminal: {ssh_key%s}", "mcp_servers: {a: {command: a, env: {KEY%s}}}"])
def test_a_value_that_is_stuck_to_its_key_is_not_shown(load, form, joint):
    with pytest.raises(ConfigError, match="a space after the colon") as refusal:
        load(f"profiles:\n  default:\n    {form % (joint + 'hunter2')}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("timeout", "timout"), r"profiles\.default\.terminal\.timout\. Did you mean 'timeout'"),
        (
            CLEAN.replace("docker", "dokcer"),
            r"terminal\.backend: there is no backend 'dokcer'\. Did you mean 'docker'",
        ),
        (CLEAN.replace("10", "soon"), r"terminal\.timeout: .*number"),
        (CLEAN.replace("10", "-1"), r"terminal\.timeout: .*greater than 0"),
        (CLEAN.replace("[file", "[files"), "Did you mean 'file'"),
        (CLEAN.replace("      timeout", "    lifetime_seconds"), "belongs under 'terminal'"),
        (CLEAN.replace("timeout: 10", "backend: ssh"), "line 6: the key 'backend' is given twice"),
        (CLEAN.replace("      timeout", "\ttimeout"), "line 6.*tabs"),
        (CLEAN.replace("timeout: 10", "env_passthrough: [HERMES_TASKS_BROKER_URL]"), "worker's own"),
        ("terminal: {backend: local}", "belongs in a profile"),
        (CLEAN.replace("backend: ", "backend:\u00a0"), "no-break space"),
        ("- a list", "key: value"),
        (b"# caf\xe9\n", "UTF-8"),
        ("[" * 10_000, "nested too deeply"),
    ],
    ids=range(14),
)
def test_the_error_for_a_wrong_file_names_the_file_the_key_and_the_fix(load, content, cause):
    with pytest.raises(ConfigError, match=rf"c\.yaml.*{cause}"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.yaml: No such file"):
        load_worker_config(tmp_path / "none.yaml")


@pytest.mark.parametrize(
    ("pool", "served"), [("local", ["default", "files"]), ("docker", ["untrusted"]), ("ssh", ["build"])]
)
def test_the_shipped_pools_serve_the_shipped_profiles(pool, served, monkeypatch):
    if pool == "ssh":
        monkeypatch.setenv("BUILD_HOST", "build1")
    assert (
        list(load_worker_config(ROOT / "workers/profiles.yaml", ROOT / f"workers/{pool}.yaml").served)
        == served
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (" REDIS://host:1/2\n", "redis://host:1/2"),
        ("valkeys://host/0?ssl_cert_reqs=CERT_NONE", "rediss://host/0?ssl_cert_reqs=none"),
        ("redis+socket:///run/r.sock?virtual_host=2", "unix:///run/r.sock?db=2"),
    ],
)
def test_a_url_may_be_in_celerys_or_valkeys_spelling(given, meant):
    assert BrokerAddress.parse(given, "hermes").url == meant


@pytest.mark.parametrize(
    "url", ["host:6379", "amqp://:secret@host", "redis://:secret/x@host", "redis://h/db"]
)
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(ConfigError) as raised:
        BrokerAddress.parse(url, "hermes")
    assert "secret" not in str(raised.value)
