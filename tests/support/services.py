"""Real workers, started from the files that the project ships."""

import json
import logging
import os
import re
import subprocess
from dataclasses import asdict

import psutil
import yaml

from hermes_tasks import Client
from hermes_tasks.backends import subprocess_backend
from hermes_tasks.common.timings import OVERRIDES_VARIABLE, TIMINGS
from hermes_tasks.store import fleet_status
from support.brokers import Redis
from support.machine import COMMAND, ROOT, end_guests
from support.sites import Site
from support.waiting import TIMEOUT, eventually

READY = re.compile("is ready|Ready to accept connections")


def clean_environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HERMES_", "CELERY_"))}
    return kept | {OVERRIDES_VARIABLE: json.dumps(asdict(TIMINGS))} | extra


class Worker:
    """A worker or another service in a subprocess, with its output in a log file."""

    def __init__(self, log, argv, env):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        eventually(lambda: READY.search(self.log) or self.process.poll() is not None, "the worker to start")
        assert READY.search(self.log), self.log
        return self

    def descriptors(self, redis_port):
        """Count the open descriptors, leaving out the pooled connections to Redis."""
        process = psutil.Process(self.process.pid)
        return process.num_fds() - sum(it.raddr[1:] == (redis_port,) for it in process.net_connections("tcp"))

    def list_descriptors(self):
        """Return what each open descriptor refers to, for a failure's message."""
        folder = f"/proc/{self.process.pid}/fd"
        return sorted(os.path.realpath(f"{folder}/{it}").rpartition("/fd/")[2] for it in os.listdir(folder))

    def stop(self):
        self.process.terminate()
        return self.process.wait(TIMEOUT)


class Fleet:
    """One Redis, and whatever workers and clients a test asks for."""

    def __init__(self, folder, site=None, broker=Redis, **options):
        self.site = site or Site()
        self.folder = folder
        self.redis = broker(folder / "redis", **options)
        self.workers = []
        self._clients = []
        self._beats = []

    def start_worker(
        self,
        name=None,
        *,
        profiles=None,
        pool=None,
        site=None,
        state="state",
        namespace="hermes",
        url=None,
        env=None,
        store=None,
    ):
        """Start a worker on `site`. `pool` is a pool file's content, or the name of a file in `workers/`."""
        site = site or self.site
        files = self.folder / f"worker-{len(self.workers)}"
        files.mkdir()
        pool = site.pool if pool is None else pool
        config, pool_file = files / "config.yaml", files / "pool.yaml"
        if profiles is None:
            profiles = yaml.safe_load((ROOT / "workers/profiles.yaml").read_text())["profiles"]
            profiles = {name: profiles[name] for name in ("default", "files")}
        site.write_config(config, profiles)
        pool_file.write_text(
            yaml.safe_dump(pool) if isinstance(pool, dict) else (ROOT / f"workers/{pool}.yaml").read_text()
        )
        argv = [*site.command(self.folder / state), "worker", "--config", config, "--pool", pool_file]
        argv += [
            "--state-dir",
            self.folder / state,
            "--namespace",
            namespace,
            *(["--name", name] if name else []),
            *(["--store", store] if store else []),
        ]
        env = clean_environment(HERMES_TASKS_BROKER_URL=url or self.redis.url, **site.env | (env or {}))
        self.workers.append(Worker(files / "log", argv, env))
        self.workers[-1].config = config
        return self.workers[-1]

    def beat(self, **timings):
        env = clean_environment(HERMES_TASKS_BROKER_URL=self.redis.url)
        env[OVERRIDES_VARIABLE] = json.dumps(asdict(TIMINGS) | timings)
        self._beats.append(Worker(self.folder / f"beat-{len(self._beats)}.log", [*COMMAND, "beat"], env))
        return self._beats[-1].ready()

    def keys(self, *kinds):
        return [key for kind in kinds for key in self.redis.admin.keys(f"hermes:{kind}")]

    def environments(self):
        with self.client() as client:
            return fleet_status.status(client._context.store)["environments"]

    def worker(self, *arguments, **options):
        return self.start_worker(*arguments, **options).ready()

    def client(self, url=None, **options):
        self._clients.append(Client(url or self.redis.url, **options))
        return self._clients[-1]

    def command(self, *arguments, **options):
        options.setdefault("env", clean_environment(HERMES_TASKS_BROKER_URL=self.redis.url))
        return run_command(*arguments, **options)

    def close(self):
        for client in self._clients:
            client.close()
        for worker in self.workers + self._beats:
            # Shown if the test has failed.
            logging.getLogger(__name__).warning("Exit code %s, log:\n%s", worker.process.poll(), worker.log)
            worker.process.kill()
            worker.process.wait()
        self.redis.stop()
        # Guests wait for another worker, so those of sessions that were left open are told to end.
        end_guests(self.folder.glob("*/guests/*/*/pid"))
        for record in self.folder.glob("*/guests/*/*/cgroups"):
            subprocess_backend._cgroup_for(record.parent).remove()


def run_command(*arguments, **options):
    options.setdefault("env", clean_environment())
    argv = [*COMMAND, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False, **options)
