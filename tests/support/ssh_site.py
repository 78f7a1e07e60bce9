"""An sshd on loopback, with its default limits, a banner, and a home folder whose start-up file is noisy."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from support.machine import end_guests, free_port, need
from support.sites import Site
from support.waiting import eventually

NOISE = 'echo Welcome; printf \'{"no": "newline"\'; echo warning >&2; read -r answer\n'


def make_key(path, kind="ed25519"):
    subprocess.run([need("ssh-keygen"), "-q", "-t", kind, "-N", "", "-f", path], check=True)
    return path


class Ssh(Site):
    pool = "ssh"

    def start(self):
        folder = self.folder
        self.home, self.port = folder / "remote home", free_port()
        self.key, self.host_key = make_key(folder / "key"), make_key(folder / "host_key")
        self.authority = make_key(folder / "authority")
        for home in (self.home, folder / "worker"):
            home.mkdir()
        (self.home / ".bashrc").write_text(NOISE)
        (folder / "banner").write_text("Authorised use only\n")
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": self.host_key,
            "AuthorizedKeysFile": f"{self.key}.pub",
            "TrustedUserCAKeys": f"{self.authority}.pub",
            "Banner": folder / "banner",
            "SetEnv": f'"HOME={self.home}"',
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
        }
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self.daemon = subprocess.Popen(
            [need("sshd"), "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
        )
        self.stack.callback(self.daemon.wait)
        self.stack.callback(self.daemon.terminate)
        self.stack.callback(self.clear)
        eventually(self._listens, "sshd to start")
        # The worker's own ~/.ssh and agent stay out of it.
        self.env = {"HOME": str(folder / "worker"), "SSH_AUTH_SOCK": ""}
        self.terminal = {
            "backend": "ssh",
            "ssh_host": "127.0.0.1",
            "ssh_port": self.port,
            "ssh_user": getpass.getuser(),
            "ssh_key": str(self.key),
        }

    def environments(self, fleet):
        return [path.name for path in self.home.glob(".hermes-tasks/*/guests/*")]

    def workspaces(self, fleet):
        return [path.name for path in self.home.glob(".hermes-tasks/*/workspaces/*")]

    def clear(self):
        end_guests(self.home.glob(".hermes-tasks/*/guests/*/pid"))
        shutil.rmtree(self.home / ".hermes-tasks", ignore_errors=True)

    def _listens(self):
        assert self.daemon.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def docker_host(docker_site):
    """Yield an SSH host, known to a worker as `far`, whose user's `docker` reaches the tests' daemon."""
    need("docker")
    with Ssh() as host:
        (host.home / ".bashrc").write_text(f"export DOCKER_HOST={docker_site.env['DOCKER_HOST']}\n")
        dot_ssh = host.folder / "worker/.ssh"
        dot_ssh.mkdir()
        (dot_ssh / "config").write_text(
            f"Host far\nHostName 127.0.0.1\nHostKeyAlias far\nPort {host.port}\nIdentityFile {host.key}"
        )
        (dot_ssh / "known_hosts").write_text(f"far {host.host_key.with_suffix('.pub').read_text()}")
        yield host
