"""The path rules on every backend. `tests/backends/test_host_folders.py` has mounted folders."""

import pytest

from support.machine import open_folder
from support.sandbox_sites import Bubblewrap, Landlock

PRIVATE_NAMES = (".env", ".env.local", ".npmrc", ".ssh/config", ".cargo/credentials.toml")


@pytest.fixture
def shares_the_host(site):
    return type(site).__name__ in ("Site", "Ssh")


def test_a_sessions_own_workspace_has_no_sensitive_names(tools):
    for name in PRIVATE_NAMES:
        assert tools.write_file(path=name, content="PORT=1\n").status == "ok"
        assert tools.patch(path=name, old_string="1", new_string="2").status == "ok"
        assert tools.read_file(path=name).value["content"] == "1|PORT=2"
    found = tools.search_files(pattern="PORT=2", output_mode="files_only").value["files"]
    assert found == [f"./{name}" for name in sorted(PRIVATE_NAMES)]


def test_only_the_hosts_system_and_start_up_files_are_refused(tools, site, shares_the_host):
    tools.sh("ln -s /etc/passwd users")
    # Patches that match nothing, so that a failure here changes nobody's files.
    results = [
        tools.patch(path=it, old_string="\u2603" * 40, new_string="x") for it in ("~/.bashrc", "users")
    ]
    results += [tools.read_file(path=it) for it in ("/etc/passwd", "users")]
    shows_the_hosts_etc = shares_the_host or isinstance(site, Bubblewrap | Landlock)
    assert [it.status == "denied" for it in results] == [shares_the_host, *[shows_the_hosts_etc] * 3]
    assert tools.read_file(path="~/.bashrc").status != "denied"


def test_the_guests_memory_and_folder_are_refused_everywhere(tools):
    paths = ("/proc/self/environ", "/proc/self/mem", "/tmp/.hermes-tasks/pid", "/run/secrets/token")
    assert [tools.read_file(path=it).status for it in paths] == ["denied"] * len(paths)


def test_the_hosts_credentials_are_refused_wherever_links_lead(tools, site, shares_the_host):
    with open_folder() as host:
        host.chmod(0o777)
        if isinstance(site, Landlock):  # which has no /tmp
            host = tools.sh("realpath $(mktemp -d)")
        tools.sh(f"mkdir -p {host}/.ssh; (cd {host}; echo hidden | tee .env .ssh/id_rsa prod .env.example)")
        tools.sh(f"ln -s {host}/.env plain; ln -s {host}/.ssh folder; ln -s {host}/prod .env; touch mine")
        tools.sh(f'ln -s "$PWD/mine" {host}/.netrc')
        found = tools.search_files(pattern="hidden", path=str(host), output_mode="files_only").value["files"]
        results = [tools.read_file(path=it) for it in ("plain", "folder/id_rsa", ".env", f"{host}/a/../.env")]
        results += [tools.write_file(path=it, content="x") for it in ("plain", "folder/new/key")]
        results += [
            tools.search_files(pattern="hidden", path="folder"),
            tools.patch(mode="patch", patch=f"*** Delete File: {host}/.netrc"),
            tools.patch(mode="patch", patch="*** Move File: mine -> folder/key"),
        ]
        assert [it.status == "denied" for it in results] == [shares_the_host] * len(results)
        hidden = [] if shares_the_host else [".env", ".ssh/id_rsa"]
        assert found == sorted(f"{host}/{name}" for name in (".env.example", "prod", *hidden))
        assert tools.sh("cat plain") == ("hidden" if shares_the_host else "x")
