"""Tunes the worker process's use of file descriptors and memory."""

import ctypes
import platform
import resource
from contextlib import suppress

WANTED_DESCRIPTORS = 65_536
_MMAP_THRESHOLD_BYTES = 96 * 1024
"""Larger blocks get their own mapping. In the heap, the holes that they leave would fragment it."""
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def raise_descriptor_limit() -> None:
    """Raise the limit on open files. The usual one is too low for the environments of even one profile."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def use_single_heap() -> None:
    """Make glibc use one malloc arena. With an arena for each thread, their unused memory adds up."""
    if _glibc is not None:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)  # by default it grows to 32 MiB


def release_free_memory() -> None:
    """Return the heap's free memory to the operating system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
