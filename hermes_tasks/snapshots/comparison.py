"""Compares a folder's listing with a tree: to list what has changed, or to plan the steps of a restore."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import trees
from hermes_tasks.protocol.trees import BLOCK_BYTES, FILE, FOLDER, SEPARATOR, STAMP, STATUS, show_path
from hermes_tasks.snapshots.listing import Listed
from hermes_tasks.snapshots.manifest import Entry

MAX_CHANGES_BYTES = 32 * 1024 * 1024
"""For the paths in one `TreeChanges`."""
MAX_REPORTED_PATHS = 20
LEFT_OUT = (trees.UNREADABLE, trees.EXCLUDED)
_LAST = Entry(b"\xff" * (trees.MAX_NAME_BYTES + 1), b"", 0, 0, 0, 0, 0, 0, b"", b"", b"")
"""It sorts after every entry."""
_SET_ID_BITS = 0o6000
T = TypeVar("T")


class TreeChanges(NamedTuple):
    """The relative paths that differ from a tree. A folder is added or deleted only if it is empty."""

    added: list[str]
    modified: list[str]
    """Their content, kind, mode, owner or target differs. A different time alone is no change."""
    deleted: list[str]


class TreeChangedError(CallFailedError):
    """A restore would have replaced or deleted something that has changed since it was saved."""

    def __init__(self, path: str) -> None:
        shown = shorten(path).encode(errors="backslashreplace").decode()
        super().__init__("tool_failed", f"Nothing was restored, because {shown} is being changed.")
        self.path = path


def shorten(path: str) -> str:
    return path if len(path) <= 200 else f"{path[:100]}...{path[-97:]}"


class _Cursor(Generic[T]):
    """An iterator whose next item, `head`, can be looked at. After the last item, that is `last`."""

    def __init__(self, items: Iterable[T], last: T) -> None:
        self._items = iter(items)
        self._last = last
        self.head = next(self._items, last)

    def take(self) -> T:
        taken, self.head = self.head, next(self._items, self._last)
        return taken


def list_changes(listing: Iterable[Listed], tree: Iterable[Entry], keeps_owners: bool) -> TreeChanges:
    actual = _Cursor((entry for entry, _, _ in listing if entry.kind != trees.SOCKET), _LAST)
    saved = _Cursor((_adapt_owner(entry, keeps_owners) for entry in tree), _LAST)
    changes, size = TreeChanges([], [], []), 0
    while (path := min(actual.head.path, saved.head.path)) != _LAST.path:
        new = actual.take() if actual.head.path == path else None
        old = saved.take() if saved.head.path == path else None
        inside = path + SEPARATOR
        if new is not None and new.kind in LEFT_OUT:
            while saved.head.path.startswith(inside):
                saved.take()
            continue
        if new is not None and old is not None:
            if (new[1:5], new.size, new.data) == (old[1:5], old.size, old.data):
                continue
            changes.modified.append(show_path(path))
        elif actual.head.path.startswith(inside) or saved.head.path.startswith(inside):
            continue
        else:
            (changes.deleted if new is None else changes.added).append(show_path(path))
        if (size := size + len(path)) > MAX_CHANGES_BYTES:
            message = (
                f"There are too many changes to list: their paths have over {MAX_CHANGES_BYTES >> 20} MiB."
            )
            raise CallFailedError("limit_exceeded", message)
    for paths in changes:
        paths.sort()
    return changes


class RestorePlanner:
    """Works out the steps that turn a folder into a tree.

    `add_step` receives each step, and the entry whose content must follow it. `expect` receives each file
    that the folder will then have, with its stamp, or with none if the restore writes it. `protected` has the
    folders that hold something which must stay.
    """

    def __init__(
        self,
        add_step: Callable[[bytes, Entry | None], object],
        expect: Callable[[Entry, bytes], object],
        *,
        protected: set[bytes],
        keeps_owners: bool,
        keep_existing: bool,
    ) -> None:
        self.added_bytes = 0
        """How much more space the folder will take. It can be negative."""
        self.left_alone: list[str] = []
        """Some paths of the tree that cannot be restored, because something that must stay is there."""
        self._add_step = add_step
        self._expect = expect
        self._protected = protected
        self._keeps_owners = keeps_owners
        self._keep_existing = keep_existing
        self._enter_steps: list[bytes] = []
        """For each folder around the current entry, the step that enters it."""
        self._entered = 0
        """How many of those steps have been added. A folder in which nothing changes is not entered."""
        self._unrestored: set[bytes] = set()
        self._current: _Cursor[Entry] | None = None

    def plan(self, listing: Iterable[Listed], tree: Iterable[Entry], current: Iterable[Entry] | None) -> None:
        """Raise `TreeChangedError` if something that would be lost is not in `current`."""
        self._actual = actual = _Cursor(listing, (_LAST, 0, b""))
        if not self._keeps_owners:
            tree = (_adapt_owner(entry, False) for entry in tree)
        self._wanted = wanted = _Cursor(tree, _LAST)
        self._current_entries = current
        while actual.head[0] is not _LAST or wanted.head is not _LAST:
            if actual.head[0].path == wanted.head.path:
                self._plan_both(actual.take(), wanted.take())
            elif actual.head[0].path < wanted.head.path:
                self._plan_extra(actual.take())
            else:
                self._add(wanted.take())

    def _plan_both(self, listed: Listed, new: Entry) -> None:
        old, flags, stamp = listed
        is_saved = not flags & trees.IS_FOREIGN and old.kind != trees.SOCKET
        if old.kind == new.kind == FOLDER:
            self._keep_folder(listed, old if self._keep_existing and is_saved else new)
        elif is_saved and old[:-1] == new[:-1]:
            if new.kind == FILE and not flags & trees.IS_RACY:
                self._expect(new, stamp)
        elif old.kind in LEFT_OUT or old.path in self._protected or (self._keep_existing and is_saved):
            self._skip(new)
            self._leave(listed)
        elif (
            is_saved
            and old.kind == new.kind == FILE
            and old[6:-1] == new[6:-1]
            and not flags & trees.HAS_LINKS
        ):
            self._check_saved(old)
            self._emit(new.path, _encode_step(trees.UPDATE, old, stamp) + _encode_attributes(new))
            self._expect(new, b"")
        else:
            self._remove(listed)
            self._add(new)

    def _plan_extra(self, listed: Listed) -> None:
        old, flags, _ = listed
        is_saved = not flags & trees.IS_FOREIGN and old.kind not in (*LEFT_OUT, trees.SOCKET)
        if is_saved and not self._keep_existing and old.path not in self._protected:
            self._remove(listed)
        else:
            self._leave(listed)

    def _leave(self, listed: Listed) -> None:
        old, flags, stamp = listed
        if old.kind == FOLDER:
            self._keep_folder(listed, old)
        elif flags & trees.IS_KNOWN:
            self._expect(old, stamp)

    def _keep_folder(self, listed: Listed, new: Entry) -> None:
        old, _, stamp = listed
        depth = old.path.count(SEPARATOR)
        self._enter_steps[depth:] = [_encode_step(trees.ENTER, old, stamp) + _encode_attributes(new)]
        self._entered = min(self._entered, depth)
        if old[2:6] != new[2:6]:
            self._enter_up_to(depth + 1)

    def _skip(self, new: Entry) -> None:
        """Leave an entry of the tree out, with all that is inside it."""
        if len(self.left_alone) < MAX_REPORTED_PATHS:
            self.left_alone.append(shorten(show_path(new.path)))
        self._unrestored.add(new.path)
        while self._wanted.head.path.startswith(new.path + SEPARATOR):
            self._unrestored.add(self._wanted.take().path)

    def _remove(self, listed: Listed) -> None:
        for index, (old, flags, stamp) in enumerate(self._take_subtree(listed)):
            if not flags & trees.IS_FOREIGN and old.kind != trees.SOCKET:
                self._check_saved(old)
                self.added_bytes -= _estimate_space(old)
            if index:
                self._add_step(_encode_step(trees.CHECK, old, stamp), None)
            else:
                self._emit(old.path, _encode_step(trees.REMOVE, old, stamp))

    def _take_subtree(self, listed: Listed) -> Iterator[Listed]:
        yield listed
        inside = listed[0].path + SEPARATOR
        while self._actual.head[0].path.startswith(inside):
            yield self._actual.take()

    def _add(self, new: Entry) -> None:
        if new.link in self._unrestored:
            new = new._replace(link=b"")
        step = _encode_step(trees.LINK if new.link else trees.ADD, new)
        if target := new.link or (new.data if new.kind == trees.SYMLINK else b""):
            step += trees.TARGET_SIZE.pack(len(target)) + target
        depth = self._emit(new.path, step, new if new.kind == FILE and not new.link else None)
        self.added_bytes += _estimate_space(new)
        if new.kind == FILE:
            self._expect(new, b"")
        elif new.kind == FOLDER:
            self._enter_steps.append(b"")
            self._entered = depth + 1

    def _emit(self, path: bytes, step: bytes, file: Entry | None = None) -> int:
        """Add a step, after those that enter its folders. Return its depth."""
        depth = path.count(SEPARATOR)
        del self._enter_steps[depth:]
        self._enter_up_to(depth)
        self._add_step(step, file)
        return depth

    def _enter_up_to(self, depth: int) -> None:
        for step in self._enter_steps[self._entered : depth]:
            self._add_step(step, None)
        self._entered = depth

    def _check_saved(self, old: Entry) -> None:
        if self._current_entries is None:
            is_saved = old.kind == FOLDER  # a guest creates the folder that it starts in
        else:
            current = self._current = self._current or _Cursor(self._current_entries, _LAST)
            while current.head.path < old.path:
                current.take()
            saved = _adapt_owner(current.head, self._keeps_owners)
            is_saved = saved[:2] == old[:2] and (old.kind == FOLDER or saved[:9] == old[:9])
        if not is_saved:
            raise TreeChangedError(show_path(old.path))


def _adapt_owner(entry: Entry, keeps_owners: bool) -> Entry:
    """Return an entry as a guest restores it. A program must not run as a user who did not own it."""
    if keeps_owners or not (entry.uid or entry.gid):
        return entry
    return entry._replace(uid=0, gid=0, mode=entry.mode & ~_SET_ID_BITS if entry.kind == FILE else entry.mode)


def _estimate_space(entry: Entry) -> int:
    return 0 if entry.link else max(1, entry.blocks) * BLOCK_BYTES


def _encode_step(action: bytes, entry: Entry, stamp: bytes = b"") -> bytes:
    name, depth = entry.path.rpartition(SEPARATOR)[2], entry.path.count(SEPARATOR)
    fields = STAMP.unpack(stamp) if stamp else (entry.size, entry.mtime, 0, 0)
    return action + STATUS.pack(entry.kind, 0, depth, len(name), *entry[2:5], *fields) + name


def _encode_attributes(entry: Entry) -> bytes:
    return STATUS.pack(entry.kind, 0, 0, 0, *entry[2:5], entry.size, entry.mtime, 0, 0)
