"""Docker and Podman daemons of the tests' own, with no bridge and no firewall rules."""

import io
import os
import subprocess
import tarfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import docker
import requests
import yaml

from hermes_tasks.backends import docker_daemon
from hermes_tasks.backends.base import BackendContext
from hermes_tasks.backends.docker import DockerBackend
from hermes_tasks.config.terminal import Terminal
from support.images import root_file_system
from support.machine import free_port, need, need_root
from support.sites import Site
from support.waiting import TIMEOUT, eventually

IMAGE = "hermes-tasks-test:1"


class Docker(Site):
    pool = "docker"
    pooled_connections = 28
    """The SDK keeps a connection for each of its last 25 URLs, and a few more for concurrent requests."""

    def start(self):
        need_root("a container daemon")
        self.env = {"DOCKER_HOST": f"unix://{self.folder}/docker.sock"}
        self.terminal = {"backend": "docker", "docker_image": IMAGE}
        with open(self.folder / "log", "w") as log:
            daemon = self._start_daemon(stdout=log, stderr=log)
        self.stack.callback(daemon.wait, TIMEOUT)
        self.stack.callback(daemon.terminate)
        self.client = eventually(lambda: self._connect(daemon), "the daemon to start")
        self.stack.callback(self.client.close)
        self.stack.callback(self.clear)
        self.client.api.import_image_from_file(str(root_file_system()), *IMAGE.split(":"))

    def environments(self, fleet):
        return [it["Names"][0].removeprefix("/hermes-tasks-") for it in self.client.api.containers(all=True)]

    def workspaces(self, fleet):
        return [
            volume.name.rpartition("-")[2]
            for volume in self.client.volumes.list()
            if volume.name != docker_daemon.MARKER
        ]

    def clear(self):
        for container in self.client.api.containers(all=True):
            with suppress(docker.errors.APIError):  # it is removing itself
                self.client.api.remove_container(container, force=True, v=True)
        eventually(lambda: not self.environments(None), "the containers to go")
        for volume in self.client.volumes.list():
            volume.remove(force=True)

    def _start_daemon(self, **output):
        folder = self.folder
        (folder / "daemon.json").write_text("{}")
        argv = [
            *(need("dockerd"), "--host", self.env["DOCKER_HOST"], "--config-file", folder / "daemon.json"),
            *("--data-root", folder / "data", "--exec-root", folder / "exec", "--pidfile", folder / "pid"),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
        ]
        return subprocess.Popen(argv, **output)

    def _connect(self, daemon):
        assert daemon.poll() is None, (self.folder / "log").read_text()
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(self.env["DOCKER_HOST"])


class Podman(Docker):
    """Podman's service for Docker's API."""

    def _start_daemon(self, **output):
        folder, program = self.folder, Path(need("podman")).resolve()
        self.terminal["container_network"] = False  # or it would make a bridge on this machine
        helpers = [str(program.parents[1] / it / "podman") for it in ("lib", "libexec")]
        (folder / "containers.conf").write_text(
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\nlock_type = "file"\n'
            "exit_command_delay = 0\n"  # or each exec leaves a process for five minutes
            f'helper_binaries_dir = {helpers}\ninit_path = "{need("catatonit")}"\n'
        )
        (settings := folder / ".config/containers").mkdir(parents=True)
        (settings / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        argv = [
            *(program, "--root", folder / "data", "--runroot", folder / "run", "--tmpdir", folder / "tmp"),
            *("--network-config-dir", folder / "networks", "system", "service", "--time=0"),
        ]
        env = {"CONTAINERS_CONF": str(folder / "containers.conf"), "PATH": f"{program.parent}:{os.defpath}"}
        return subprocess.Popen([*argv, self.env["DOCKER_HOST"]], env=env | {"HOME": str(folder)}, **output)


@contextmanager
def backend_on(site, monkeypatch, **terminal):
    """Yield a Docker backend in this process, with a client that no other test has used."""
    monkeypatch.setenv("DOCKER_HOST", site.env["DOCKER_HOST"])
    monkeypatch.setattr(docker_daemon, "_client", cache(docker_daemon._client.__wrapped__))
    monkeypatch.setattr(DockerBackend, "_can_limit_disk", True)
    yield DockerBackend(BackendContext("hermes", "worker", state=None), Terminal(**site.terminal | terminal))
    if docker_daemon._client.cache_info().currsize:
        docker_daemon._client().close()


@contextmanager
def registry_in(folder, **settings):
    """Run an image registry on loopback, and yield its address."""
    address = f"127.0.0.1:{free_port()}"
    settings |= {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder)}}}
    (folder / "registry.yml").write_text(yaml.safe_dump(settings | {"http": {"addr": address}}))

    def answers():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/v2/", timeout=5).status_code

    argv = [need("docker-registry"), "serve", folder / "registry.yml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(answers, "the registry to start")
            yield address
        finally:
            server.terminate()


def push_empty_image(site, registry, **options):
    """Return the name of an image that is in the registry but not in the daemon."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    site.client.api.import_image_from_data(archive.getvalue(), f"{registry}/bare", "1")
    site.client.images.push(image := f"{registry}/bare:1", **options)
    site.client.images.remove(image)
    return image
