"""Makes new content match the file that it replaces: the same encoding, BOM and line endings."""

import codecs
import re

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.contents import MAX_EDIT_BYTES, LoadedFile

SAMPLE_BYTES = 64 * 1024
# UTF-32 comes first, because one of its BOMs starts with one of UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BARE_LINE_FEED = re.compile(r"(?<!\r)\n")


def sample_bytes(content: str) -> int:
    """Return how much of the old file to load.

    A sample is normally enough. If the content has mixed line endings or U+FFFD, the cause could be anywhere
    in the old file.
    """
    has_mixed_endings = "\r\n" in content and _BARE_LINE_FEED.search(content)
    return MAX_EDIT_BYTES if has_mixed_endings or "\ufffd" in content else SAMPLE_BYTES


def encode_like(old: LoadedFile, content: str, notices: list[str]) -> tuple[str, str]:
    """Return the text to write, with any BOM, and the encoding to write it in."""
    bom, encoding = next((it for it in _ENCODINGS.items() if old.data.startswith(it[0])), (b"", "utf-8"))
    if old.encoding is None and not bom:
        return content, encoding
    try:
        sample = codecs.getincrementaldecoder(encoding)().decode(old.data, final=len(old.data) == old.size)
    except UnicodeDecodeError:
        if "\ufffd" in content:
            message = (
                f"Nothing was written: {old.path} is not UTF-8, and each \ufffd in the content would replace "
                "one of its characters. Use patch, or convert the file with iconv and read it again."
            )
            raise CallFailedError("tool_failed", message, value={"resolved_path": old.target}) from None
        sample = old.data.decode("latin-1")
        if encoding != "utf-8":
            bom, encoding = b"", "utf-8"
        notices.append(f"{old.path} was not UTF-8, and now it is.")
    if encoding != "utf-8":
        notices.append(f"{old.path} was written in {encoding.upper()}, as it was before.")
    crlf, ends = sample.count("\r\n"), sample.count("\n")
    # Convert to CRLF if the old file mostly used it, unless that file was mixed and the content has CRLFs of
    # its own.
    if crlf * 2 > ends and (crlf == ends or "\r\n" not in content):
        content = content.replace("\r\n", "\n").replace("\n", "\r\n")
    if bom:
        content = "\ufeff" + content.removeprefix("\ufeff")
    return content, encoding
