"""What the file tools share: loading files for an edit, committing it, and handling their masks."""

import io
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from hermes_tasks.environments.invocation import Invocation
from hermes_tasks.environments.link import Channel, Frame
from hermes_tasks.environments.replies import Packed
from hermes_tasks.model.masking import holds_a_mask
from hermes_tasks.model.result import CallFailedError, Message

MAX_EDIT_BYTES = 32 * 1024 * 1024
WHOLE = None
_PIECE_BYTES = 128 * 1024
_SECONDS_BETWEEN_CHECKS = 0.02
Step = dict[str, Any]
KeyBlocks = list[tuple[int, Packed]]
"""Parts of a file that may be private keys, each as its first line's number and its lines."""


class File(Message):
    path: str
    target: str
    """Where `path` leads, if it is a symbolic link."""
    stamp: list[int] | None
    """None if there is no such file."""
    size: int = 0
    length: int = 0
    data: Packed = b""
    encoding: Literal["utf-8", "utf-16-le", "utf-16-be"] | None = "utf-8"
    """None if the file is binary."""


class _Loaded(Message):
    files: list[File]
    data: Packed


class Committed(Message):
    dirs_created: bool
    had_changed: bool
    """Whether a file had changed since this session last read or wrote it."""


@contextmanager
def editing(call: Invocation) -> Iterator[None]:
    """Waits for the session's other edits, for as long as the call may."""
    lock = call.environment().editing
    while not lock.acquire(timeout=_SECONDS_BETWEEN_CHECKS):
        call.cancellation.check()
    try:
        yield
    finally:
        lock.release()


def load(call: Invocation, wanted: dict[str, int | None]) -> dict[str, File]:
    """`wanted` has, for each path, the most bytes to fetch or `WHOLE`."""
    request = {"paths": list(wanted.items()), "limit": MAX_EDIT_BYTES, "fence": call.fence}
    data = io.BytesIO()

    def take(message: Frame, channel: Channel) -> None:
        data.write(a2b_base64(message["data"]))
        channel.send({"op": "reply"})

    loaded = call.request("load", request, _Loaded, listener=take)
    data.write(loaded.data)
    data.seek(0)
    files = [it.model_copy(update={"data": data.read(it.length)}) for it in loaded.files]
    return dict(zip(wanted, files, strict=True))


def commit(
    call: Invocation, steps: list[Step], unchanged: Iterable[File], *, overwrites: bool = False
) -> Committed:
    """`overwrites` says that the session gave the whole content, and so knows all that the file now holds."""
    stamps = {file.path: file.stamp for file in unchanged}
    data = b"".join(step.pop("data", b"") for step in steps)
    pieces = (
        b2a_base64(data[at : at + _PIECE_BYTES], newline=False).decode()
        for at in range(0, len(data), _PIECE_BYTES)
    )

    def send_the_rest(_: Frame, channel: Channel) -> None:
        for piece in pieces:
            channel.send({"op": "reply", "data": piece})

    request = {"steps": steps, "stamps": stamps, "overwrites": overwrites, "data": next(pieces, "")}
    return call.request("commit", request, Committed, listener=send_the_rest)


def writing(path: str, data: bytes) -> Step:
    return {"action": "write", "path": path, "length": len(data), "data": data}


def as_text(file: File, name: str, notices: list[str]) -> str:
    """Text from which `as_bytes` gives back every byte, whatever the file's encoding."""
    if file.encoding is None:
        message = f"{name} is binary, or text in UTF-16 without a BOM, so it cannot be patched."
        raise CallFailedError("tool_failed", message)
    try:
        return file.data.decode(file.encoding)
    except UnicodeDecodeError as error:
        if file.encoding != "utf-8":
            message = f"{name} starts as UTF-16 but is not valid at byte {error.start:,}. Use the terminal."
            raise CallFailedError("tool_failed", message) from None
        notices.append(
            f"{name} is not UTF-8, and patch does not convert: new text that is not ASCII goes in as UTF-8, "
            "and in an encoding such as Shift-JIS a match can be half of a character. Check the diff."
        )
        return file.data.decode(errors="surrogateescape")


def unmasked(call: Invocation, content: str, old: File | None) -> str:
    """Returns new content for a file, with the secrets of its old content in place of their masks."""
    if not holds_a_mask(content):
        return content
    encoding = (old and old.encoding) or "utf-8"
    # Bytes that are not UTF-8 stay as they are, so that no secret is written back with U+FFFD in it.
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    return call.unmask(content, old.data.decode(encoding, errors) if old else "")


def masked_key_lines(call: Invocation, blocks: KeyBlocks) -> dict[int, str]:
    """Returns the lines that masking changes, by number. By itself, a key's line is not recognised."""
    changed: dict[int, str] = {}
    for first, data in blocks:
        text = data.decode(errors="replace")
        pairs = enumerate(zip(text.split("\n"), call.mask(text).split("\n"), strict=True), first)
        changed |= {number: masked for number, (line, masked) in pairs if masked != line}
    return changed


def as_bytes(text: str, encoding: str | None) -> bytes:
    return text.encode(encoding or "utf-8", "surrogateescape")
