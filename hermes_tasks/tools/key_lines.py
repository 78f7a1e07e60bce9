"""Masks the lines of a private key when only part of its file is shown.

A line from the middle of a key cannot be recognised alone, so the guest also sends the whole key block.
"""

from hermes_tasks.environments.replies import Base64Bytes
from hermes_tasks.masking.masker import Masker

KeyBlocks = list[tuple[int, Base64Bytes]]
"""The parts of a file that may be private keys, each as its first line number and its text."""


def masked_key_lines(mask: Masker, blocks: KeyBlocks) -> dict[int, str]:
    """Return the masked form of each line that masking changes, by line number."""
    changed: dict[int, str] = {}
    for first, data in blocks:
        text = data.decode(errors="replace")
        pairs = enumerate(zip(text.split("\n"), mask(text).split("\n"), strict=True), first)
        changed |= {number: masked for number, (line, masked) in pairs if masked != line}
    return changed
