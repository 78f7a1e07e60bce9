"""The supervisor process of an embedded stack. It starts Redis and the services, and kills them at the end.

It stops when its standard input is closed. The kernel closes that pipe however the owner ends, even by kill
-9.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from hermes_tasks.embedded.persistence import Persistence
from hermes_tasks.model.errors import BrokerUnavailableError
from hermes_tasks.protocol import process_tree
from hermes_tasks.protocol.folders import remove_tree

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SERVER_START_TIMEOUT = 20
WORKER_STOP_TIMEOUT = 45


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    plan = json.loads(line)
    process_tree.adopt_orphans()
    # Each signal writes its number to this pipe, so that `select` can wait for signals too.
    signals, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for signum in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(signum, lambda *_: None)
    persistence = Persistence(*plan["persistence"]) if plan["persistence"] else None
    is_complete = bool(persistence and persistence.is_unchanged())
    children: list[subprocess.Popen[bytes]] = []
    try:
        with open(plan["server_log"], "wb") as log:
            locks = [persistence.lock] if persistence else []
            server = _start(plan["server"], stdout=log, stderr=log, umask=0o077, pass_fds=locks)
            children.append(server)
        _send_input(server, plan["server_input"])
        services = {_start(it["argv"]): it for it in plan["services"]}
        children += services
        is_up = _wait_for_socket(plan["socket"], server)
        if is_up and persistence:
            is_up = _open_port(plan, persistence, server, is_complete)
        if is_up:
            is_complete = True
            _serve(plan, signals, children, services)
        else:
            with open(plan["server_log"], errors="replace") as text:
                message = f"{plan['server'][0]} said: {text.read()[-500:]}"
            raise BrokerUnavailableError(message + (persistence.advice if persistence else ""))
    except BrokerUnavailableError as error:
        with suppress(BrokenPipeError):
            os.write(1, json.dumps({"error": str(error)}).encode() + b"\n")
    finally:
        for child in reversed(children):
            child.kill()
            child.wait()
        process_tree.kill_descendants()
        if persistence and is_complete:
            persistence.record_stop()
        with suppress(OSError):
            remove_tree(plan["folder"])


def _serve(
    plan: dict[str, Any],
    signals: int,
    children: list[subprocess.Popen[bytes]],
    services: dict[subprocess.Popen[bytes], Any],
) -> None:
    """Run the services until it is time to stop. The first of `children` is the server."""
    for child, service in services.items():
        _send_input(child, service["input"])
    while ended := _wait_for_child_exit(signals, [children[0], *services]):
        # Restart only after SIGKILL. Any other exit was intended, or would happen again.
        if not (plan["restarts"] and ended in services and ended.returncode == -signal.SIGKILL):
            break
        children.append(child := _start(services[ended]["argv"]))
        services[child] = services.pop(ended)
        _send_input(child, services[child]["input"])
    # Let the workers stop gracefully. They have containers and remote guests to remove, which killing
    # processes here would not reach.
    for child in services:
        child.terminate()
    _wait_for_exits(signals, list(services))


def _open_port(
    plan: dict[str, Any], persistence: Persistence, server: subprocess.Popen[bytes], is_complete: bool
) -> bool:
    """Wait for Redis to load its files and open its port. Return False if Redis or the owner ends first."""
    while server.poll() is None and not select.select([0], [], [], 0.02)[0]:
        if persistence.open_port(plan["socket"], plan["password"], plan["port"], is_complete=is_complete):
            return True
    return False


def _start(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
    def die_with_supervisor() -> None:
        process_tree.prctl(process_tree.PR_SET_PDEATHSIG, signal.SIGKILL)

    return subprocess.Popen(argv, stdin=subprocess.PIPE, preexec_fn=die_with_supervisor, **options)


def _send_input(child: subprocess.Popen[bytes], text: str) -> None:
    """Write a child's settings to its standard input, where neither `ps` nor a grandchild sees secrets."""
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(os.fsencode(text))


def _wait_for_socket(path: str, server: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + SERVER_START_TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == 0:
                return True
        time.sleep(0.005)
    return False


def _wait_for_child_exit(
    signals: int, essential: list[subprocess.Popen[bytes]]
) -> subprocess.Popen[bytes] | None:
    """Return the first essential child that exits, or None if the owner ends or a stop signal arrives."""
    while True:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            for child in (it for it in essential if it.pid == reaped[0]):
                child.returncode = os.waitstatus_to_exitcode(reaped[1])
                return child
        readable, _, _ = select.select([0, signals], [], [])
        if 0 in readable:  # standard input has been closed
            return None
        if set(os.read(signals, 4096)) & set(STOP_SIGNALS):
            return None


def _wait_for_exits(signals: int, children: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + WORKER_STOP_TIMEOUT
    while any(child.poll() is None for child in children):
        if not select.select([signals], [], [], max(0, deadline - time.monotonic()))[0]:
            return
        os.read(signals, 4096)
