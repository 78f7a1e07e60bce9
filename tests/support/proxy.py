"""A TCP proxy to a server on loopback. It can drop traffic silently or delay it, as a network does."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, server, delay=0):
        """Proxy to `server`, and delay each chunk of a request by `delay` seconds."""
        self.delay = delay
        self.holds = lambda request: False
        """A chunk of a request is held back for as long as this function returns true for it."""
        self.passes_requests = self.passes_replies = True
        self._target = ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = server.url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.passes_requests = self.passes_replies = False

    def mend(self):
        """Pass traffic again. A connection that has lost data stays broken."""
        self.passes_requests = self.passes_replies = True

    def reset_connections(self):
        for each in self._sockets[1:]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.holds = lambda request: False
        self.reset_connections()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets += [near, far]
                far.connect_ex(self._target)
                for ends in ((near, far, "passes_requests"), (far, near, "passes_replies")):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, destination, switch):
        is_broken = False
        with suppress(OSError):
            while data := source.recv(65536):
                if switch == "passes_requests":
                    time.sleep(self.delay)
                    while self.holds(data):
                        time.sleep(0.02)
                if not (is_broken := is_broken or not getattr(self, switch)):
                    destination.sendall(data)
        if getattr(self, switch) and not is_broken:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)
