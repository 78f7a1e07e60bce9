"""The files of an edit as data: what was loaded, what is to be written, and their encodings and masks."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.masking.masker import Masker, UnknownMaskError, contains_mask
from hermes_tasks.model.result import CallFailedError, Message

MAX_EDIT_BYTES = 32 * 1024 * 1024
WHOLE_FILE = None
Step = dict[str, Any]


class LoadedFile(Message):
    path: str
    target: str
    """Where `path` leads, if it is a symbolic link."""
    stamp: list[int] | None
    """None if there is no such file."""
    size: int = 0
    length: int = 0
    """How much of it was loaded."""
    data: bytes = b""
    """Empty until `LoadedFiles.with_data` fills it in."""
    encoding: Literal["utf-8", "utf-16-le", "utf-16-be"] | None = "utf-8"
    """None if the file is binary."""


class LoadedFiles(NamedTuple):
    files: dict[str, LoadedFile]
    contents: Payload
    """The data of all the files, joined."""

    def with_data(self) -> dict[str, LoadedFile]:
        """Returns the files with their data in memory."""
        opened, start = {}, 0
        for name, file in self.files.items():
            opened[name] = file.model_copy(update={"data": self.contents.read(start, file.length)})
            start += file.length
        return opened


class EditPlan(NamedTuple):
    """All that an edit will do and say, worked out before any file is touched."""

    steps: list[Step]
    contents: Payload
    """The data of all the writes, joined."""
    notices: list[str]
    value: dict[str, Any]
    written: dict[str, range]
    """The files whose syntax is to be checked, each with its place in `contents`."""


def build_plan(
    writes: dict[str, bytes],
    notices: list[str],
    value: dict[str, Any],
    checked: Iterable[tuple[str, str]] = (),
    renames: Sequence[Step] = (),
) -> EditPlan:
    """`checked` has the name of each file to check, and its key in `writes`."""
    steps, places, start = list(renames), {}, 0
    for path, data in writes.items():
        steps.append({"action": "write", "path": path, "length": len(data)})
        places[path] = range(start, start + len(data))
        start += len(data)
    written = {name: places[path] for name, path in checked}
    return EditPlan(steps, Payload(b"".join(writes.values())), notices, value, written)


def decode_file(file: LoadedFile, name: str, notices: list[str]) -> str:
    """Text from which `encode_text` gives back every byte, whatever the file's encoding."""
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
    """Returns new content for a file, with the secrets of its old content in place of their masks."""
    if not contains_mask(content):
        return content
    encoding = (old and old.encoding) or "utf-8"
    # Bytes that are not UTF-8 stay as they are, so that no secret is written back with U+FFFD in it.
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    return unmask(mask, content, old.data.decode(encoding, errors) if old else "")


def unmask(mask: Masker, text: str, original: str) -> str:
    """Puts back the secrets that `text` quotes as masks. `original` is the file's current content.

    Any other mask fails the call, so that it is never written in a secret's place.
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
