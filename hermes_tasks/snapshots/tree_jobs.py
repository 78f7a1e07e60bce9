"""The worker's half of a save, a comparison and a restore. `environments/trees.py` runs these functions.

Each has a socket that leads to the guest, and usually runs in a child process.
"""

import hashlib
import select
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol import trees
from hermes_tasks.protocol.trees import CHUNK_BYTES, EXTENT, EXTENT_HEADER, FILE, FOLDER, SEPARATOR, STAMP
from hermes_tasks.snapshots.comparison import (
    LEFT_OUT,
    MAX_REPORTED_PATHS,
    RestorePlanner,
    TreeChanges,
    list_changes,
    shorten,
)
from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.listing import Listed, ListingLimits, ListingReader, StoreChunk, find_data_ranges
from hermes_tasks.snapshots.manifest import (
    CHUNK,
    PACK_ID_BYTES,
    Entry,
    ManifestWriter,
    iter_chunk_refs,
    iter_entries,
    iter_file_refs,
)
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from hermes_tasks.snapshots.records import ChunkRef, Tree
from hermes_tasks.snapshots.spool import SpoolWriter, read_rows
from hermes_tasks.snapshots.stat_cache import KnownFile, StatCache, StatCacheWriter
from hermes_tasks.snapshots.store import SnapshotStore

_BUFFER_BYTES = 256 * 1024
_NO_PACK = bytes(PACK_ID_BYTES)


class Copy(NamedTuple):
    """One copy of a workspace or a home folder, and the store that it is kept in."""

    location: str
    namespace: str
    root: str
    cache_folder: Path
    stat_cache: Path

    def open_store(self) -> SnapshotStore:
        return SnapshotStore(self.location, self.namespace)

    def read_deletion_time(self, store: SnapshotStore) -> float:
        """A session that reuses a deleted one's id must learn nothing from that one's stat cache."""
        return store.read_deletion_time(self.root) or 0


class Plan(NamedTuple):
    """What `plan_restore` has found. The steps themselves are in a file."""

    steps: int
    listed_entries: int
    added_bytes: int
    left_alone: list[str]
    manifest_refs: list[ChunkRef]
    deleted_at: float


class StreamEndedError(Exception):
    """The guest's stream ended early. The guest's reply has the reason."""


def save(
    copy: Copy, profile: str | None, parent: Tree | None, limits: ListingLimits, stream: socket.socket
) -> tuple[Tree, int]:
    """Store what the guest lists. Return it as a tree without a path, and the bytes that were written."""
    store = copy.open_store()
    deleted_at, skipped = copy.read_deletion_time(store), list[str]()
    with (
        _reporting_errors(),
        StatCache(copy.stat_cache, deleted_at) as cache,
        StatCacheWriter(copy.stat_cache, deleted_at) as new_cache,
    ):
        writer = PackWriter(store, profile, copy.cache_folder)
        chunks = _ChunkStore(writer, cache.manifest_refs)
        if parent and parent.manifest not in cache.manifest_refs:
            chunks.learn_packs(iter_chunk_refs(PackReader(store), parent))
        manifest = ManifestWriter(chunks.add_to_manifest)
        with _scan(stream, cache, limits, chunks.add, chunks.is_usable) as listing:
            for entry, flags, stamp in _select_saved(listing, skipped):
                manifest.add(entry)
                if entry.kind == FILE and not flags & trees.IS_RACY:
                    new_cache.add(entry, stamp)
        tree = manifest.finish("", skipped)
        # A chunk can be in several packs, so equal trees may have different manifests.
        is_like_parent = parent and parent.digest == tree.digest and parent.manifest != tree.manifest
        if parent and is_like_parent and chunks.are_usable(iter_chunk_refs(PackReader(store), parent)):
            tree = tree.model_copy(update={"manifest": parent.manifest})
        else:
            chunks.flush()
        new_cache.commit(chunks.manifest_refs, cache.checksum)
        return tree, writer.written_bytes


def compare(copy: Copy, tree: Tree, limits: ListingLimits, stream: socket.socket) -> TreeChanges:
    store = copy.open_store()
    with _reporting_errors(), _record_scan(copy, copy.read_deletion_time(store), limits, stream) as scan:
        entries = iter_entries(PackReader(store), tree)
        return list_changes(scan.listing, entries, scan.keeps_owners)


