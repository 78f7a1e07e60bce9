"""The parent process of an MCP server or a plugin host, which makes sure that no descendant is left behind.

Its stderr is a socket to the worker (see `process_handle.py`), and it relays the child's stderr there. When
the child exits or the worker closes the socket, it kills all descendants and reports the exit status.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from hermes_tasks.protocol import process_tree

STDERR_DRAIN_TIMEOUT = 1


def main() -> None:
    process_tree.adopt_orphans()
    try:
        child = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE)
    except OSError as error:
        sys.exit(f"It cannot be started: {error}.")
    os.close(0)
    os.close(1)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: child.kill())
    relay = threading.Thread(target=_relay, args=(child.stderr,), daemon=True)
    relay.start()
    threading.Thread(target=_kill_on_hang_up, args=(child,), daemon=True).start()
    code = child.wait()
    process_tree.kill_descendants()
    relay.join(STDERR_DRAIN_TIMEOUT)
    report = f"\nIt exited with code {code}." if code >= 0 else f"\nSignal {-code} killed it."
    with suppress(OSError):
        os.write(2, report.encode())
    os._exit(0)


def _relay(stderr: IO[bytes]) -> None:
    with suppress(OSError):
        while data := os.read(stderr.fileno(), 65536):
            os.write(2, data)


def _kill_on_hang_up(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        os.read(2, 1)
    child.kill()
