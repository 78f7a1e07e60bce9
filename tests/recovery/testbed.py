"""A fleet on which many scenarios go through one fault together, since each fault takes seconds.

A scenario is a generator function that takes a `Stage`, and has three parts with a `yield` between them:

1. It starts its calls, and waits until they are running.
2. The fault has begun, and no worker can reach the environment. This time is called the gap.
3. A worker has reached the environment again. The scenario lets its calls end, and checks them.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.store.audit import AuditReader
from support.catalog import plain
from support.guarding import ASKS
from support.machine import ROOT, Sleeper, need
from support.relay import Relay
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually

SECRET = "a-secret-that-is-split-in-two"


def starts_last(scenario):
    """Mark a scenario that must start just before the fault."""
    scenario.starts_last = True
    return scenario


class Testbed:
    """A fleet whose sessions share a folder with the test, and whose workers connect through a relay."""

    __test__ = False

    def __init__(self, fleet):
        self.fleet, self.client = fleet, fleet.client()
        self.folder = fleet.folder / "project"
        self.folder.mkdir()
        self.stack = ExitStack()
        self.relay = None
        self.final_worker = "first"
        """The name of the worker that should end the calls."""
        self.has_gap = True
        """False for a handover, in which the successor follows at once."""
        self.terminal = {"cwd": str(self.folder), "env_passthrough": ["MY_TOKEN"]}
        self._env = {"MY_TOKEN": SECRET}
        self._lock = threading.Lock()
        self._roots = cache(self._open_root)
        site = fleet.site
        if site.pool == "ssh":
            self.relay = self.stack.enter_context(closing(Relay(site.port)))
            self.terminal["ssh_port"] = self.relay.port
        elif site.pool == "docker":
            self.relay = self.stack.enter_context(closing(Relay(site.folder / "docker.sock")))
            self._env |= {"DOCKER_HOST": f"tcp://127.0.0.1:{self.relay.port}", "NO_PROXY": "127.0.0.1"}
            self.terminal["docker_volumes"] = [f"{self.folder}:{self.folder}"]
        else:
            need("bwrap")
            self.terminal["confine"] = None  # the default sandbox

    def close(self):
        for worker in self.fleet.workers:  # first, or they would try to reconnect
            worker.process.kill()
        self.stack.close()

    def start_worker(self, name, **options):
        profiles = self._profiles(is_changed=name != "first")
        self.final_worker = name
        state = name if self.relay else "state"  # only the local backend needs a shared disk
        return self.fleet.worker(name, profiles=profiles, env=self._env, state=state, **options)

    def root(self, profile):
        """Return the root session whose environment the scenarios of a profile share."""
        with self._lock:
            return self._roots(profile)

    def audit(self, call):
        entries = AuditReader(self.client._context.store, None, None).read()
        return [it for it in entries if it["id"].startswith(call.id)]

    def run(self, scenarios, fault, prepare=lambda: None):
        """Take the scenarios through a fault, which is a generator with a `yield` for the gap.

        `prepare` is called once the sessions belong to the first worker.
        """
        running = {it: it(Stage(self, it.__name__)) for it in scenarios}
        failures = []

        def advance(scenario):
            try:
                next(running[scenario], None)
            except Exception as error:
                error.add_note(f"In the scenario {scenario.__name__}")
                failures.append(error)

        with ThreadPoolExecutor(len(running)) as threads:
            last = [it for it in running if hasattr(it, "starts_last")]
            list(threads.map(advance, [it for it in running if it not in last]))
            prepare()
            list(threads.map(advance, last))
            if not failures:
                for _ in range(2):
                    next(fault, None)
                    list(threads.map(advance, running))
        if failures:
            raise ExceptionGroup("Scenarios have failed", failures)
        assert [it.log for it in self.fleet.workers if "Traceback" in it.log] == []

    def _open_root(self, profile):
        return self.client.session("shared", profile=profile)

    def _profiles(self, is_changed):
        approvals = ASKS | {"tools": {"*": "allow"}}
        calls = str(self.folder / "mcp-calls")
        own = {
            "default": {"approvals": approvals, "code_execution": {"max_tool_calls": 5000}},
            "strict": {
                "approvals": {"tools": {"write_file": "propose"}, "read_only": ["execute_code"]},
                "code_execution": {"max_tool_calls": 5},
            },
            "deferred": {
                "approvals": approvals,
                "plugins": [str(ROOT / "tests/recovery/plugin.py")],
                "mcp_servers": {"plain": plain(env={"CALLS": calls})},
            },
            "no-recovery": {"terminal": {"reattach_seconds": 0}},
            "impatient": {"terminal": {"reattach_seconds": 2}},
            "changing": {"terminal": {"env_passthrough": []}, "approvals": {"deny": ["*forbidden*"]}}
            if is_changed
            else {},
        }
        return {name: it | {"terminal": self.terminal | it.get("terminal", {})} for name, it in own.items()}


class Stage:
    """One scenario's folder, and its shorthands."""

    def __init__(self, testbed, name):
        self.testbed, self.client, self.name = testbed, testbed.client, name
        self.folder = testbed.folder / name
        self.folder.mkdir()
        self.sleeper = Sleeper()
        self._cues = {}

    @property
    def has_lost_worker(self):
        return self.testbed.has_gap and self.testbed.final_worker != "first"

    def child(self, profile="default", **options):
        """Return a child of the profile's shared session, in this scenario's folder."""
        return self._enter(self.testbed.root(profile).delegate(self.name, **options))

    def root(self, profile="default", **options):
        """Return a session with an environment of its own, in this scenario's folder."""
        return self._enter(self.client.session(self.name, profile=profile, **options))

    def cue(self, name):
        """Create a named pipe, from which a command or a program reads a line in order to wait for `give`."""
        os.mkfifo(path := self.folder / name)
        self._cues[name] = os.open(path, os.O_RDWR)
        self.testbed.stack.callback(os.close, self._cues[name])
        return path

    def give(self, name):
        os.write(self._cues[name], b"\n")

    def wait_for(self, name):
        eventually((self.folder / name).exists, f"the file {name}")

    def count_runs(self, name="runs"):
        """Count the lines of a file to which each run of a command appends one."""
        path = self.folder / name
        return len(path.read_text().splitlines()) if path.exists() else 0

    def in_background(self, work):
        return run_in_thread(self.name, work)

    def finish(self, call):
        """Return a call's result, after checking that it started and finished once, on the right worker."""
        result = call.result(TIMEOUT)
        kinds = [it.type for it in call.events()]
        assert (kinds.count("started"), kinds.count("finished")) == (1, 1), kinds
        assert result.worker == self.testbed.final_worker, result
        return result

    def _enter(self, session):
        tools = Tools(session)
        tools.terminal(command=f"cd {self.folder}")
        return tools


def live_output(call, stream="stdout"):
    return "".join(it.text for it in call.events() if it.type == "output" and it.stream == stream)
