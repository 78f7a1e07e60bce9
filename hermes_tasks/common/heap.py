"""Tunes glibc's allocator. With another C library it does nothing."""

import ctypes
import platform

WORKER_MMAP_THRESHOLD_BYTES = 96 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def use_single_heap(mmap_threshold: int, trim_threshold: int = 128 * 1024) -> None:
    """Make glibc use one malloc arena. With an arena for each thread, their unused memory adds up.

    Blocks of `mmap_threshold` bytes get their own mapping, since the holes that they leave would fragment
    the heap. Up to `trim_threshold` free bytes stay at the heap's end.
    """
    if _glibc is not None:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)  # by default it grows to 32 MiB
        _glibc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)


def release_free_memory() -> None:
    """Return the heap's free memory to the operating system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
