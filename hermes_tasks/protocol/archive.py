"""What a transfer needs to write and read archives. `archive_format.py` describes the format."""

from .archive_format import CHUNK_BYTES, ArchiveError
from .packing import Packer
from .placement import get_copy_name, resolve_target
from .unpacking import Unpacker

__all__ = ["CHUNK_BYTES", "ArchiveError", "Packer", "Unpacker", "get_copy_name", "resolve_target"]

WINDOW_BYTES = 4 * CHUNK_BYTES
"""A sender pauses when this many of its bytes are unacknowledged."""