def plan_restore(
    copy: Copy,
    tree: Tree,
    current: Tree | None,
    keep_existing: bool,
    folder: Path,
    limits: ListingLimits,
    stream: socket.socket,
) -> Plan:
    """Compare what the guest lists with `tree`, and write the files that `restore` needs into `folder`."""
    store = copy.open_store()
    reader, deleted_at = PackReader(store), copy.read_deletion_time(store)
    manifest_refs: list[ChunkRef] = []
    with (
        _reporting_errors(),
        _record_scan(copy, deleted_at, limits, stream) as scan,
        (folder / "steps").open("wb") as steps_file,
        (folder / "expected").open("w+b") as expected_file,
    ):
        steps, expected = SpoolWriter(steps_file), SpoolWriter(expected_file)
        planner = RestorePlanner(
            lambda step, file: steps.add(
                (step, file and file.data, file and file.packs), len(step) + (len(file.data) if file else 0)
            ),
            lambda file, stamp: expected.add((tuple(file), stamp), len(file.path) + len(file.data)),
            protected=scan.protected,
            keeps_owners=scan.keeps_owners,
            keep_existing=keep_existing,
        )
        entries = iter_entries(reader, tree, manifest_refs.append)
        planner.plan(scan.listing, entries, iter_entries(reader, current) if current else None)
        steps.finish()
        expected.finish()
        if not steps.count:
            with StatCacheWriter(copy.stat_cache, deleted_at) as cache:
                for fields, stamp in read_rows(expected_file):
                    cache.add(Entry._make(fields), stamp)
                cache.commit(manifest_refs)
        return Plan(
            steps.count, scan.entries, planner.added_bytes, planner.left_alone, manifest_refs, deleted_at
        )


def restore(copy: Copy, plan: Plan, folder: Path, limits: ListingLimits, stream: socket.socket) -> None:
    """Send the planned steps with the content of new files, and refill the stat cache after the commit."""
    with _reporting_errors():
        with (folder / "steps").open("rb") as steps:
            _send_all(stream, _encode_steps(PackReader(copy.open_store()), steps))
        with (
            (folder / "expected").open("rb") as expected_file,
            _open_reader(stream) as source,
            StatCacheWriter(copy.stat_cache, plan.deleted_at) as cache,
        ):
            expected = read_rows(expected_file)
            row = next(expected, None)
            for listed, flags, stamp in ListingReader(source, limits, None):
                while row is not None and row[0][0] < listed.path:
                    row = next(expected, None)
                if row is not None and row[0][0] == listed.path and listed.kind == FILE:
                    file = Entry._make(row[0])
                    is_as_written = (
                        STAMP.unpack(stamp)[:2] == (file.size, file.mtime) and not flags & trees.IS_RACY
                    )
                    if stamp == row[1] or (is_as_written and not row[1]):
                        cache.add(file, stamp)
            cache.commit(plan.manifest_refs)


class _ChunkStore:
    """A `PackWriter` for two threads: one offers known files to the guest, and the other stores new ones."""

    def __init__(self, writer: PackWriter, earlier_manifest: list[ChunkRef]) -> None:
        self.manifest_refs: list[ChunkRef] = []
        self._writer = writer
        self._earlier_manifest = {ref.hash: ref for ref in earlier_manifest}
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> tuple[bytes, bytes]:
        with self._lock:
            ref = self._writer.add(chunk)
        return bytes.fromhex(ref.hash), bytes.fromhex(ref.pack)

    def add_to_manifest(self, chunk: bytes) -> ChunkRef:
        ref = self._earlier_manifest.get(hashlib.sha256(chunk).hexdigest())
        with self._lock:
            if ref is None or not self._writer.reuse(ref):
                ref = self._writer.add(chunk)
        self.manifest_refs.append(ref)
        return ref

    def is_usable(self, file: KnownFile) -> bool:
        with self._lock:
            return all(map(self._writer.reuse, iter_file_refs(file[3], file[4])))

    def are_usable(self, refs: Iterable[ChunkRef]) -> bool:
        with suppress(DamagedObjectError), self._lock:
            return all(map(self._writer.reuse, refs))
        return False

    def learn_packs(self, refs: Iterable[ChunkRef]) -> None:
        """Have the writer look at these chunks' packs, which another worker may have written."""
        seen = set()
        with suppress(DamagedObjectError):  # the save then stores the chunks again
            for ref in refs:
                if ref.pack not in seen:
                    seen.add(ref.pack)
                    self._writer.reuse(ref)

    def flush(self) -> None:
        with self._lock:
            self._writer.flush()


