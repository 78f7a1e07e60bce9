"""A snapshot store in memory, with its own clock, whose users can be stopped at any request."""

import hashlib
import itertools
import random
from concurrent.futures import Future
from contextlib import closing, suppress

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.protocol.trees import FILE
from hermes_tasks.snapshots.bucket import Bucket, ObjectInfo
from hermes_tasks.snapshots.caches import ValueCache
from hermes_tasks.snapshots.collection import collect
from hermes_tasks.snapshots.errors import MissingObjectError
from hermes_tasks.snapshots.manifest import CHUNK, Entry, ManifestWriter, iter_chunk_refs
from hermes_tasks.snapshots.pack_format import PackIndex
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from hermes_tasks.snapshots.records import Contents, Head, SnapshotRecord
from hermes_tasks.snapshots.store import SnapshotStore
from hermes_tasks.snapshots.survey import Survey
from hermes_tasks.snapshots.transactions import transaction

ALL_KINDS = ("create", "read", "list", "continue", "delete")


class Crash(BaseException):
    pass


class InlineExecutor:
    """Stands in for a thread pool, so that requests are made in a fixed order."""

    def __init__(self, *_):
        pass

    map = staticmethod(map)

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, **_):
        pass


class MemoryBucket(Bucket):
    """One user's view. It calls `on_request` before each request, and between the entries of a listing."""

    def __init__(self, world):
        self.world = world
        self.requests = []
        self.on_request = lambda _kind, _key: None

    def _begin(self, kind, key):
        self.requests.append((kind, key))
        self.on_request(kind, key)

    def create(self, key, data):
        self._begin("create", key)
        self.world.check_room(len(data))
        entry = (data, self.world.tick())
        return self.world.objects.setdefault(key, entry) is entry

    def read(self, key, start=0, length=None):
        self._begin("read", key)
        if key not in self.world.objects:
            raise MissingObjectError(key)
        return self.world.objects[key][0][start : None if length is None else start + length]

    def list(self, prefix):
        self._begin("list", prefix)
        # As in a real bucket, only one folder is listed at one moment.
        for position, folder in enumerate(
            sorted({key.rpartition("/")[0] for key in self.world.keys(prefix)})
        ):
            if position and "/sessions/" in folder:
                self.on_request("continue", folder)
            found = [(key, *it) for key, it in self.world.objects.items() if key.rpartition("/")[0] == folder]
            yield from (ObjectInfo(key, len(data), modified) for key, data, modified in found)

    def list_folders(self, prefix):
        self._begin("list", prefix)
        return iter({key[len(prefix) + 1 :].partition("/")[0] for key in self.world.keys(prefix)})

    def delete(self, key):
        self._begin("delete", key)
        self.world.objects.pop(key, None)


class World:
    """The store's objects, and the time."""

    def __init__(self, folder):
        self.folder = folder
        self.objects = {}
        self.now = 1e9
        self.generations = itertools.count(1)
        self.check_room = lambda _size: None

    def tick(self):
        self.now += 0.01
        return self.now

    def keys(self, prefix):
        return [key for key in self.objects if key.startswith(prefix.removesuffix("/") + "/")]

    def user(self, name="worker"):
        return User(self, self.folder and self.folder / name)

    def holds(self, data):
        return any(data in stored for stored, _ in self.objects.values())

    def damage(self, key, position=-1):
        data = bytearray(self.objects[key][0])
        data[position] ^= 1
        self.objects[key] = bytes(data), self.tick()

    def settle(self, user=None):
        """Let collections run until everything that is unused now has gone. Return the last report."""
        user = user or self.user("collector")
        for _ in range(4):
            self.now += TIMINGS.collection_grace
            report = user.collect()
        return report

    def check_records(self):
        """Read all that the heads and snapshots need, and return the chunks."""
        store, needed = self.user().store, set()
        reader = PackReader(store)
        for root in store.list_sessions():
            heads = [
                store.read_record(key, Head)
                for key in sorted(self.keys(store.key("sessions", root, "heads")))
            ]
            heads = [head for head in heads if head.time > (store.read_deletion_time(root) or 0)]
            for record in (*heads[-2:], *store.list_snapshots(root)):
                refs = list(iter_chunk_refs(reader, record.contents.workspace))
                assert [hashlib.sha256(it).hexdigest() for it in reader.read_many(refs)] == [
                    it.hash for it in refs
                ]
                needed.update((ref.pack, ref.hash) for ref in refs)
        return needed

    def list_chunks(self):
        indexes = [
            PackIndex(key, self.objects[key][0]) for key in self.keys("ns/packs") + self.keys("ns/repacked")
        ]
        return sorted((index.pack, entry.digest.hex()) for index in indexes for entry in index)


