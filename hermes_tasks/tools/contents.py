"""The data of an edit: the files that were loaded, the plan of what to write, and their encoding."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.masking.masker import Masker, UnknownMaskError, contains_mask
from hermes_tasks.model.result import CallFailedError, Message

MAX_EDIT_BYTES = 32 * 1024 * 1024
WHOLE_FILE = None
"""Used in place of a byte count to load all of a file."""
Step = dict[str, Any]
"""One action for the guest to commit: a write, a move or a deletion."""


class LoadedFile(Message):
    """The guest's description of one file that an edit names."""

    path: str
    target: str
    """The path with symbolic links resolved."""
    stamp: list[int] | None
    """Identifies the file's version, so that a concurrent change is noticed. None if there is no such file.
    """
    size: int = 0
    length: int = 0
    """How many bytes were loaded."""
    data: bytes = b""
    """Empty until `LoadedFiles.with_data` fills it in."""
    encoding: Literal["utf-8", "utf-16-le", "utf-16-be"] | None = "utf-8"
    """None if the file is binary."""


class LoadedFiles(NamedTuple):
    """The files of an edit, by the names that the model gave."""

    files: dict[str, LoadedFile]
    contents: Payload
    """The data of all the files, concatenated."""

    def with_data(self) -> dict[str, LoadedFile]:
        """Return the files with their data read into memory."""
        opened, start = {}, 0
        for name, file in self.files.items():
            opened[name] = file.model_copy(update={"data": self.contents.read(start, file.length)})
            start += file.length
        return opened


class EditPlan(NamedTuple):
    """Everything that an edit will write and report, computed before any file is changed."""

    steps: list[Step]
    contents: Payload
    """The data of all the writes, concatenated."""
    notices: list[str]
    value: dict[str, Any]
    """The keys to add to the tool's result."""
    written: dict[str, range]
    """The files whose syntax is to be checked, each with its byte range in `contents`."""


def build_plan(
    writes: dict[str, bytes],
    notices: list[str],
    value: dict[str, Any],
    checked: Iterable[tuple[str, str]] = (),
    renames: Sequence[Step] = (),
) -> EditPlan:
    """Build a plan. `checked` has a display name and a key of `writes` for each file to syntax-check."""
    steps, ranges, start = list(renames), {}, 0
    for path, data in writes.items():
        steps.append({"action": "write", "path": path, "length": len(data)})
        ranges[path] = range(start, start + len(data))
        start += len(data)
    written = {name: ranges[path] for name, path in checked}
    return EditPlan(steps, Payload(b"".join(writes.values())), notices, value, written)


def decode_file(file: LoadedFile, name: str, notices: list[str]) -> str:
    """Decode a file so that `encode_text` restores every byte, even of a file that is not valid UTF-8."""
    if file.encoding is None:
        message = f"{name} is binary, or text in UTF-16 without a BOM, so it cannot be patched."
        raise CallFailedError("tool_failed", message)
    try:
        return file.data.decode(file.encoding)
    except UnicodeDecodeError as error:
        if file.encoding != "utf-8":
            message = f"{name} starts as UTF-16 but is not valid at byte {error.start:,}. Use the terminal."
            raise CallFailedError("tool_failed", message) from None
        notices.append(f"{name} is not UTF-8, and patch does not convert it.")
        return file.data.decode(errors="surrogateescape")


def unmask_content(mask: Masker, content: str, old: LoadedFile | None) -> str:
    """Return a file's new content with each mask replaced by the matching secret from its old content."""
    if not contains_mask(content):
        return content
    encoding = old.encoding if old and old.encoding else "utf-8"
    # Bytes that are not UTF-8 stay as they are, so that no secret is written back with U+FFFD in it.
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    return unmask(mask, content, old.data.decode(encoding, errors) if old else "")


def unmask(mask: Masker, text: str, original: str) -> str:
    """Replace each mask in `text` with the matching secret from `original`, the file's current content.

    Any other mask fails the call, so that a mask is never written in place of a secret.
    """
    try:
        return mask.unmask(text, original)
    except UnknownMaskError as error:
        message = (
            f"Nothing was written: {shorten(str(error), 200)} is the mask of a secret that is not in "
            "this file now. Read the file again and quote the masks that it shows. To bring a secret "
            "from elsewhere, copy it with a command or a program."
        )
        raise CallFailedError("blocked", message, started=False) from None


def encode_text(text: str, encoding: str | None) -> bytes:
    return text.encode(encoding or "utf-8", "surrogateescape")
