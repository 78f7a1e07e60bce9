"""Masking the lines of private keys in a part of a file."""

from hermes_tasks.environments.replies import Base64Bytes
from hermes_tasks.masking.masker import Masker

KeyBlocks = list[tuple[int, Base64Bytes]]
"""Parts of a file that may be private keys, each as its first line's number and its lines."""


def masked_key_lines(mask: Masker, blocks: KeyBlocks) -> dict[int, str]:
    """Returns the lines that masking changes, by number. By itself, a key's line is not recognised."""
    changed: dict[int, str] = {}
    for first, data in blocks:
        text = data.decode(errors="replace")
        pairs = enumerate(zip(text.split("\n"), mask(text).split("\n"), strict=True), first)
        changed |= {number: masked for number, (line, masked) in pairs if masked != line}
    return changed
