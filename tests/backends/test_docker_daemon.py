"""What the Docker backend asks of its daemon, and the ways to reach that."""

import base64
import getpass
import json
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import bcrypt
import psutil
import pytest

from hermes_tasks.backends import docker_daemon
from hermes_tasks.backends.base import BackendError, Spec
from support.docker_site import backend_on, push_empty_image, registry_in
from support.sessions import Tools, profile
from support.sites import on
from support.ssh_site import docker_host
from support.waiting import eventually

pytestmark = on("docker")


@pytest.fixture
def backend(site, monkeypatch):
    with backend_on(site, monkeypatch) as backend:
        yield backend
    site.clear()


def new_spec():
    return Spec(secrets.token_hex(16), secrets.token_hex(16), "default", lambda _: None, "secret", {}, 0)


def test_the_place_is_the_daemons_id_and_folder_and_needs_no_marker(backend, site):
    info = site.client.info()
    assert (backend.place(), site.client.volumes.list()) == (f"{info['ID']} {info['DockerRootDir']}", [])


def test_a_workspace_is_dated_without_being_changed(backend, site):
    spec = new_spec()
    assert (backend.workspace_modified(spec.workspace), backend.workspaces()) == (0, [])
    backend.start(spec, ["sleep", "infinity"])
    assert backend.workspace_modified(spec.workspace) == 0
    folder = site.client.volumes.list()[0].attrs["Mountpoint"]
    os.mkdir(f"{folder}/private", 0o700)
    os.chown(f"{folder}/private", 1234, 1234)
    os.symlink("/proc/uptime", f"{folder}/private/link")
    hour_ago = int(time.time()) - 3600
    for age, path in enumerate(["private/link", "private", "."]):
        os.utime(f"{folder}/{path}", (0, hour_ago - age), follow_symlinks=False)
    assert backend.adopt(spec.workspace, adopted := secrets.token_hex(16))
    assert backend.workspace_modified(adopted) == hour_ago
    assert site.environments(None) == [spec.id]


def test_a_daemon_that_is_down_is_not_taken_for_one_without_workspaces(backend, monkeypatch, short_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{short_path}/none.sock")
    with pytest.raises(BackendError, match="cannot be reached"):
        backend.workspaces()


def test_the_log_says_that_a_containerd_image_store_ignores_the_disk_limit(backend, monkeypatch, caplog):
    """The daemon here is too old for that store, so its description of itself is changed."""
    with docker_daemon.docker_client() as client:
        info = client.info() | {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
    monkeypatch.setattr(client, "info", lambda: info)
    caplog.set_level("INFO")
    backend.start(new_spec(), ["sleep", "infinity"])
    assert "enforced only by polling. Docker's containerd image store" in caplog.text


def test_a_storage_driver_that_can_limit_the_disk_is_given_the_limit(backend, monkeypatch, caplog):
    """Few file systems support the option, so it is taken out of the request before the daemon sees it."""

    def create_container(**options):
        requested.append(options["host_config"].pop("StorageOpt", None))
        return real_create_container(**options)

    with docker_daemon.docker_client() as client:
        requested, real_create_container, info = [], client.api.create_container, client.info()
    monkeypatch.setattr(client.api, "create_container", create_container)
    monkeypatch.setattr(client, "info", lambda: info | {"DriverStatus": []})
    caplog.set_level("INFO")
    backend.start(new_spec(), ["sleep", "infinity"])
    assert (requested, "enforced only by polling" in caplog.text) == ([{"size": "51200M"}], False)


def test_a_login_that_was_renewed_is_used_for_the_next_pull(fleet, site, tmp_path):
    def log_in(password):
        auth = base64.b64encode(f"me:{password}".encode()).decode()
        (tmp_path / "config.json").write_text(json.dumps({"auths": {address: {"auth": auth}}}))

    def refusal():
        return tools.terminal(command="true").error.message

    (tmp_path / "users").write_bytes(b"me:" + bcrypt.hashpw(b"renewed", bcrypt.gensalt(4)))
    with registry_in(tmp_path, auth={"htpasswd": {"realm": "r", "path": str(tmp_path / "users")}}) as address:
        image = push_empty_image(site, address, auth_config={"username": "me", "password": "renewed"})
        log_in("expired")
        fleet.worker(profiles=profile(docker_image=image), env={"DOCKER_CONFIG": str(tmp_path)})
        tools = Tools(fleet.client().session("s"))
        assert "unauthorized" in refusal()
        log_in("renewed")
        assert "Python 3.8" in refusal(), "The image is pulled, and turns out to be empty."


@pytest.fixture
def ssh_host(site):
    with docker_host(site) as host:
        yield host


def test_more_sessions_work_over_ssh_than_one_connection_may_have(ssh_host, fleet):
    fleet.worker(profiles=profile(), env=ssh_host.env | {"DOCKER_HOST": f"ssh://{getpass.getuser()}@far"})
    client = fleet.client()
    sessions = [client.session(str(number)) for number in range(12)]
    with ThreadPoolExecutor(12) as threads:
        outputs = threads.map(lambda session: Tools(session).sh(f"echo {session.id}"), sessions)
        assert list(outputs) == [session.id for session in sessions]
        list(threads.map(lambda session: session.close(), sessions))
    eventually(
        lambda: len(psutil.Process(ssh_host.daemon.pid).children()) <= docker_daemon.CONNECTION_POOL_SIZE,
        "the environments' connections to close",
    )


def test_errors_in_reaching_a_daemon_over_ssh_name_their_cause(ssh_host, backend, monkeypatch, short_path):
    for name, value in (ssh_host.env | {"DOCKER_HOST": f"ssh://far{short_path}/none.sock"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BackendError, match=r"The host said: .*none\.sock"):
        backend.place()
    (ssh_host.folder / "worker/.ssh/known_hosts").write_text("")
    with pytest.raises(BackendError, match=r"DOCKER_HOST .* is not known"):
        backend.place()
