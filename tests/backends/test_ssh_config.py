"""`~/.ssh/config` means to the SSH backend what it means to OpenSSH."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import closing
from types import SimpleNamespace

import paramiko
import pytest

from hermes_tasks.backends.base import BackendContext, BackendError
from hermes_tasks.backends.ssh import SshBackend
from hermes_tasks.backends.ssh_config import route
from hermes_tasks.config.terminal import Terminal
from support.machine import need
from support.ssh_site import Ssh, make_key
from support.waiting import eventually

ME = getpass.getuser()


@pytest.fixture
def dot_ssh(short_path, monkeypatch):
    need("ssh")
    monkeypatch.setenv("HOME", str(short_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (short_path / ".ssh").mkdir()
    return short_path / ".ssh"


def backend_for(dot_ssh, config, host="build", **terminal):
    (dot_ssh / "config").write_text(config, "utf-8")
    context = BackendContext("hermes", "worker", SimpleNamespace(path=dot_ssh.parent))
    return SshBackend(context, Terminal(backend="ssh", ssh_host=host, **terminal))


def hops(dot_ssh, config, **terminal):
    return list(map(str, route(backend_for(dot_ssh, config, **terminal).terminal)))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("Host build # the fast one\n HostName h # it's new\n Port 23 # \"", [f"{ME}@h:23"]),
        ("\ufeffHost other\r\n HostName wrong\r\nHost build\r\n HostName=h\r\n", [f"{ME}@h:22"]),
        ("Host other\n Include {0}/more\nHost build\n HostName h", [f"{ME}@h:22"]),
        ("Host build\n Include {0}/more", [f"{ME}@included:22"]),
        ("Include more", [f"{ME}@included:22"]),
        ("Host build\n ProxyCommand none\nHost * !gate\n ProxyJump gate", [f"{ME}@build:22"]),
        ("Host build\n User u\n ProxyJump %r@gate:2 # note", ["u@gate:2", "u@build:22"]),
        ("Host *\n UseKeychain yes\nMatch final host build\n User late", ["late@build:22"]),
    ],
)
def test_the_file_is_read_as_openssh_reads_it(dot_ssh, config, expected):
    (dot_ssh / "more").write_text("Host *\n HostName included\n")
    assert hops(dot_ssh, config.format(dot_ssh)) == expected


@pytest.mark.parametrize("has_ssh", [True, False])
@pytest.mark.parametrize(
    ("config", "terminal", "place"),
    [
        ("", {"host": "Build.Example"}, f"{ME}@Build.Example:22 "),
        ("", {"host": "u@Build.Example:23"}, "u@build.example:23 "),
        ("", {"host": "::1", "ssh_jump_host": "Gate"}, f"{ME}@::1:22 Gate"),
        ("Host build\n HostName %h.Corp\n User u\n Port 23", {}, "u@build.Corp:23 "),
        ("Host build\n User u\n Port 23", {"ssh_user": "own", "ssh_port": 24}, "own@build:24 "),
        ("HostName 2001:DB8:0::1", {}, f"{ME}@2001:DB8:0::1:22 "),
        ("Host build\n HostName localhost", {}, f"{ME}@localhost:22 {socket.gethostname()}"),
    ],
)
def test_a_place_is_spelled_as_the_stored_ones_are(dot_ssh, monkeypatch, has_ssh, config, terminal, place):
    if not has_ssh:
        monkeypatch.setenv("PATH", str(dot_ssh))
    assert backend_for(dot_ssh, config, **terminal).place() == place


def test_the_default_user_is_the_workers_login_name(dot_ssh, monkeypatch):
    monkeypatch.setenv("LOGNAME", "other")
    assert hops(dot_ssh, "") == ["other@build:22"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("\nPort many", r"~/.ssh/config line 2: Bad port"),
        ("Include {0}/marked", "marked: line 1: .* byte order mark"),
        ("ProxyJump build", "jumphost loop"),
        ("Host build\n ProxyJump gate\nHost gate\n ProxyJump build", "go round in a circle"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(dot_ssh, config, cause):
    (dot_ssh / "marked").write_text("Host other\n HostName wrong\n", "utf-8-sig")
    with pytest.raises(BackendError, match=cause):
        hops(dot_ssh, config.format(dot_ssh))


@pytest.fixture(scope="module")
def host():
    with Ssh() as site:
        yield site


@pytest.fixture
def log_in(host, dot_ssh):
    """Return a function that connects with the given lines in `~/.ssh/config`, and returns the backend."""

    def log_in(*lines):
        config = "\n".join(["HostName 127.0.0.1", f"Port {host.port}", *lines])
        backend = backend_for(dot_ssh, config)
        assert backend.environments() == []
        return backend

    return log_in


@pytest.fixture
def add_to_agent(dot_ssh):
    path = dot_ssh / "agent"
    with subprocess.Popen([need("ssh-agent"), "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(path.exists)
            yield lambda key: subprocess.run(
                [need("ssh-add"), "-q", key], env={"SSH_AUTH_SOCK": path}, check=True
            )
        finally:
            agent.terminate()


def test_the_agent_signs_for_the_listed_keys_only(host, dot_ssh, log_in, add_to_agent, monkeypatch):
    for number in range(7):  # more than sshd lets a client try
        add_to_agent(make_key(dot_ssh / f"other-{number}"))
    add_to_agent(host.key)
    shutil.copy(f"{host.key}.pub", dot_ssh / "half.pub")
    shutil.copy(host.key, dot_ssh / "locked")
    subprocess.run(["ssh-keygen", "-p", "-N", "a phrase", "-f", dot_ssh / "locked"], check=True)

    log_in("IdentitiesOnly yes", "IdentityAgent ~/.ssh/agent", "IdentityFile ~/.ssh/half.pub")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(dot_ssh / "agent"))
    for name in ("half", "locked"):
        log_in("IdentitiesOnly yes", f"IdentityFile ~/.ssh/{name}")
    for lines in ([], ["IdentityAgent none", "IdentityFile ~/.ssh/half.pub"]):
        with pytest.raises(BackendError, match="login as"):
            log_in(*lines)


def test_identities_only_keeps_the_agents_other_keys_back(host, dot_ssh, log_in, add_to_agent, monkeypatch):
    add_to_agent(host.key)
    monkeypatch.setenv("ELSEWHERE", str(dot_ssh / "agent"))
    lines = ["IdentityAgent $ELSEWHERE", f"IdentityFile {make_key(dot_ssh / 'stranger')}"]
    log_in(*lines)
    with pytest.raises(BackendError, match="login as"):
        log_in(*lines, "IdentitiesOnly yes")


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_comes_from_its_file_or_from_the_agent(host, dot_ssh, log_in, add_to_agent, kind):
    key = make_key(dot_ssh / "signed", kind)
    subprocess.run(
        ["ssh-keygen", "-q", "-s", host.authority, "-I", "test", "-n", ME, f"{key}.pub"], check=True
    )
    log_in(f"IdentityFile {key}")
    add_to_agent(key)
    log_in("IdentityAgent ~/.ssh/agent")
    (dot_ssh / "signed-cert.pub").rename(dot_ssh / f"{ME} certificate")
    log_in(f"IdentityFile {key}", 'CertificateFile "~/.ssh/%r certificate"')
    with pytest.raises(BackendError, match="login as"):
        log_in(f"IdentityFile {key}")


def test_a_default_key_file_is_used_when_none_is_named(host, dot_ssh, log_in):
    with pytest.raises(BackendError, match="login as"):
        log_in()
    shutil.copy(host.key, dot_ssh / "id_ed25519")
    log_in()


def test_a_host_key_is_looked_up_under_its_alias_in_any_case(host, dot_ssh, log_in):
    lines = [f"IdentityFile {host.key}", "HostKeyAlias Farm", 'UserKnownHostsFile ~/none "~/.ssh/my hosts"']
    (dot_ssh / "my hosts").write_text(f"farm {host.host_key.with_suffix('.pub').read_text()}")
    log_in(*lines, "StrictHostKeyChecking yes")
    (dot_ssh / "my hosts").write_text(f"FARM {host.key.with_suffix('.pub').read_text()}")
    with pytest.raises(BackendError, match="has changed"):
        log_in(*lines)


def test_an_error_without_text_is_named(log_in, monkeypatch):
    def hang_up(*_, **__):
        raise EOFError

    monkeypatch.setattr(paramiko.Transport, "start_client", hang_up)
    with pytest.raises(BackendError, match=r"cannot be reached: EOFError$"):
        log_in()


def test_a_workspace_is_dated_and_a_host_that_is_down_is_not_taken_for_empty(host, dot_ssh, log_in):
    backend = log_in(f"IdentityFile {host.key}")
    assert backend.workspace_modified("w") == 0
    (folder := host.home / ".hermes-tasks/hermes/workspaces/w").mkdir(parents=True)
    (folder / "file").touch()
    os.utime(folder / "file", (0, 2000))
    os.utime(folder, (0, 1000))
    assert backend.workspace_modified("w") == 2000
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match="cannot be reached"):
            backend_for(dot_ssh, "", "127.0.0.1", ssh_port=closed.getsockname()[1]).workspaces()
