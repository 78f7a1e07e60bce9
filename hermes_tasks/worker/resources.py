"""Raises the worker process's limit on file descriptors."""

import resource
from contextlib import suppress

WANTED_DESCRIPTORS = 65_536


def raise_descriptor_limit() -> None:
    """Raise the limit on open files. The usual one is too low for the environments of even one profile."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
