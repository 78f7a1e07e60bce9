"""Runs `up` again and again on one state folder."""

import re

import psutil

from hermes_tasks import Client
from support.machine import COMMAND, is_alive
from support.services import Worker, clean_environment, run_command
from support.waiting import eventually


class Up:
    def __init__(self, folder, **variables):
        self.folder, self.state = folder, folder / "hermes-tasks"
        (folder / "tmp").mkdir()
        self.env = clean_environment(XDG_STATE_HOME=str(folder), TMPDIR=str(folder / "tmp"), FLOWER_PORT="0")
        self.env |= variables
        self._services, self._clients = [], []

    def start(self, *arguments, command=COMMAND):
        """Start `up` with a umask of 0, and return a client."""
        argv = ["sh", "-c", 'umask 0 && exec "$@"', "sh", *command, "up", *arguments]
        self.service = Worker(self.folder / f"up-{len(self._services)}.log", argv, self.env)
        self._services.append(self.service)
        self.url = re.search(r"export HERMES_TASKS_BROKER_URL=(\S+)", self.service.ready().log)[1]
        self._clients.append(Client(self.url))
        return self._clients[-1]

    def refusal(self, *arguments, code=2):
        ran = run_command("up", *arguments, env=self.env)
        assert (ran.returncode, "Traceback" in ran.stderr) == (code, False), ran.stderr
        return ran.stderr

    def command(self, *arguments):
        return run_command(*arguments, env=self.env | {"HERMES_TASKS_BROKER_URL": self.url})

    def processes(self):
        first = psutil.Process(self.service.process.pid)
        return [first, *first.children(recursive=True)]

    def cut_power(self):
        """Kill all the processes before any of them can react."""
        processes = [it for it in self.processes() if is_alive(it)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                act(process)
        self.service.process.wait()
        eventually(lambda: not any(map(is_alive, processes)), "the processes to end")

    def close(self):
        for client in self._clients:
            client.close()
        for service in self._services:
            service.stop()
