"""Handles `listen` requests, which let the programs in an environment reach a service of the worker."""

from __future__ import annotations

import socket
from contextlib import suppress

from .loop import READ
from .requests import Request
from .server import GuestServer


def listen(server: GuestServer, request: Request) -> None:
    """Listen on loopback for the rest of the guest's life, and connect each client to a worker's service."""
    listener = socket.create_server(("127.0.0.1", 0))
    serve(server, listener, request.arguments["service"])
    request.done(port=listener.getsockname()[1])


def serve(server: GuestServer, listener: socket.socket, service: str) -> None:
    server.service_listeners[listener.fileno()] = service
    listener.setblocking(False)

    def accept() -> None:
        with suppress(OSError), listener.accept()[0] as stream:
            if server.attached is not None:
                server.attached.services.connect(service, stream.detach())

    server.loop.watch(listener.fileno(), READ, accept)
