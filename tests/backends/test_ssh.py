import getpass
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.machine import free_port, need
from support.sessions import Tools, profile
from support.sites import on
from support.ssh_site import make_key
from support.waiting import eventually

pytestmark = on("ssh")
UNSET = {"ssh_user": None, "ssh_port": None, "ssh_key": None}


@pytest.fixture
def dot_ssh(fleet):
    (fleet.folder / ".ssh").mkdir()
    return fleet.folder / ".ssh"


def start(fleet, profiles, **env):
    fleet.worker(profiles=profiles, env={"HOME": str(fleet.folder), **env})
    return lambda name="default": Tools(fleet.client().session("s", profile=name))


def logins(site):
    return (site.folder / "log").read_text().count("Accepted publickey")


def known_host(site, key):
    return f"[127.0.0.1]:{site.port} {key.with_suffix('.pub').read_text()}"


def refusal(tools):
    error = tools.terminal(command="true").error
    assert error.code == "backend_unavailable"
    return error.message


def test_50_sessions_open_at_once_against_a_default_sshd(fleet, site):
    start(fleet, profile())
    client = fleet.client()
    with ThreadPoolExecutor(50) as threads:
        outputs = threads.map(
            lambda number: Tools(client.session(str(number))).sh(f"echo {number}"), range(50)
        )
        assert list(outputs) == list(map(str, range(50)))


def test_a_tilde_is_the_remote_home(fleet, site):
    (site.home / "project").mkdir(exist_ok=True)
    (site.home / "python").unlink(missing_ok=True)
    (site.home / "python").symlink_to("/usr/bin/python3")
    tools = start(fleet, profile(cwd="~/project", python="~/python"))()
    assert tools.sh("pwd", workdir="~") + "/project" == tools.sh("pwd") == f"{site.home}/project"
    assert tools.write_file(path="~/file", content="").value["resolved_path"] == f"{site.home}/file"


def test_an_alias_and_its_jump_host_come_from_the_ssh_config(fleet, site, dot_ssh):
    (dot_ssh / "config").write_text(
        f"Host Build\n  ProxyJump gate\n\nHost Build gate\n  HostName 127.0.0.1\n  Port {site.port}\n"
        f"  User {getpass.getuser()}\n  IdentityFile {site.key}\n"
    )
    by_key = {"ssh_jump_host": f"{getpass.getuser()}@127.0.0.1:{site.port}"}
    session = start(fleet, profile(ssh_host="Build", **UNSET) | {"by_key": {"terminal": by_key}})
    for name in ("default", "by_key"):
        before = logins(site)
        assert (session(name).sh("echo 1"), logins(site) - before) == ("1", 2)


def test_includes_proxy_commands_and_strict_checking_come_from_the_ssh_config(fleet, site, dot_ssh):
    (dot_ssh / "config").write_text("Include *.conf\nMatch final all\n  ServerAliveInterval 1m\n")
    relay = "exec bash -c 'exec 3<>/dev/tcp/127.0.0.1/{}; cat <&3 & cat >&3; kill $!'"
    (dot_ssh / "more.conf").write_text(
        f"Host behind\n  Port {free_port()}\n  ProxyCommand {relay.format('%p')}\n"
        "Host careful\n  HostName 127.0.0.1\n  StrictHostKeyChecking yes\n"
    )
    session = start(fleet, profile(ssh_host="behind") | {"careful": {"terminal": {"ssh_host": "careful"}}})
    assert "strict" in refusal(session("careful"))
    tools, worker = session(), psutil.Process(fleet.workers[0].process.pid)
    before = set(worker.children())
    assert tools.sh("echo 1") == "1"
    assert set(worker.children()) > before
    tools.session.close()
    eventually(lambda: set(worker.children()) <= before, "the proxy to be reaped")


def test_a_key_can_come_from_the_agent(fleet, site):
    agent_socket = fleet.folder / "agent"
    with subprocess.Popen([need("ssh-agent"), "-D", "-a", agent_socket], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(agent_socket.exists)
            subprocess.run([need("ssh-add"), "-q", site.key], env={"SSH_AUTH_SOCK": agent_socket}, check=True)
            tools = start(fleet, profile(ssh_key=None), SSH_AUTH_SOCK=str(agent_socket))()
            assert tools.sh('echo "[$SSH_AUTH_SOCK]"') == "[]"
        finally:
            agent.terminate()


def test_a_new_host_key_is_remembered_and_a_changed_one_refused(fleet, site):
    session = start(fleet, {"default": {}, "later": {}})
    session().sh("true")
    remembered = fleet.folder / "state/known_hosts"
    assert remembered.read_text().split() == known_host(site, site.host_key).split()[:3]
    remembered.write_text(known_host(site, make_key(fleet.folder / "other")))
    before = logins(site)
    assert ("has changed" in refusal(session("later")), logins(site)) == (True, before)


def test_the_strict_policy_takes_only_a_key_that_is_known(fleet, site, dot_ssh):
    tools = start(fleet, profile(ssh_host_key_policy="strict"))()
    assert "strict" in refusal(tools)
    (dot_ssh / "known_hosts").write_text(known_host(site, site.host_key))
    subprocess.run(
        [need("ssh-keygen"), "-q", "-H", "-f", dot_ssh / "known_hosts"], check=True, capture_output=True
    )
    with (dot_ssh / "known_hosts").open("a") as file:
        file.write("@cert-authority * ssh-ed25519 AAAA\n|1|broken\n")
    assert tools.sh("echo 1") == "1"


def test_an_idle_connection_sends_keep_alives_and_is_made_again_after_a_cut(fleet, site, dot_ssh):
    (dot_ssh / "config").write_text("ServerAliveInterval 1\n")
    tools = start(fleet, profile())()
    tools.sh("export A=1")
    (connection,) = psutil.Process(site.daemon.pid).children()
    reader = next((it for it in connection.children() if it.name() == "sshd"), connection)
    for _ in range(2):
        read = reader.io_counters().read_chars
        eventually(lambda read=read: reader.io_counters().read_chars > read, "a keep-alive")
    connection.kill()
    eventually(lambda: set(psutil.Process(site.daemon.pid).children()) - {connection}, "a new connection")
    result = tools.terminal(command="echo $A")
    assert (result.value["output"], result.notices) == ("1", [])


def test_errors_in_using_a_host_name_their_cause(fleet, site):
    wrong = {
        "closed": ({"ssh_port": free_port()}, "cannot be reached"),
        "stranger": ({"ssh_key": str(make_key(fleet.folder / "other"))}, "login as"),
        "no_key": ({"ssh_key": "~/none"}, "terminal.ssh_key"),
        "no_python": ({"python": "python0"}, "Python 3.8 or later.*terminal.python"),
        "no_folder": ({"cwd": "~/none"}, "none does not exist"),
    }
    session = start(fleet, {name: {"terminal": terminal} for name, (terminal, _) in wrong.items()})
    for name, (_, cause) in wrong.items():
        assert all(part in refusal(session(name)) for part in cause.split(".*"))
    assert site.environments(fleet) + fleet.environments() == []


def test_a_connection_is_tried_a_bounded_number_of_times(fleet):
    with socket.create_server(("127.0.0.1", 0)) as rude:
        call = start(fleet, profile(ssh_port=rude.getsockname()[1]))().session.submit(
            "terminal", {"command": "true"}
        )
        rude.settimeout(30)
        for _ in range(4):
            rude.accept()[0].close()
        assert call.result(30).error.code == "backend_unavailable"
        rude.setblocking(False)
        with pytest.raises(BlockingIOError):
            rude.accept()
