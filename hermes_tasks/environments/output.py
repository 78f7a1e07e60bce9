"""Turns the output of a command or program into text for a model: live events, and the final result."""

import codecs
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.text import head_length, join_truncated
from hermes_tasks.environments.offloading import MaskedStream, MaskingContext, run_on_output
from hermes_tasks.environments.replies import CapturedOutput, OutputChunk, ProtocolError, parse_as
from hermes_tasks.masking.masker import NO_MASK, Masker
from hermes_tasks.model.result import CallFailedError

if TYPE_CHECKING:
    from hermes_tasks.environments.guest_connection import Channel

MAX_LIVE_BYTES = 1024 * 1024
CUT_NOTICE = "The middle of the output was cut. To see all of it, send it to a file and read that."
REDRAWN_NOTICE = (
    "Carriage returns or backspaces overwrote some text, as on a terminal. "
    "To see all of it, pipe it through `cat -v`."
)
Emit = Callable[[str, dict[str, Any]], None]

# Control sequences, control strings, and the short escapes, as ECMA-48 lays them out.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_OPEN_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")
_MAX_ESCAPE_CHARS = 512
_MAX_MERGED_BYTES = 64 * 1024
_SLOW_FLUSH_SECONDS = 0.025
"""The time between a guest's batches of output. A flush that takes longer is falling behind."""
_COUNTER_FRAMES_PER_LABEL = 20
_REDRAW_COST_FACTOR = 4
"""How much more it costs per byte to analyse redraws than to mask."""
_CURSOR_MOVE = re.compile(rb"\x1b\[[0-9]{0,5}[A-GJK]")
_PROGRESS = re.compile(r"\d ?%|\d(?:/| of )\d+(?![\d/])|\d ?[kKMG]i?B|(?:\.\.\.|…|  )\Z")


def plain_text(data: bytes, mask: Masker) -> str:
    """Decode output, strip its terminal escapes and mask its secrets."""
    return mask.output(_ESCAPE.sub("", data.decode(errors="replace")))


def log_text(data: bytes, has_ended: bool, mask: Masker) -> str:
    """Return a background process's log. While it runs, omit a tail that could be the start of a secret."""
    return mask.stream()(plain_text(data, NO_MASK), has_ended)


def trim_blank_lines(text: str, *, keep_start: bool = False, keep_end: bool = False) -> str:
    """Remove the final line break, and the empty lines at each end that is not kept. Spaces stay."""
    # Where line ends are mixed, as in a diff of a CRLF file, a carriage return is part of its line.
    line_end = "\r\n" if 0 < text.count("\r\n") == text.count("\n") else "\n"
    text = text if keep_start else text.lstrip(line_end)
    # With diff.suppressBlankEmpty, a hunk can end in an empty line.
    return text.removesuffix(line_end) if keep_end or "\n@@ -" in text else text.rstrip(line_end)


def _choose_view(captured: CapturedOutput, notices: list[str], *, may_be_data: bool) -> CapturedOutput:
    """Choose between the output as it was written and the output as a terminal would show it.

    Carriage returns are either data, as in a printed file, or redraws of a progress bar. The two cannot
    always be told apart, so a notice is added when text that may be data was overwritten.
    """
    written = captured.as_written
    if written is None:
        return captured
    data = written.head.read() + written.tail.read()
    # Cursor movement means a redraw. grep follows each colour with an erase code, which does not count.
    if _CURSOR_MOVE.search(data.replace(b"m\x1b[K", b"m")):
        return captured
    frames: list[str] = []
    marked = 0
    for line in plain_text(data, NO_MASK).split("\n"):
        overwritten = list(filter(None, re.split(r"[\r\x08]", line.rstrip("\r"))[:-1]))
        frames += overwritten
        marked += sum(line[0] == "\r" or bool(_PROGRESS.search(it)) for it in overwritten)
    # Many frames with the same words, such as "epoch 17", are a counter.
    labels = {re.sub(r"[\W\d]+", "", it) for it in frames}
    is_counter = all(labels) and len(frames) > _COUNTER_FRAMES_PER_LABEL * len(labels)
    is_progress = 2 * marked > len(frames) or is_counter
    if may_be_data and not is_progress:
        return written
    if frames and (may_be_data or not is_progress):
        notices.append(REDRAWN_NOTICE)
    return captured


@dataclass(frozen=True)
class FormattedOutput:
    """Output as the model gets it, with the size of the original and of the part that was cut."""

    text: str
    total_bytes: int
    omitted_bytes: int = 0


def format_output(
    context: MaskingContext,
    captured: CapturedOutput,
    limit: int,
    *,
    may_be_data: bool,
    in_bytes: bool = False,
) -> FormattedOutput:
    """Return captured output for a model: with redraws resolved, masked, and cut to `limit`.

    `limit` counts characters, or bytes with `in_bytes`. `may_be_data` says that the output may be a file's
    content, whose carriage returns should be kept.
    """
    size = captured.size + (captured.as_written.size * _REDRAW_COST_FACTOR if captured.as_written else 0)
    output, notices = run_on_output(
        context, partial(_format_output, captured, limit, may_be_data, in_bytes), size
    )
    context.notices.extend(notices)
    return output


