"""Real Redis servers and workers, started from the files that the project ships."""

import hashlib
import os
import secrets
import subprocess
from contextlib import suppress

import psutil
import redis
import yaml

from hermes_tasks import BrokerUnavailableError, Client
from hermes_tasks.broker.embedded import find_server
from hermes_tasks.store import overview
from support.machine import COMMAND, ROOT, end_guests, free_port, missing
from support.sites import Site
from support.waiting import PATIENCE, eventually


def clean_environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HERMES_", "CELERY_"))}
    return kept | extra


class Redis:
    """It has the shipped user, and one more with which tests look inside."""

    def __init__(self, folder, config="redis.conf", options=(), server=None):
        folder.mkdir(exist_ok=True)
        self.port, self.password = free_port(), secrets.token_hex(8)
        self.url = f"redis://hermes:{self.password}@127.0.0.1:{self.port}/0"
        self.socket = folder / "r.sock"
        users = (ROOT / "broker_config/users.acl").read_text()
        users = users.replace(
            "PUT_THE_SHA256_OF_A_PASSWORD_HERE", hashlib.sha256(self.password.encode()).hexdigest()
        )
        (folder / "users.acl").write_text(f"{users}user tester on >{self.password} ~* &* +@all\n")
        try:
            server = server or find_server()
        except BrokerUnavailableError:
            missing("redis-server")
        self._argv = [
            *(server, config, "--bind", "127.0.0.1", "--port", self.port, "--dir", folder),
            *("--aclfile", folder / "users.acl", "--logfile", folder / "log", *options),
        ]
        self.admin = redis.Redis(
            "127.0.0.1",
            self.port,
            username="tester",
            password=self.password,
            decode_responses=True,
            retry=None,
        )
        self.start()

    def start(self):
        self.process = subprocess.Popen(list(map(str, self._argv)), cwd=ROOT / "broker_config")
        eventually(self._answers, "Redis to start")

    def stop(self):
        self.admin.close()
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "Redis has exited."
        with suppress(redis.ConnectionError):
            return self.admin.ping()


class Worker:
    """Or beat."""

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
        eventually(lambda: "is ready" in self.log or self.process.poll() is not None, "the worker to start")
        assert "is ready" in self.log, self.log
        return self

    def descriptors(self, redis_port):
        """Those that are not connections to Redis, which are pooled."""
        process = psutil.Process(self.process.pid)
        return process.num_fds() - sum(it.raddr[1:] == (redis_port,) for it in process.net_connections("tcp"))

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)


class Fleet:
    """One Redis, and whatever workers and clients a test asks for."""

    def __init__(self, folder, site=None, **redis_options):
        self.site = site or Site()
        self.folder = folder
        self.redis = Redis(folder / "redis", **redis_options)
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
    ):
        """`pool` is a file's content, or the name of one in `workers/`. Each profile is put on `site`."""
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
        ]
        env = clean_environment(HERMES_TASKS_BROKER_URL=url or self.redis.url, **site.env | (env or {}))
        self.workers.append(Worker(files / "log", argv, env))
        self.workers[-1].config = config
        return self.workers[-1]

    def beat(self):
        env = clean_environment(HERMES_TASKS_BROKER_URL=self.redis.url)
        self._beats.append(Worker(self.folder / f"beat-{len(self._beats)}.log", [*COMMAND, "beat"], env))
        return self._beats[-1].ready()

    def keys(self, *kinds):
        return [key for kind in kinds for key in self.redis.admin.keys(f"hermes:{kind}")]

    def environments(self):
        with self.client() as client:
            return overview.status(client._connection.store)["environments"]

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
            print(f"Exit code {worker.process.poll()}, log:\n{worker.log}")  # shown if the test has failed
            worker.process.kill()
            worker.process.wait()
        self.redis.stop()
        # Guests wait for another worker, so those of sessions that were left open are told to end.
        end_guests(self.folder.glob("*/guests/*/*/pid"))


def run_command(*arguments, **options):
    options.setdefault("env", clean_environment())
    argv = [*COMMAND, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False, **options)
