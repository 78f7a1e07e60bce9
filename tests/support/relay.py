"""A relay on loopback between a worker and an SSH host or a Docker daemon. It fails as a network does."""

import asyncio
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target, tls=None):
        """Relay to `target`: a port on loopback, or the path of a socket. `tls` is a server's context."""
        self._target = target
        self._state = "up"
        self._links = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        self.port = self._server.sockets[0].getsockname()[1]

    def cut(self):
        """Reset every connection, and each new one until `mend`."""
        self._run(self._fail("cut"))

    def stall(self):
        """Pass nothing on any connection, and tell neither side. New ones stall too, until `mend`."""
        self._run(self._fail("stalled"))

    def mend(self):
        """Pass new connections again. Those that have stalled stay so, as when a firewall forgets them."""
        self._state = "up"

    def close(self):
        async def stop():
            self._server.close()
            await self._fail("cut")
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
            await asyncio.sleep(0)  # an aborted transport closes its socket in the loop's next round

        self._run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _fail(self, state):
        self._state = state
        for link in self._links:
            link.fail(state)

    async def _serve(self, reader, writer):
        self._links.append(link := _Link(writer))
        if self._state != "up":
            link.fail(self._state)
            return
        if isinstance(self._target, int):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        else:
            far_reader, far_writer = await asyncio.open_unix_connection(self._target)
        link.writers.append(far_writer)
        link.copies = [
            asyncio.create_task(link.copy(*it)) for it in ((reader, far_writer), (far_reader, writer))
        ]
        if self._state != "up":
            link.fail(self._state)


class _Link:
    def __init__(self, writer):
        self.writers = [writer]
        self.copies = []

    def fail(self, state):
        for task in self.copies:
            task.cancel()
        if state == "cut":
            for writer in self.writers:
                with suppress(AttributeError):  # asyncio raises that if the transport has closed already
                    writer.transport.abort()

    async def copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(256 * 1024):
                writer.write(data)
                await writer.drain()
        for each in self.writers:
            each.close()