@contextmanager
def _scan(
    stream: socket.socket,
    cache: StatCache,
    limits: ListingLimits,
    store_chunk: StoreChunk,
    is_usable: Callable[[KnownFile], bool] | None = None,
) -> Iterator[ListingReader]:
    """Yield the guest's listing, while a thread tells the guest which files are known."""
    errors: list[Exception] = []
    is_over = threading.Event()

    def send_known() -> None:
        try:
            for block in cache.encode_for_guest(is_usable):
                # The guest reads no further than its last file, so the socket may stay full.
                unsent = memoryview(block)
                while unsent and not is_over.is_set():
                    with suppress(BlockingIOError):
                        unsent = unsent[stream.send(unsent, socket.MSG_DONTWAIT) :]
                    if unsent:
                        poll.poll(20)
                if unsent:
                    return
        except ConnectionError:
            pass
        except Exception as error:
            errors.append(error)
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    poll = select.poll()
    poll.register(stream, select.POLLOUT)
    sender = threading.Thread(target=send_known, name="known-files", daemon=True)
    sender.start()
    try:
        with _open_reader(stream) as source:
            yield ListingReader(source, limits, store_chunk, cache)
    finally:
        is_over.set()
        sender.join()
        if errors:
            raise errors[0]


def _open_reader(stream: socket.socket) -> IO[bytes]:
    return open(stream.fileno(), "rb", _BUFFER_BYTES, closefd=False)


def _select_saved(listing: Iterable[Listed], skipped: list[str]) -> Iterator[Listed]:
    """Yield what belongs in a tree. A foreign folder does only if something inside it does."""
    foreign_folders: list[Listed] = []
    for listed in listing:
        entry, flags, _ = listed
        while foreign_folders and not entry.path.startswith(foreign_folders[-1][0].path + SEPARATOR):
            foreign_folders.pop()
        if flags & trees.IS_FOREIGN:
            if entry.kind == FOLDER:
                foreign_folders.append(listed)
        elif entry.kind == trees.UNREADABLE:
            if len(skipped) < MAX_REPORTED_PATHS:
                skipped.append(shorten(trees.show_path(entry.path)))
        elif entry.kind not in (trees.EXCLUDED, trees.SOCKET):
            while foreign_folders:
                yield foreign_folders.pop(0)
            yield listed


class _RecordedScan(NamedTuple):
    listing: Iterator[Listed]
    entries: int
    protected: set[bytes]
    """The folders that are foreign, or that hold something foreign, unreadable or excluded."""
    keeps_owners: bool


@contextmanager
def _record_scan(
    copy: Copy, deleted_at: float, limits: ListingLimits, stream: socket.socket
) -> Iterator[_RecordedScan]:
    """Receive a whole listing into a temporary file. New content is hashed, and not stored."""
    protected: set[bytes] = set()
    with tempfile.TemporaryFile(dir=copy.cache_folder) as file:
        spool = SpoolWriter(file)
        with (
            StatCache(copy.stat_cache, deleted_at) as cache,
            _scan(stream, cache, limits, lambda it: (hashlib.sha256(it).digest(), _NO_PACK)) as listing,
        ):
            for entry, flags, stamp in listing:
                spool.add((tuple(entry), flags, stamp), len(entry.path) + len(entry.data))
                if flags & trees.IS_FOREIGN or entry.kind in LEFT_OUT:
                    path = entry.path if entry.kind == FOLDER else entry.path.rpartition(SEPARATOR)[0]
                    while path and path not in protected:
                        protected.add(path)
                        path = path.rpartition(SEPARATOR)[0]
        spool.finish()
        recorded = ((Entry._make(fields), flags, stamp) for fields, flags, stamp in read_rows(file))
        yield _RecordedScan(recorded, spool.count, protected, listing.keeps_owners)


def _encode_steps(reader: PackReader, steps: IO[bytes]) -> Iterator[bytes]:
    refs = (ref for _, data, packs in read_rows(steps) if data for ref in iter_file_refs(data, packs))
    chunks = reader.read_many(refs)
    for step, data, _ in read_rows(steps):
        yield step
        if data is not None:
            for index, _ in CHUNK.iter_unpack(data):
                chunk = next(chunks)
                for start, end in find_data_ranges(chunk):
                    yield EXTENT + EXTENT_HEADER.pack(index * CHUNK_BYTES + start, end - start)
                    yield chunk[start:end]
            yield trees.END
    yield trees.COMMIT


def _send_all(stream: socket.socket, pieces: Iterable[bytes]) -> None:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= _BUFFER_BYTES:
            stream.sendall(b"".join(batch))
            batch, size = [], 0
    stream.sendall(b"".join(batch))


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise StreamEndedError from None
    except OSError as error:
        raise build_disk_error(error) from None


def build_disk_error(error: OSError) -> CallFailedError:
    return CallFailedError("tool_failed", f"The worker could not use its own disk: {error.strerror}.")
