"""A Docker daemon of the tests' own, with no bridge and no firewall rules."""

import subprocess
from contextlib import suppress

import docker

from support.images import root_file_system
from support.machine import need, need_root
from support.sites import Site
from support.waiting import PATIENCE, eventually

IMAGE = "hermes-tasks-test:1"


class Docker(Site):
    pool = "docker"
    pooled_connections = 12

    def start(self):
        need_root("a Docker daemon")
        folder = self.folder
        self.env = {"DOCKER_HOST": f"unix://{folder}/docker.sock"}
        self.terminal = {"backend": "docker", "docker_image": IMAGE}
        (folder / "daemon.json").write_text("{}")
        argv = [
            *(need("dockerd"), "--host", self.env["DOCKER_HOST"], "--config-file", folder / "daemon.json"),
            *("--data-root", folder / "data", "--exec-root", folder / "exec", "--pidfile", folder / "pid"),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
        ]
        with open(folder / "log", "w") as log:
            daemon = subprocess.Popen(argv, stdout=log, stderr=log)
        self.stack.callback(daemon.wait, PATIENCE)
        self.stack.callback(daemon.terminate)
        self.client = eventually(lambda: self._connect(daemon), "dockerd to start")
        self.stack.callback(self.client.close)
        self.stack.callback(self.clear)
        self.client.api.import_image_from_file(str(root_file_system()), *IMAGE.split(":"))

    def environments(self, fleet):
        return [it["Names"][0].removeprefix("/hermes-tasks-") for it in self.client.api.containers(all=True)]

    def workspaces(self, fleet):
        return [volume.name.rpartition("-")[2] for volume in self.client.volumes.list()]

    def clear(self):
        for container in self.client.api.containers(all=True):
            with suppress(docker.errors.APIError):  # it is removing itself
                self.client.api.remove_container(container, force=True, v=True)
        eventually(lambda: not self.environments(None), "the containers to go")
        for volume in self.client.volumes.list():
            volume.remove(force=True)

    def _connect(self, daemon):
        assert daemon.poll() is None, (self.folder / "log").read_text()
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(self.env["DOCKER_HOST"])
