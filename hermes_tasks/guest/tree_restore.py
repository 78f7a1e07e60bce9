"""Restores a tree in two phases: it stages everything that the worker sends, and then commits.

The staging folder is in the tree's root, so the commit (`tree_commit.py`) only has to rename. It holds each
new entry, with all that is inside it, under the number of its step, and a journal of the steps.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ..protocol import trees
from ..protocol.folders import remove_tree
from ..protocol.trees import EXTENT_HEADER, read_exactly
from .file_ranges import write_range
from .folder_stack import WRITE, FolderStack
from .helper_process import StreamClosedError
from .requests import RequestError
from .tree_commit import Commit, Step
from .tree_entries import NEW_FILE, set_attributes
from .tree_scan import Lister, TreeRoot, try_to_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

CLOCK_TICK = 0.011


def restore(root: TreeRoot, source: IO[bytes], sink: IO[bytes]) -> dict[str, Any]:
    """Apply the steps from `source`, and send the new listing. Change nothing if `source` ends early."""
    try:
        os.makedirs(root.path, exist_ok=True)
        with FolderStack(root.path, WRITE) as top:
            _stage_and_commit(root, top, source)
    except (EOFError, StreamClosedError):
        return {"is_committed": False}
    except OSError as error:
        raise RequestError(f"Nothing was restored: {error.strerror}.") from None
    # After this long, any change gives a restored file another stamp than the one that is listed.
    settled_at = time.monotonic() + CLOCK_TICK
    with suppress(OSError, StreamClosedError):
        Lister(root, sink).run()
    time.sleep(max(0.0, settled_at - time.monotonic()))
    return {"is_committed": True}


def _stage_and_commit(root: TreeRoot, top: FolderStack, source: IO[bytes]) -> None:
    path = os.path.join(root.path, b".hermes-%s.restore" % os.urandom(6).hex().encode())
    os.mkdir(path, 0o700)
    is_committed = False
    try:
        with FolderStack(path, WRITE) as staging:
            try_to_lock(staging.fd)
            with open(
                os.open("journal", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=staging.fd), "r+b"
            ) as journal:
                _stage(root, source, staging, journal)
                Commit(root, staging.fd, journal).run()
                is_committed = True
    finally:
        with suppress(OSError):
            remove_tree(os.fsdecode(path))
            if not is_committed:
                os.utime(top.fd, ns=(top.root_status.st_atime_ns, top.root_status.st_mtime_ns))


def _stage(root: TreeRoot, source: IO[bytes], staging: FolderStack, journal: IO[bytes]) -> None:
    """Create each new entry in `staging`, and write the steps that the commit needs to `journal`."""
    number = top_depth = 0
    while (step := Step.read(source)) is not None:
        if step.action not in (trees.ADD, trees.LINK):
            staging.leave_to(0)
        else:
            staging.leave_to(max(0, step.depth - top_depth))
            is_inside_new = staging.depth > 0
            if not is_inside_new:
                top_depth = step.depth
            if step.action == trees.ADD:
                _create(root, source, staging, step.name if is_inside_new else b"new-%d" % number, step)
                if is_inside_new and step.kind != trees.FOLDER:
                    continue
        journal.write(step.encode())
        number += 1
    staging.leave_to(0)
    journal.write(trees.COMMIT)
    journal.flush()


def _create(root: TreeRoot, source: IO[bytes], staging: FolderStack, name: bytes, step: Step) -> None:
    """Create an entry. A folder gets its attributes at the commit, when nothing more is added to it."""
    folder = staging.fd
    if step.kind == trees.FILE:
        fd = os.open(name, NEW_FILE, 0o600, dir_fd=folder)
        try:
            _write_content(fd, source, step.size)
            set_attributes(root, fd, None, step.new)
        finally:
            os.close(fd)
    elif step.kind == trees.FOLDER:
        os.mkdir(name, 0o700, dir_fd=folder)
        staging.enter(name)
    elif step.kind == trees.SYMLINK:
        os.symlink(step.target, name, dir_fd=folder)
        set_attributes(root, name, folder, step.new, is_symlink=True)
    else:
        os.mkfifo(name, 0o600, dir_fd=folder)
        set_attributes(root, name, folder, step.new)


def _write_content(fd: int, source: IO[bytes], size: int) -> None:
    end = 0
    while read_exactly(source, 1) == trees.EXTENT:
        offset, length = EXTENT_HEADER.unpack(read_exactly(source, EXTENT_HEADER.size))
        write_range(fd, offset, read_exactly(source, length))
        end = offset + length
    if end != size:
        os.ftruncate(fd, size)
