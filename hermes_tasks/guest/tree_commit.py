"""The commit of a restore: it checks that the tree is as it was scanned, and renames what was staged into it.

What is removed moves to the staging folder. After an error, the journal therefore has all that is needed to
put it back, and putting it back takes no space.
"""

from __future__ import annotations

import errno
import os
import signal
import stat
from contextlib import closing
from functools import partial

from ..protocol import trees
from ..protocol.trees import SEPARATOR, STATUS, TARGET_SIZE, read_exactly
from .folder_stack import READ, WRITE, FolderStack
from .requests import RequestError
from .tree_entries import UNSUPPORTED, copy, get_attributes, move, remove, set_attributes
from .tree_scan import TreeRoot, get_stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any, Generator

    from .tree_entries import Attributes

_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR)


class Step:
    """One step of a restore, without a file's content. `protocol/trees.py` lists the actions."""

    __slots__ = ("_parts", "action", "depth", "kind", "name", "new", "old", "size", "stamp", "target")

    def __init__(self, action: bytes, source: IO[bytes]) -> None:
        header = read_exactly(source, STATUS.size)
        fields = STATUS.unpack(header)
        self.action = action
        self.kind: bytes = fields[0]
        self.depth: int = fields[2]
        self.name = read_exactly(source, fields[3])
        self.size: int = fields[7]
        self.stamp = fields[7:]
        self.old = self.new = _parse_attributes(fields)
        self.target = b""
        """What a symlink points to, or the path of the file that a hard link shares."""
        self._parts = [action, header, self.name]
        if not trees.is_valid_name(self.name):
            raise RequestError("Nothing was restored, because the tree has an invalid name.")
        if action in (trees.ENTER, trees.UPDATE):
            self._parts.append(read_exactly(source, STATUS.size))
            self.new = _parse_attributes(STATUS.unpack(self._parts[-1]))
        elif action == trees.LINK or (action == trees.ADD and self.kind == trees.SYMLINK):
            size = read_exactly(source, TARGET_SIZE.size)
            self.target = read_exactly(source, *TARGET_SIZE.unpack(size))
            self._parts += (size, self.target)

    @classmethod
    def read(cls, source: IO[bytes]) -> Step | None:
        """Return the next step, or None at `COMMIT`."""
        action = read_exactly(source, 1)
        return None if action == trees.COMMIT else cls(action, source)

    def encode(self) -> bytes:
        return b"".join(self._parts)


