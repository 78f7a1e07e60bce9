"""Faults to inject. Each method also repairs its fault. A worker fault and a broker fault run together."""

import json
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import redis

from support.brokers import EXTRA_USERS
from support.machine import end_guests
from support.waiting import TIMEOUT, eventually

GATEWAY = """
import sys
from hermes_tasks import Client
url, command, key = sys.argv[1:]
session = Client(url).session("dying", profile="local")
call = session.submit("terminal", {"command": command}, idempotency_key=key)
print(call.id, flush=True)
call.result()
"""


class WorkerFaults:
    """Faults of one worker. Each is named after its own Redis user, so that it can be cut off alone."""

    KINDS = ["kill", "restart", "freeze", "cut_off", "kill_a_guest"]

    def __init__(self, fleet, guests, seed, **options):
        self.workers = {}
        self._fleet, self._guests, self._options = fleet, guests, options
        self._rng = random.Random(seed)
        for name in EXTRA_USERS:
            self._start(name)

    def kill(self):
        name, process = self._choose()
        process.kill()
        process.wait()
        time.sleep(self._outage_seconds())
        self._start(name)

    def restart(self):
        name, process = self._choose()
        process.terminate()
        assert process.wait(2 * TIMEOUT) == 0
        self._start(name)

    def freeze(self):
        _, process = self._choose()
        process.send_signal(signal.SIGSTOP)
        time.sleep(self._outage_seconds())
        process.send_signal(signal.SIGCONT)

    def cut_off(self):
        name, _ = self._choose()
        admin = self._fleet.redis.admin
        with suppress(redis.RedisError):  # a server that is restarting would forget it anyway
            admin.execute_command("ACL", "SETUSER", name, "off")
            admin.client_kill_filter(user=name)
        time.sleep(self._outage_seconds())
        with suppress(redis.RedisError):
            admin.execute_command("ACL", "SETUSER", name, "on")

    def kill_a_guest(self):
        for _ in range(3):
            end_guests(self._rng.sample(pid_files, 1) if (pid_files := self._guests()) else [])
            time.sleep(0.2)

    def _choose(self):
        name = self._rng.choice(EXTRA_USERS)
        assert self.workers[name].process.poll() is None, "It has exited by itself."
        return name, self.workers[name].process

    def _outage_seconds(self):
        """Return a duration that is either shorter or longer than a lease."""
        return self._rng.choice([1, 7, 7, 12]) * self._rng.uniform(0.9, 1.1)

    def _start(self, name):
        """Start a worker, and retry if Redis is unavailable, as a service manager would."""
        url = self._fleet.redis.url.replace("hermes:", f"{name}:")

        def attempt():
            worker = self.workers[name] = self._fleet.start_worker(name, url=url, **self._options)
            eventually(lambda: "is ready" in worker.log or worker.process.poll() is not None, "its start", 60)
            return worker.process.poll() is None

        eventually(attempt, "the worker to start", 60)


class BrokerFaults:
    KINDS = ["drop_and_duplicate_messages", "restart", "fill", "wipe", "fail_over", "kill_a_gateway"]

    def __init__(self, fleet, history, seed):
        self._fleet, self._redis, self._history = fleet, fleet.redis, history
        self._rng = random.Random(seed)

    def drop_and_duplicate_messages(self):
        """Pop task messages before a worker does. Drop each, or push copies of it to random queues."""
        admin, until = self._redis.admin, time.monotonic() + 2
        queues = [f"hermes.{name}.{name}" for name in ("local", "docker", "ssh")]
        for lease in admin.zrange("hermes:leases", 0, -1):
            queues += filter(None, [admin.hget(f"hermes:lease:{lease}", "queue")])
        taken = []
        while time.monotonic() < until:
            _, message = admin.brpop(queues, 0.1) or (None, None)
            if message and "profile" in json.loads(message)["headers"] and self._rng.random() < 0.5:
                taken.append(message)
                for queue in self._rng.choices(queues, k=3):
                    admin.pipeline().lpush(queue, message).expire(queue, 60).execute()
        for message in taken:  # one more duplicate, long after the call has started
            admin.pipeline().lpush(queues[0], message).expire(queues[0], 60).execute()

    def restart(self):
        self._redis.master.stop()
        time.sleep(self._rng.uniform(0, 6))
        self._redis.master.start()

    def fill(self):
        self._redis.admin.config_set("maxmemory", 1)
        time.sleep(self._rng.uniform(1, 3))
        self._redis.admin.config_set("maxmemory", "2gb")

    def wipe(self):
        self._redis.admin.flushall()
        self._history.allow_forgetting()

    def fail_over(self):
        self._redis.let_replica_fall_behind()
        time.sleep(self._rng.uniform(0.2, 1))
        self._redis.master.stop()
        self._redis.await_failover()
        self._history.allow_forgetting()

    def kill_a_gateway(self):
        entry = self._history.begin()
        command = f"{self._history.command(entry)}; sleep 1"
        argv = [sys.executable, "-c", GATEWAY, self._redis.url, command, entry.token]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as gateway:
            call_id = gateway.stdout.readline().strip()
            gateway.kill()
        with self._fleet.client() as client:
            session = client.session("dying", profile="local")
            entry.call = session.submit("terminal", {"command": command}, idempotency_key=entry.token)
            entry.result = entry.call.result(4 * TIMEOUT)
            assert entry.call.id == call_id
            session.close()
