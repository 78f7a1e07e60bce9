"""Measures start-up times: a session's first call in Docker, and the command line."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from beside_celery import LEAN_WORKER, STOCK_WORKER
from services import Fleet
from timing import Row, calling, check, medians, timed

from hermes_tasks.store import fleet_status
from support.every_site import SITES
from support.waiting import eventually


def warm_pool(stack):
    site = stack.enter_context(SITES["docker"]())
    terminal = {**site.terminal, "docker_network": False, "warm_pool": 1}
    fleet = Fleet(stack, {"default": {"terminal": terminal}}, site.env)

    def wait_for_the_pool():
        eventually(
            lambda: fleet_status.status(fleet.client._context.store)["workers"][0]["warm"],
            "a warm environment",
        )

    def ours():
        wait_for_the_pool()
        began = time.perf_counter()
        session = fleet.session()
        calling(session, "terminal", {"command": "echo 1"}, lambda it: it["output"] == "1")()
        taken = (time.perf_counter() - began) * 1000
        session.close()
        return taken

    def plain():
        wait_for_the_pool()  # so that no refill slows it
        began = time.perf_counter()
        container = site.client.containers.create(
            terminal["docker_image"], ["sleep", "600"], network_mode="none"
        )
        container.start()
        check(container.exec_run(["echo", "1"]).output == b"1\n", "docker exec")
        taken = (time.perf_counter() - began) * 1000
        container.remove(force=True)
        return taken

    first, peer = medians(11, (ours, 1), (plain, 1))
    yield Row("first Docker call, warm pool | create, start, exec", first, peer, "ms", 1 / 10)


def command_line(stack):
    fleet = Fleet(stack)
    (fleet.folder / "one.py").write_text("print(1)")

    def run():
        command = [sys.executable, "-m", "hermes_tasks", "run", "one.py"]
        return timed(lambda: check(subprocess.check_output(command, cwd=fleet.folder) == b"1\n", "run"))

    def bare_worker(argv):
        began, env = time.perf_counter(), os.environ | {"STOCK_URL": f"{fleet.server}/1"}
        options = {"cwd": Path(__file__).parent, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*argv, "--loglevel=info"], env=env, process_group=0, **options) as worker:
            check(any(b"ready." in line for line in worker.stderr), "the bare worker")
            taken = (time.perf_counter() - began) * 1000
            os.killpg(worker.pid, signal.SIGKILL)  # with its pool
        return taken

    workers = [(partial(bare_worker, it), 1) for it in (STOCK_WORKER, LEAN_WORKER)]
    ours, stock, lean = medians(9, (run, 1), *workers)
    yield Row("hermes-tasks run | a stock worker's start", ours, stock, "ms", 1.5)
    yield Row("hermes-tasks run | one with threads and no mingle", ours, lean, "ms", 1.5)
