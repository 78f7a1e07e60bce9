"""Another package's backend, made from the public names alone. Its containers are bubblewrap sandboxes."""

import subprocess
from pathlib import Path

from hermes_tasks.backends import ContainerBackend

RUNNING = {}


class Command:
    def __init__(self, argv):
        self.process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": "/usr/bin"}
        )

    def read(self):
        return self.process.stdout.read1()

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def close(self):
        self.process.stdin.close()
        self.process.wait()

    def errors(self):
        return ""


class PlainBackend(ContainerBackend):
    persistent = False

    def place(self):
        return self.terminal.backend_options["folder"]

    def start(self, spec, argv):
        for name in ("tmp", "workspace"):
            Path(self.place(), spec.id, name).mkdir(parents=True)
        RUNNING[spec.id] = Command(self._inside(spec.id, argv))

    def execute(self, environment, argv):
        return Command(self._inside(environment, argv)) if environment in RUNNING else None

    def destroy(self, environment):
        if command := RUNNING.pop(environment, None):
            command.process.kill()
            command.close()

    def environments(self):
        return list(RUNNING)

    def _inside(self, environment, argv):
        own = Path(self.place(), environment)
        system = [
            word for path in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", path, path)
        ]
        binds = ["--bind", own / "tmp", "/tmp", "--bind", own / "workspace", "/workspace"]
        return ["bwrap", *system, "--dev", "/dev", "--proc", "/proc", *binds, *argv]
