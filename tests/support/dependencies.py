"""Reporting that a library no longer behaves as the project assumes."""

from contextlib import contextmanager

import pytest


@contextmanager
def assumed_by(*paths, that="a library behaves as this test expects"):
    """Turn any failure in the block, including a failed import, into one that names the files to adapt."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        files = " and ".join(f"hermes_tasks/{path}" for path in paths)
        raise AssertionError(f"The code in {files} assumes that {that}, but got {error!r}") from error