class User:
    """Does what a worker does to a store."""

    def __init__(self, world, cache_folder):
        self.world = world
        self.cache_folder = cache_folder
        self.store = SnapshotStore("memory", "ns")
        self.bucket = self.store.bucket = MemoryBucket(world)

    def save(self, root, *chunks, profile="default"):
        with transaction(self.store) as writes:
            time, tree = self.world.tick(), write_tree(self.store, self.cache_folder, chunks, profile)
            writes.write_head(root, make_head(next(self.world.generations), time, tree, profile=profile))
        return tree

    def snapshot(self, root):
        with transaction(self.store) as writes:
            if head := self.store.read_head(root):
                name = f"s{next(self.world.generations)}"
                writes.write_snapshot(
                    root, SnapshotRecord(id=name, name=None, time=self.world.tick(), contents=head.contents)
                )

    def fork(self, source, root):
        """Make the source's first snapshot, or else its head, the head of `root`, which may be the source."""
        with transaction(self.store) as writes:
            if record := next(iter(self.store.list_snapshots(source)), None) or self.store.read_head(source):
                generation = next(self.world.generations)
                writes.write_head(root, make_head(generation, self.world.tick(), record.contents.workspace))

    def delete(self, root):
        self.store.delete_session(root, self.world.tick())

    def collect(self):
        with (
            closing(ValueCache(self.cache_folder / "values")) as cache,
            closing(Survey(self.store, cache)) as survey,
        ):
            if survey.may_prune_heads():
                for session in survey.iter_sessions():
                    for key in session.old_heads:
                        survey.delete(key)
            return collect(survey, lambda: self.world.now)

    def interrupt(self, position, interruption, work, kinds=ALL_KINDS):
        """Do `work`, with `interruption` before one request. Return False if it has too few requests."""
        counter, reached = itertools.count(), []

        def on_request(kind, _key):
            if kind in kinds and next(counter) == position:
                reached.append(True)
                interruption()

        self.bucket.on_request = on_request
        try:
            with suppress(Crash):
                work()
        finally:
            self.bucket.on_request = lambda _kind, _key: None
        return bool(reached)


def crash():
    raise Crash


def make_chunk(name, size=40):
    """Return bytes that do not compress, and so can be searched for in a pack."""
    return random.Random(name).randbytes(size)


def write_tree(store, cache_folder, chunks, profile="default"):
    """Store a tree with one file for each chunk."""
    writer = PackWriter(store, profile, cache_folder)
    manifest = ManifestWriter(writer.add)
    for number, data in enumerate(chunks):
        ref = writer.add(data)
        listed, pack = CHUNK.pack(0, bytes.fromhex(ref.hash)), bytes.fromhex(ref.pack)
        manifest.add(Entry(b"%06d" % number, FILE, 0o644, 0, 0, 0, len(data), 1, listed, b"", pack))
    tree = manifest.finish("/workspace", [])
    writer.flush()
    return tree


def make_head(generation, time, tree, **changes):
    fields = {"place": None, "profile": "default", "name": None, "retention_seconds": 3600} | changes
    return Head(generation=generation, time=time, contents=Contents(workspace=tree), **fields)
