"""A bucket in a folder, on a local disk or on a mount that several machines share."""

import errno
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from hermes_tasks.snapshots.bucket import Bucket, ObjectInfo, check_key, check_prefix, get_timeout
from hermes_tasks.snapshots.deadlines import DeadlineRunner
from hermes_tasks.snapshots.errors import (
    BadLocationError,
    MissingObjectError,
    StoreFullError,
    StoreUnavailableError,
)

TEMPORARY_FOLDER = ".tmp"
LEFTOVER_AGE = 6 * 3600
LISTING_PAGE = 1000
MAX_ATTEMPTS = 20
_BAD_PATH = {errno.ENOTDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP}
_NO_HARD_LINKS = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EACCES, errno.EXDEV}

T = TypeVar("T")


class FolderBucket(Bucket):
    """Keeps each object in a file that only this user can read.

    `marker` is the key of an object that always exists. If it does not, the folder is taken for the mount
    point of a missing mount: it is then down instead of empty, and only the marker can be created in it.
    """

    def __init__(self, path: str | os.PathLike[str], marker: str | None = None) -> None:
        self.path = Path(path)
        self._marker = marker
        self._runner = DeadlineRunner()

    def create(self, key: str, data: bytes) -> bool:
        return self._run(partial(self._create, check_key(key), data), len(data))

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        return self._run(partial(self._read, check_key(key), start, length), length or 0)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._run_in_pages(self._walk(check_prefix(prefix)))

    def list_folders(self, prefix: str) -> Iterator[str]:
        return self._run_in_pages(it.name for it in self._scan(check_prefix(prefix)) if it.is_dir())

    def delete(self, key: str) -> None:
        self._run(partial(self._delete, check_key(key)))

    def remove_leftovers(self) -> None:
        self._run(self._remove_leftovers)

    def _run(self, function: Callable[[], T], size: int = 0) -> T:
        try:
            return self._runner.run(function, get_timeout(size))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFullError from error
            kind = BadLocationError if error.errno in _BAD_PATH else StoreUnavailableError
            raise kind(f"The store cannot be used ({error.strerror})") from error

    def _run_in_pages(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            page = self._run(lambda: tuple(islice(items, LISTING_PAGE)))
            yield from page
            if len(page) < LISTING_PAGE:
                return

    def _check_mounted(self, key: str = "") -> None:
        if self._marker not in (None, key) and not (self.path / str(self._marker)).exists():
            raise StoreUnavailableError("The store's folder is empty or missing")

    def _create(self, key: str, data: bytes) -> bool:
        self._check_mounted(key)
        target, temporary = self.path / key, self.path / TEMPORARY_FOLDER / secrets.token_hex(16)
        if not self.path.parent.exists():  # a misspelled path or a missing mount must not become a store
            raise BadLocationError("The folder above the store does not exist")
        if self._marker in (None, key):
            self.path.mkdir(0o700, exist_ok=True)
        _make_folders(temporary.parent, self.path)
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            is_new = _publish(temporary, target, key)
            # An object that another writer has just created must be durable too.
            with suppress(FileNotFoundError):  # it has been deleted already
                for folder in Path(key).parents:
                    _sync_folder(self.path / folder)
            return is_new
        finally:
            with suppress(OSError):
                temporary.unlink()

    def _read(self, key: str, start: int, length: int | None) -> bytes:
        try:
            with open(self.path / key, "rb") as file:
                file.seek(start)
                return file.read(length)
        except FileNotFoundError:
            self._check_mounted(key)
            raise MissingObjectError(key) from None

    def _scan(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(self.path / prefix) as entries:
                yield from (entry for entry in entries if not entry.name.startswith("."))
        except FileNotFoundError:
            self._check_mounted()

    def _walk(self, prefix: str) -> Iterator[ObjectInfo]:
        for entry in self._scan(prefix):
            key = f"{prefix}/{entry.name}" if prefix else entry.name
            if entry.is_dir():
                yield from self._walk(key)
                continue
            try:
                info = entry.stat()
            except FileNotFoundError:
                continue
            yield ObjectInfo(key, info.st_size, info.st_mtime)

    def _delete(self, key: str) -> None:
        try:
            (self.path / key).unlink()
        except FileNotFoundError:
            self._check_mounted(key)
        # As in S3, a folder goes with its last object.
        with suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self.path / folder).rmdir()

    def _remove_leftovers(self) -> None:
        for entry in self._scan(TEMPORARY_FOLDER):
            with suppress(FileNotFoundError):
                if entry.stat().st_mtime < time.time() - LEFTOVER_AGE:
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)


def _make_folders(path: Path, root: Path) -> None:
    """Create a folder and its parents below `root`. `Path.mkdir` would not make the parents private."""
    if path == root:  # if it has just gone, nothing may be written in its place
        root.stat()
        return
    try:
        path.mkdir(0o700)
    except FileNotFoundError:
        _make_folders(path.parent, root)
        _make_folders(path, root)
    except FileExistsError:
        pass


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (
            errno.EINVAL,
            errno.EOPNOTSUPP,
            errno.ENOSYS,
        ):  # as on SMB and some FUSE mounts
            raise
    finally:
        os.close(descriptor)


def _publish(temporary: Path, target: Path, key: str) -> bool:
    """Give a finished file its name, and return False if the name is taken."""
    for _ in range(MAX_ATTEMPTS):
        _make_folders(target.parent, temporary.parents[1])
        try:
            os.link(temporary, target)
            return True
        except FileExistsError:
            # NFS reports this error if it has had to repeat a request that succeeded.
            return temporary.stat().st_nlink > 1
        except FileNotFoundError:  # a deletion has removed the empty folder
            continue
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            claim = temporary.with_name(hashlib.sha256(key.encode()).hexdigest())
            return _publish_by_renaming(temporary, target, claim)
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))


def _publish_by_renaming(temporary: Path, target: Path, claim: Path) -> bool:
    """Do the same without hard links.

    Renaming a file would replace the target, but renaming a folder fails if the target has entries. So a
    writer first moves its file into the key's `claim` folder in that way, and only the file in there may be
    renamed to the target. Any writer may take that second step, so one that crashes blocks nobody.
    """
    own_folder = temporary.with_suffix(".folder")
    own_folder.mkdir(0o700)
    try:
        temporary.rename(own_folder / temporary.name)
        for _ in range(MAX_ATTEMPTS):
            try:
                own_folder.rename(claim)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EACCES):
                    raise
                _complete_claim(claim, target)
                if target.exists():
                    return False
                continue
            _complete_claim(claim, target)
            try:
                (claim / temporary.name).unlink()
            except FileNotFoundError:
                return target.exists()
            if target.exists():
                return False
            break
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
    finally:
        shutil.rmtree(own_folder, ignore_errors=True)
        with suppress(OSError):
            claim.rmdir()


def _complete_claim(claim: Path, target: Path) -> None:
    """Rename the file in a claim folder to the target, unless that exists."""
    with suppress(FileNotFoundError):
        # The order matters: a file that was listed before the target was found missing claimed it first.
        for name in os.listdir(claim):
            if not target.exists():
                _make_folders(target.parent, claim.parents[1])
                (claim / name).rename(target)
    with suppress(OSError):
        claim.rmdir()