def _format_output(
    captured: CapturedOutput, limit: int, may_be_data: bool, in_bytes: bool, mask: Masker
) -> tuple[FormattedOutput, list[str]]:
    notices: list[str] = []
    return _mask_and_truncate(
        _choose_view(captured, notices, may_be_data=may_be_data), limit, mask, in_bytes
    ), notices


def _mask_and_truncate(captured: CapturedOutput, limit: int, mask: Masker, in_bytes: bool) -> FormattedOutput:
    """Mask the output. If it is longer than `limit`, keep its two ends with a marker between them."""
    whole, head, tail = captured.size >= captured.total, captured.head.read(), captured.tail.read()
    start = plain_text(head + tail if whole else head, mask)
    if whole and len(start.encode() if in_bytes else start) <= limit:
        return FormattedOutput(start, captured.total)
    end = start if whole else plain_text(tail, mask)
    first, last = head_length(limit), limit - head_length(limit)
    if in_bytes:
        start, end = (part.decode(errors="ignore") for part in (start.encode()[:first], end.encode()[-last:]))
    else:
        start, end = start[:first], end[-last:]
    omitted = max(1, captured.total - len(start.encode()) - len(end.encode()))
    return FormattedOutput(
        join_truncated(start, end, f"{omitted:,} of {captured.total:,} bytes"), captured.total, omitted
    )


class LiveOutputEmitter:
    """Emits a running job's output as `output` events. Its `on_message` is the request's listener.

    A character, escape sequence or secret that is split between chunks is held back until it is complete.

    The guest may send `budget` bytes, and the events may hold as many. The two are counted separately,
    because a mask or a replacement character can be longer than the bytes that it replaces.
    """

    def __init__(self, emit: Emit | None, mask: Masker, cancel_scope: CancelScope) -> None:
        self.budget = MAX_LIVE_BYTES if emit else 0
        self.offsets = {"stdout": 0, "stderr": 0}
        """The bytes of each stream that have arrived."""
        self._cancel_scope = cancel_scope
        self._emit: Emit = emit or (lambda *_: None)
        self._bytes_left = self._event_bytes_left = self.budget
        self._has_stopped = self._is_slow = False
        self._merged: dict[str, bytearray] = defaultdict(bytearray)
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._held: dict[str, str] = defaultdict(str)
        self._masked: dict[str, MaskedStream] = defaultdict(partial(MaskedStream, mask))

    def __enter__(self) -> "LiveOutputEmitter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def on_message(self, message: dict[str, Any], channel: "Channel | None" = None) -> None:
        """Handle a chunk. While more are waiting, merge them, since masking each can be slow under load."""
        if message.get("kind") == "attached":
            # The job may have been stopped meanwhile, which must not cut off the output that it left.
            self._cancel_scope = CancelScope.shielded(self._cancel_scope.root_session)
            return
        if message.get("kind") == "output_ended" and self._bytes_left <= 0:
            self.flush()
            self._bytes_left = -1
            self._stop()
            return
        chunk = parse_as(OutputChunk, message)
        self._bytes_left -= len(chunk.data)
        self.offsets[chunk.stream] += len(chunk.data)
        if self._bytes_left < 0:
            raise ProtocolError
        # Keep stdout and stderr in order, unless the extra flushes would put the worker further behind.
        if chunk.stream not in self._merged and not self._is_slow:
            self.flush()
        merged = self._merged[chunk.stream]
        merged += chunk.data
        if channel is None or channel.inbox.ready.empty() or len(merged) >= _MAX_MERGED_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._merged:
            began = time.monotonic()
            for stream in list(self._merged):
                self._emit_text(stream, bytes(self._merged.pop(stream)), final=False)
            self._is_slow = time.monotonic() - began > _SLOW_FLUSH_SECONDS

    def finish(self) -> None:
        """Emit whatever was held back, once the job has ended."""
        self.flush()
        if self._bytes_left >= 0:
            for stream in self._decoders:
                self._emit_text(stream, b"", final=True)

    def _emit_text(self, stream: str, data: bytes, *, final: bool) -> None:
        if self._has_stopped:
            return
        text = self._held[stream] + self._decoders[stream].decode(data, final)
        unfinished = None if final else _OPEN_ESCAPE.search(text, max(0, len(text) - _MAX_ESCAPE_CHARS))
        ready = unfinished.start() if unfinished else len(text)
        self._held[stream] = text[ready:]
        try:
            for masked in self._masked[stream].take(
                _ESCAPE.sub("", text[:ready]), self._cancel_scope, is_last=final
            ):
                encoded = masked.encode()
                if shown := encoded[: self._event_bytes_left].decode(errors="ignore"):
                    self._emit("output", {"text": shown, "stream": stream})
                self._event_bytes_left -= len(encoded)
                if self._event_bytes_left < 0:
                    self._stop()
                    return
        except CallFailedError:  # live output must neither delay a cancel nor fail the call
            self._stop("here")

    def _stop(self, where: str = f"after {MAX_LIVE_BYTES >> 20} MiB") -> None:
        if not self._has_stopped:
            self._has_stopped = True
            text = f"Live output stops {where}. The result will have the last of it."
            self._emit("progress", {"message": text})


def stopped_exit_code(error: CallFailedError) -> int:
    """Return the exit code that a shell would report: that of `timeout`, or that of Ctrl-C."""
    return 124 if error.code == "timeout" else 130
