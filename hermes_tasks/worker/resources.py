"""What a worker takes from the operating system, and gives back."""

import ctypes
import platform
import resource
from contextlib import suppress

DESCRIPTORS = 65_536
_MAPPED_BYTES = 96 * 1024
"""Larger blocks are mapped. In the heap, the holes that they leave would be split and never used again."""
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def raise_descriptor_limit() -> None:
    """Each environment takes some, and the usual soft limit is below what one profile may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def use_single_heap() -> None:
    """glibc would give threads heaps of their own, whose unused parts add up over the calls that they run."""
    if _glibc is not None:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)  # or it keeps freed blocks of up to 32 MiB


def release_free_memory() -> None:
    if _glibc is not None:
        _glibc.malloc_trim(0)
