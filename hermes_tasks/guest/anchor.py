"""The first stage of a guest that has a process of its own: it waits for its bundle, and becomes the guest.

It listens on its standard input or, given a second argument, on a socket in that folder.
The first byte of the bundle may bring the descriptors that `limits` needs.
"""

import json
import os
import socket
import sys

PATIENCE = 120

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("This Python is older than 3.8.")
    if len(sys.argv) > 2:
        os.makedirs(sys.argv[2], mode=0o700, exist_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.path.join(sys.argv[2], "socket"))
        listener.listen()
    else:
        listener = socket.socket(fileno=os.dup(0))
    listener.settimeout(PATIENCE)
    stream = listener.accept()[0]
    first, extras, _, _ = stream.recvmsg(1, socket.CMSG_SPACE(64))
    with stream.makefile("rb") as lines:
        bundle = json.loads(first + lines.readline())
    if extras:
        score, kills_seen, *events = memoryview(extras[0][2]).cast("i")
        bundle["settings"]["files"] = {"score": score, "kills_seen": kills_seen, "events": events}
    bundle["settings"].update(listener=listener.detach(), stream=stream.detach())
    exec(bundle["sources"]["loader"])
