"""Faults to inject. Each method also repairs its fault. A worker fault and a broker fault run together."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import redis

from hermes_tasks.common.timings import TIMINGS
from support.brokers import EXTRA_USERS
from support.machine import end_guests, stdio_proxies
from support.waiting import TIMEOUT, eventually

NEW_EPOCH = ("broker_reset", "worker_lost", "environment_lost", "missing_events")
"""What calls may suffer when Redis has lost writes, or cannot tell that it has not."""
GATEWAY = """
import sys
from hermes_tasks import Client
url, command, key = sys.argv[1:]
session = Client(url).session("dying", profile="local")
call = session.submit("terminal", {"command": command}, idempotency_key=key)
print(call.id, flush=True)
call.result()
"""


def shuffled_cycles(kinds, rng):
    while True:
        yield from rng.sample(kinds, len(kinds))


class WorkerFaults:
    """Faults of one worker. Each is named after its own Redis user, so that it can be cut off alone."""

    KINDS = ["kill", "restart", "freeze", "cut_off", "kill_a_guest"]
    RECOVERABLE_KINDS = ["kill", "restart", "freeze", "cut_off", "kill_a_successor", "cut_streams"]

    def __init__(self, fleet, history, guests, seed, **options):
        self.workers = {}
        self.provoke_start = lambda: None
        self._fleet, self._history, self._guests, self._options = fleet, history, guests, options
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

    def kill_a_successor(self):
        """Stop or kill a worker, and kill the worker that takes one of its calls over, as that happens."""
        first, process = self._choose()
        calls = {id for id, name in self._list_running_calls().items() if name == first}
        process.send_signal(self._rng.choice([signal.SIGTERM, signal.SIGKILL]))

        def list_moved_calls():
            return {id: it for id, it in self._list_running_calls().items() if id in calls and it != first}

        second = self._await_new(list_moved_calls, seconds=2 * TIMINGS.lease)
        if second:
            time.sleep(self._rng.choice([0, self._rng.random() / 20, self._rng.random() / 2]))
            print(f"    {time.strftime('%T')}: {second}, at a takeover")
            self.workers[second].process.kill()
        for name in filter(None, (first, second)):
            self.workers[name].process.wait(2 * TIMEOUT)
            self._start(name)

    def cut_streams(self):
        """Cut every stream to a container or an SSH host, several times. A start may fail of that."""
        with self._history.excuse("backend_unavailable"):
            for _ in range(3):
                for proxy in stdio_proxies():
                    with suppress(psutil.Error):
                        proxy.kill()
                time.sleep(self._rng.uniform(0.2, 2))

    def kill_a_guest(self):
        with self._history.excuse("environment_lost"):
            for _ in range(3):
                end_guests(self._rng.sample(pid_files, 1) if (pid_files := self._guests()) else [])
                time.sleep(0.2)

    def _choose(self):
        """Wait for one of the moments at which a fault is most likely to do harm, and return its worker."""
        moment, name = self._rng.choice(["any moment", "a claim", "a start"]), None
        with suppress(redis.RedisError):
            if moment == "a claim":
                name = self._await_new(self._list_running_calls)
            elif moment == "a start":
                name = self._await_new(self._list_environments, self.provoke_start)
            else:
                name = Counter(self._list_running_calls().values()).most_common(1)
                name = name and name[0][0]
        if not name:
            moment, name = "any moment", self._rng.choice(EXTRA_USERS)
        time.sleep(self._rng.choice([0, self._rng.random() / 100, self._rng.random() / 4]))
        print(f"    {time.strftime('%T')}: {name}, at {moment}")
        assert self.workers[name].process.poll() is None, "It has exited by itself."
        return name, self.workers[name].process

    def _await_new(self, list_workers_by_id, provoke=lambda: None, seconds=3):
        before, deadline = list_workers_by_id(), time.monotonic() + seconds
        threading.Thread(target=provoke, daemon=True).start()
        while time.monotonic() < deadline:
            for key, name in list_workers_by_id().items():
                if key not in before:
                    return name
            time.sleep(0.001)
        return None

    def _list_running_calls(self):
        admin = self._fleet.redis.admin
        leases = admin.zrange("hermes:leases", 0, -1)
        return {
            id: it.partition(".")[0] for it in leases for id in admin.smembers(f"hermes:lease:{it}:calls")
        }

    def _list_environments(self):
        admin = self._fleet.redis.admin
        ids = admin.zrange("hermes:environments", 0, -1)
        return {it: (admin.hget(f"hermes:environment:{it}", "holder") or "").partition(".")[0] for it in ids}

    def _outage_seconds(self):
        """Return a duration that is shorter than a lease, longer, or longer than a guest bears silence."""
        return TIMINGS.lease * self._rng.choice([0.2, 1.4, 1.4, 2.4]) * self._rng.uniform(0.9, 1.1)

    def _start(self, name):
        """Start a worker, and retry if Redis is unavailable, as a service manager would."""
        url = self._fleet.redis.url.replace("hermes:", f"{name}:")

        def attempt():
            worker = self.workers[name] = self._fleet.start_worker(name, url=url, **self._options)
            eventually(
                lambda: "is ready" in worker.log or worker.process.poll() is not None, "its start", 180
            )
            return worker.process.poll() is None

        eventually(attempt, "the worker to start", 180)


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
        epoch = self._read_epoch()
        with self._history.excuse(*NEW_EPOCH) as effects:
            self._redis.master.stop()
            time.sleep(self._rng.uniform(0, 6))
            self._redis.master.start()
            if self._read_epoch() == epoch:
                effects.clear()

    def fill(self):
        with self._history.excuse("missing_events"):
            self._redis.admin.config_set("maxmemory", 1)
            time.sleep(self._rng.uniform(1, 3))
            self._redis.admin.config_set("maxmemory", "2gb")

    def wipe(self):
        with self._history.excuse(*NEW_EPOCH):
            self._redis.admin.flushall()
            self._history.allow_forgetting()

    def fail_over(self):
        with self._history.excuse(*NEW_EPOCH):
            self._redis.let_replica_fall_behind()
            time.sleep(self._rng.uniform(0.2, 1))
            self._redis.master.stop()
            self._redis.await_failover()
            self._history.allow_forgetting()

    def _read_epoch(self):
        """Return the epoch, once a script has seen this run of the server."""

        def read():
            with suppress(redis.RedisError):
                seen = self._redis.admin.hgetall("hermes:broker")
                return seen.get("run_id") == self._redis.admin.info("server")["run_id"] and seen["epoch"]

        return eventually(read, "a script to run")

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
            entry.result, entry.ended = entry.call.result(4 * TIMEOUT), time.time()
            assert entry.call.id == call_id
            session.close()
