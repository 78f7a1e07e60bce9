"""The first stage of a guest's start: it waits for the bundle of sources, and then runs the loader.

A backend passes this file to `python -c`, so it imports nothing from the project. The first argument is the
environment's id, which makes the process identifiable. With a second argument, it listens on a socket in that
folder. Without one, its standard input is the listening socket.

The first byte of the bundle may carry descriptors that `limits.py` needs and a sandbox cannot open.
"""

import json
import os
import signal
import socket
import sys

BUNDLE_TIMEOUT = 120


def run_as_init(guest: int) -> None:
    """Act as a container's init process: reap orphans, and exit when the guest exits or is stopped.

    A stopped guest could not enforce the disk quota. Nothing inside a container can stop process 1.
    """
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda signum, _: os.kill(guest, signum))
    try:
        import ctypes

        ctypes.CDLL(None).prctl(4, *map(ctypes.c_ulong, (0, 0, 0, 0)))  # PR_SET_DUMPABLE 0 prevents tracing
    except ImportError:  # some minimal images have no ctypes
        pass
    while (found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED)) is None or found.si_pid != guest:
        pass
    os._exit(found.si_status + (0 if found.si_code == os.CLD_EXITED else 128))


if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("This Python is older than 3.8.")
    if len(sys.argv) > 2:
        if os.getpid() == 1 and (child := os.fork()):
            run_as_init(child)
        os.makedirs(sys.argv[2], mode=0o700, exist_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.path.join(sys.argv[2], "socket"))
        listener.listen()
    else:
        listener = socket.socket(fileno=os.dup(0))
    listener.settimeout(BUNDLE_TIMEOUT)
    stream = listener.accept()[0]
    first, ancillary, _, _ = stream.recvmsg(1, socket.CMSG_SPACE(64))
    with stream.makefile("rb") as lines:
        bundle = json.loads(first + lines.readline())
    if ancillary:
        score, kills_seen, *events = memoryview(ancillary[0][2]).cast("i")
        bundle["settings"]["files"] = {"score": score, "kills_seen": kills_seen, "events": events}
    bundle["settings"].update(listener=listener.detach(), stream=stream.detach())
    exec(bundle["sources"]["guest.loader"])
