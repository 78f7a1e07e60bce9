"""Restricts Hermes Agent to loopback, and records in its home folder any other address that it tries."""

import sys
from pathlib import Path


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost"):
        with (Path.home() / "attempts").open("a") as attempts:
            print(arguments[0], file=attempts)
        raise OSError("The tests have no network.")


sys.addaudithook(refuse_the_network)