class Commit:
    """Applies the steps in `journal` to a tree: all of them, or none."""

    def __init__(self, root: TreeRoot, staging: int, journal: IO[bytes]) -> None:
        self._root = root
        self._staging = staging
        self._journal = journal
        self._names: list[bytes] = []
        """The path of the current step."""
        self._applied = 0
        """The number of steps that may have changed something."""

    def run(self) -> None:
        # A guest that exits stops its helper with a signal, which has to wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        try:
            self._commit()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _commit(self) -> None:
        try:
            self._check()
            self._apply()
        except BaseException as error:
            path = trees.show_path(SEPARATOR.join(self._names))
            is_undone = self._undo()
            if not isinstance(error, OSError):
                raise
            if not is_undone:
                message = f"The restore failed at {path} ({error.strerror}), and could not be undone fully."
                raise RequestError(message) from None
            if error.errno in _CHANGED:
                raise RequestError("A file has changed.", changed_path=path) from None
            raise RequestError(f"Nothing was restored: {error.strerror}: {path}") from None

    def _replay(
        self, access: int, count: int | None = None
    ) -> Generator[tuple[int, Step, FolderStack], None, None]:
        """Yield the first `count` steps, each from its folder. Skip those in folders not entered."""
        self._journal.seek(0)
        number = 0
        with FolderStack(self._root.path, access) as stack:
            while number != count and (step := Step.read(self._journal)) is not None:
                stack.leave_to(step.depth)
                if stack.depth == step.depth:
                    self._names[step.depth :] = [step.name]
                    yield number, step, stack
                number += 1
            stack.leave_to(0)

    def _check(self) -> None:
        """Raise an error in `_CHANGED` unless all that the steps touch is as it was scanned."""
        removed = None
        steps = self._replay(READ)
        with closing(steps):
            for _, step, stack in steps:
                if step.action in (trees.ADD, trees.LINK):
                    if removed != (step.depth, step.name):
                        _check_absent(step.name, stack.fd)
                    removed = None
                    continue
                if step.action != trees.CHECK:
                    removed = (step.depth, step.name) if step.action == trees.REMOVE else None
                if step.kind == trees.FOLDER:
                    # Its modification time shows a new entry. Its change time is changed by unlocking it.
                    mtime = get_stamp(stack.enter(step.name))[1]
                    is_same = step.action == trees.ENTER or mtime == step.stamp[1]
                else:
                    is_same = get_stamp(os.lstat(step.name, dir_fd=stack.fd))[1:] == step.stamp[1:]
                if not is_same:
                    raise OSError(errno.EEXIST, "It has changed")

    def _apply(self) -> None:
        new_depth: int | None = None  # of the new folder that the steps are in
        steps = self._replay(WRITE)
        with closing(steps):
            for number, step, stack in steps:
                if new_depth is not None and step.depth <= new_depth:
                    new_depth = None
                if new_depth is None:
                    self._apply_step(number, step, stack.fd)
                    if step.action == trees.ADD:
                        new_depth = step.depth
                elif step.action == trees.LINK:
                    self._link(step, step.name, stack.fd)
                if step.kind == trees.FOLDER and step.action in (trees.ENTER, trees.ADD):
                    stack.enter(step.name, partial(self._set_folder_attributes, step.new))

    def _apply_step(self, number: int, step: Step, folder: int) -> None:
        if step.action in (trees.REMOVE, trees.UPDATE):
            # A large commit takes a while. By now, it may itself have changed the entry's change time.
            if get_stamp(os.lstat(step.name, dir_fd=folder))[1] != step.stamp[1]:
                raise OSError(errno.EEXIST, "It has changed")
        elif step.action in (trees.ADD, trees.LINK):
            if step.action == trees.LINK:
                self._link(step, b"new-%d" % number, self._staging)
            _check_absent(step.name, folder)
            move(self._root, b"new-%d" % number, self._staging, step.name, folder)
        self._applied = number + 1
        if step.action == trees.REMOVE:
            move(self._root, step.name, folder, b"old-%d" % number, self._staging)
        elif step.action == trees.UPDATE:
            set_attributes(self._root, step.name, folder, step.new, step.old)

    def _link(self, step: Step, name: bytes, folder: int) -> None:
        """Create a hard link to an earlier file of the tree, or a copy if the file system has no links."""
        *parents, source = step.target.split(SEPARATOR)
        if not all(map(trees.is_valid_name, (*parents, source))):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        with FolderStack(self._root.path, READ) as stack:
            for parent in parents:
                stack.enter(parent)
            status = os.lstat(source, dir_fd=stack.fd)
            if not stat.S_ISREG(status.st_mode) or status.st_size != step.size:
                raise OSError(errno.EEXIST, "It has changed")
            try:
                os.link(source, name, src_dir_fd=stack.fd, dst_dir_fd=folder, follow_symlinks=False)
            except OSError as error:
                if error.errno not in (*UNSUPPORTED, errno.EMLINK, errno.EXDEV):
                    raise
                copy(self._root, source, stack.fd, name, folder)

    def _set_folder_attributes(self, attributes: Attributes, fd: int) -> None:
        set_attributes(self._root, fd, None, attributes, get_attributes(os.fstat(fd)))

    def _undo(self) -> bool:
        """Take out what was added, and then put back what was there. Return whether all of that worked."""
        is_undone = True
        for actions in ((trees.ADD, trees.LINK), (trees.REMOVE, trees.UPDATE)) if self._applied else ():
            try:
                for number, step, stack in self._replay(WRITE, self._applied):
                    try:
                        if step.action == trees.ENTER:
                            stack.enter(step.name, partial(self._set_folder_attributes, step.old))
                        elif step.action in actions:
                            self._undo_step(number, step, stack.fd)
                    except OSError:
                        is_undone = False
            except OSError:
                is_undone = False
        return is_undone

    def _undo_step(self, number: int, step: Step, folder: int) -> None:
        if step.action == trees.UPDATE:
            now = get_attributes(os.lstat(step.name, dir_fd=folder))
            set_attributes(self._root, step.name, folder, step.old, now)
        elif step.action != trees.REMOVE:
            remove(step.name, folder)
        elif _exists(b"old-%d" % number, self._staging):
            _check_absent(step.name, folder)
            move(self._root, b"old-%d" % number, self._staging, step.name, folder)


def _parse_attributes(fields: tuple[Any, ...]) -> Attributes:
    return fields[4], fields[5], fields[6], fields[8]


def _exists(name: bytes, folder: int) -> bool:
    try:
        os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return False
    return True


def _check_absent(name: bytes, folder: int) -> None:
    if _exists(name, folder):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
