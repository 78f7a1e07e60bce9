"""Flower as its API shows it, and Celery's own command."""

import re
import subprocess
import sys

import requests

from support.machine import COMMAND
from support.services import Worker, clean_environment
from support.waiting import TIMEOUT, eventually

CELERY = [sys.executable, "-m", "celery", "-A", "hermes_tasks"]


def start(fleet, argv, **variables):
    """Start a service that is stopped with the fleet."""
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url) | variables
    fleet.workers.append(Worker(fleet.folder / f"service-{len(fleet.workers)}.log", argv, env))
    return fleet.workers[-1]


def celery(fleet, *arguments):
    env = clean_environment(HERMES_TASKS_BROKER_URL=fleet.redis.url)
    argv = [*CELERY, *arguments]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=60, check=False)


class Flower:
    def __init__(self, log):
        self.url = re.search(r"http://\S+", log)[0]
        self.http = requests.Session()
        login = re.search(r"with the login (\w+):(\w+)", log)
        self.http.auth = login and login.groups()
        self.http.trust_env = False
        self.http.headers["Connection"] = "close"

    @classmethod
    def start(cls, fleet, *arguments, command=COMMAND, **variables):
        service = start(fleet, [*command, "flower", *arguments], FLOWER_PORT="0", **variables).ready()
        flower = cls(service.log)
        flower.service = service
        return flower

    def get(self, path, **options):
        return self.http.get(f"{self.url}/{path}", timeout=TIMEOUT, **options)

    def post(self, path, **options):
        return self.http.post(f"{self.url}/{path}", timeout=TIMEOUT, **options)

    def task(self, call_id, *states):
        def read():
            reply = self.get(f"api/task/info/{call_id}")
            return reply.json() if reply.ok else {}

        eventually(lambda: read().get("state") in states, lambda: f"{states}, and Flower has {read()}")
        return read()
