"""Collects the output of a foreground job in bounded memory, and streams it to the worker."""

from __future__ import annotations

import time

from .loop import EventLoop, Timer
from .requests import Request, encode_bytes
from .screen import Screen

LIVE_INTERVAL = 0.025
REDRAWABLE_BYTES = 64 * 1024


class LiveOutputSender:
    """Sends `output` messages while a job runs, up to the request's `live_bytes`.

    Output that follows within `LIVE_INTERVAL` of the previous message is batched. All of it is kept, for a
    worker that attaches later.
    """

    def __init__(self, loop: EventLoop, request: Request) -> None:
        self._loop = loop
        self._request = request
        self._budget: int = request.arguments["live_bytes"]
        self._batches: list[tuple[str, bytearray]] = []
        self._sent: list[tuple[str, bytearray]] = []
        self._sent_at = 0.0
        self._timer: Timer | None = None
        self._is_exhausted = not self._budget
        if self._budget:
            request.on_attach.append(self._send_again)

    def add(self, stream: str, data: bytes) -> None:
        if self._is_exhausted:
            return
        self._is_exhausted = len(data) > self._budget
        data = data[: self._budget]
        self._budget -= len(data)
        batch = next((batch for name, batch in self._batches if name == stream), None)
        if batch is None:
            self._batches.append((stream, bytearray(data)))
        else:
            batch += data
        delay = self._sent_at + LIVE_INTERVAL - time.monotonic()
        if delay <= 0 or self._is_exhausted:
            self.flush()
        elif self._timer is None:
            self._timer = self._loop.call_later(delay, self.flush)
        if self._is_exhausted:
            self._request.send("output_ended")

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._sent_at = time.monotonic()
        for stream, batch in self._batches:
            self._request.send("output", stream=stream, data=encode_bytes(batch))
            if self._sent and self._sent[-1][0] == stream:
                self._sent[-1][1].extend(batch)
            else:
                self._sent.append((stream, batch))
        self._batches.clear()

    def _send_again(self, offsets: dict[str, int]) -> None:
        """Send the output that follows each stream's offset, in its original order."""
        to_skip = dict(offsets)
        for stream, data in self._sent:
            skipped = min(len(data), to_skip.get(stream, 0))
            to_skip[stream] = to_skip.get(stream, 0) - skipped
            if skipped < len(data):
                self._request.send_again("output", stream=stream, data=encode_bytes(data[skipped:]))
        if self._is_exhausted:
            self._request.send_again("output_ended")


class HeadAndTail:
    """Keeps the first `keep` bytes and the last `keep` bytes of a stream, and counts its total length."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0

    def add(self, data: bytes | bytearray) -> None:
        self._total += len(data)
        room = self._keep - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._keep]

    def summary(self) -> dict[str, object]:
        return {"head": encode_bytes(self._head), "tail": encode_bytes(self._tail), "total": self._total}


class OutputCapture:
    """Captures one output stream of a job, such as standard output.

    It keeps the rendered output, in which a progress bar is reduced to its last frame. If the output moved
    the cursor, the summary includes the raw bytes too.
    """

    def __init__(self, live: LiveOutputSender, stream: str, keep: int) -> None:
        self._live = live
        self._stream = stream
        self._screen = Screen()
        self._rendered = HeadAndTail(keep)
        self._raw = HeadAndTail(keep)

    def add(self, data: bytes) -> None:
        self._live.add(self._stream, data)
        self._raw.add(data)
        self._screen.feed(data)
        self._rendered.add(self._screen.scroll(REDRAWABLE_BYTES))

    def summary(self) -> dict[str, object]:
        """Return the captured output for the reply. Call this once, after the stream has ended."""
        self._rendered.add(self._screen.contents())
        raw = self._raw.summary() if self._screen.has_moved else None
        return {**self._rendered.summary(), "as_written": raw}
