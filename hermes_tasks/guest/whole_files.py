"""Reads and replaces one file's content for `read_bytes` and `write_bytes`, with the errors of `open`."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import contextmanager

from ..protocol.archive import ArchiveError, build_os_error, build_too_large_error
from ..protocol.packing import READ_FLAGS, ContentPacker
from ..protocol.placement import names_folder
from .mounted_uploads import MountAwareUnpacker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator


@contextmanager
def pack_content(path: str, max_bytes: int) -> Iterator[ContentPacker]:
    """Yield a packer that reads a file to its end. Fail at once if the file has over `max_bytes` already."""
    _check_regular(path, os.stat(path))  # merely opening a device can have an effect
    fd = os.open(path, READ_FLAGS)
    try:
        info = os.fstat(fd)
        _check_regular(path, info)
        if info.st_size > max_bytes:
            raise build_too_large_error(max_bytes)
        yield ContentPacker(lambda size: os.read(fd, size), info.st_size)
    finally:
        os.close(fd)


class ContentWriter(MountAwareUnpacker):
    """Replaces the content of the file that a path leads to, if that file may be written."""

    def __init__(self, path: str) -> None:
        _check_writable(path)
        super().__init__(os.path.realpath(path), is_trusted=True)

    def commit(self) -> None:
        _check_writable(self.target)  # a long write leaves time for a change
        super().commit()

    def _find_fixed_paths(self) -> set[str]:
        paths = super()._find_fixed_paths()
        if os.path.isfile(self.target) and not os.access(os.path.dirname(self.target), os.W_OK):
            paths.add(self.target)
        return paths


def _check_writable(path: str) -> None:
    if names_folder(path):
        raise build_os_error(errno.EISDIR, path)
    try:
        info = os.stat(path)
    except FileNotFoundError:
        return
    _check_regular(path, info)
    # The mode is checked too, so that a read-only file is the same on backends that run as root.
    if not (info.st_mode & 0o222 and os.access(path, os.W_OK)):
        is_on_read_only_mount = os.statvfs(path).f_flag & os.ST_RDONLY
        raise build_os_error(errno.EROFS if is_on_read_only_mount else errno.EACCES, path)


def _check_regular(path: str, info: os.stat_result) -> None:
    if stat.S_ISDIR(info.st_mode):
        raise build_os_error(errno.EISDIR, path)
    if not stat.S_ISREG(info.st_mode):
        raise ArchiveError(f"{path} is a pipe, a socket or a device.", errno.EINVAL)
