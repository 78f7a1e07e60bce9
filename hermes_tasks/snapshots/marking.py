"""Works out which chunks a store's records and intents need. A manifest is read once, and then cached."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from hermes_tasks.snapshots.errors import DamagedObjectError
from hermes_tasks.snapshots.manifest import iter_chunk_refs
from hermes_tasks.snapshots.markers import WHOLE_PACK, ChunkSets, decode_chunk_sets, encode_chunk_sets
from hermes_tasks.snapshots.pack_format import (
    NO_PROFILE,
    PackIndex,
    RecentIndexes,
    get_profile_tag,
    read_index,
)
from hermes_tasks.snapshots.packs import PackReader
from hermes_tasks.snapshots.records import Tree
from hermes_tasks.snapshots.survey import StoredPack, StoredSession, Survey

MAX_DAMAGE_LISTED = 20


@dataclass
class Needs:
    """The chunks that some trees need."""

    chunks: ChunkSets = field(default_factory=dict)
    stored_bytes: int = 0
    damaged: list[DamagedObjectError] = field(default_factory=list)
    is_complete: bool = True
    """False if a manifest could not be read, so that the trees may need other chunks too."""


class NeedsReader:
    """Finds what trees need, from the cache or from their manifests."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._cache = survey.cache
        self._reader = PackReader(survey.store)
        self._indexes = RecentIndexes()

    def read(self, trees: Iterable[Tree]) -> Needs:
        by_name = {f"tree {tree.manifest.pack} {tree.manifest.hash}": tree for tree in trees}
        name = "trees " + hashlib.sha256(" ".join(sorted(by_name)).encode()).hexdigest()
        if cached := self._cache.get(name):
            for tree_name in by_name:
                self._cache.keep(tree_name)
            return Needs(decode_chunk_sets(cached[8:]), int.from_bytes(cached[:8]))
        needs = Needs()
        for tree_name, tree in by_name.items():
            for pack, ordinals in self._read_tree(tree_name, tree, needs).items():
                needs.chunks[pack] = needs.chunks.get(pack, 0) | ordinals
        for pack, ordinals in needs.chunks.items():
            try:
                needs.stored_bytes += sum(
                    it.length for it in self._get_index(pack) if ordinals >> it.ordinal & 1
                )
            except DamagedObjectError as error:
                needs.damaged.append(error)
        if not needs.damaged:
            self._cache.put(name, needs.stored_bytes.to_bytes(8) + encode_chunk_sets(needs.chunks))
        return needs

    def read_contents(self, pack: StoredPack) -> tuple[bytes, int]:
        """Return a pack's profile tag and the ordinals that it has, or raise `DamagedObjectError`."""
        name = _name_pack("contents", pack)
        if not (cached := self._cache.get(name)):
            index = self._get_index(pack.id)
            ordinals = index.ordinals
            cached = index.profile_tag + ordinals.to_bytes(ordinals.bit_length() // 8 + 1)
            self._cache.put(name, cached)
        return cached[: len(NO_PROFILE)], int.from_bytes(cached[len(NO_PROFILE) :])

    def keep_cached(self, pack: StoredPack) -> None:
        self._cache.keep(_name_pack("contents", pack))
        self._cache.keep(_name_pack("index", pack))

    def find_profile_tag(self, session: StoredSession) -> bytes:
        """Return the tag of a session's profile, or `NO_PROFILE` if its records do not tell."""
        if session.profile:
            return get_profile_tag(session.profile)
        for tree in session.trees:
            with suppress(DamagedObjectError):
                if (tag := self._get_index(tree.manifest.pack).profile_tag) != NO_PROFILE:
                    return tag
        return NO_PROFILE

    def _read_tree(self, name: str, tree: Tree, needs: Needs) -> ChunkSets:
        """Return a tree's chunks, and add any damage to `needs`."""
        if cached := self._cache.get(name):
            return decode_chunk_sets(cached)
        chunks: ChunkSets = defaultdict(int, {tree.manifest.pack: 0})
        damaged: dict[str, DamagedObjectError] = {}
        try:
            for ref in iter_chunk_refs(self._reader, tree):
                if ref.pack not in damaged:
                    try:
                        entry = self._get_index(ref.pack).require(bytes.fromhex(ref.hash))
                        chunks[ref.pack] |= 1 << entry.ordinal
                    except DamagedObjectError as error:
                        damaged[ref.pack], chunks[ref.pack] = error, WHOLE_PACK
        except DamagedObjectError as error:
            damaged[tree.manifest.pack], chunks[tree.manifest.pack] = error, WHOLE_PACK
            needs.is_complete = False
        needs.damaged += damaged.values()
        if not damaged:
            self._cache.put(name, encode_chunk_sets(chunks))
        return chunks

    def _get_index(self, pack: str) -> PackIndex:
        return self._indexes.get(pack, self._read_index)

    def _read_index(self, pack_id: str) -> PackIndex:
        if not (pack := self._survey.get_pack(pack_id)):
            return read_index(self._survey.store, pack_id)
        name = _name_pack("index", pack)
        if cached := self._cache.get(name):
            return PackIndex(pack.latest.key, cached)
        index = read_index(self._survey.store, pack_id)
        if index.key == pack.latest.key:
            self._cache.put(name, index.data)
        return index


class Marks:
    """The chunks that everything in a survey needs. They are kept in the survey's database."""

    def __init__(self, survey: Survey) -> None:
        self.damaged: dict[str, DamagedObjectError] = {}
        """Some of the objects that are needed and cannot be read, by their keys."""
        self._survey = survey
        self._needs = NeedsReader(survey)
        self._blocked_tags: set[bytes] = set()
        """The profiles that have a record whose needs are unknown. `NO_PROFILE` stands for all."""
        survey.database.execute("CREATE TABLE needed (pack TEXT PRIMARY KEY, ordinals TEXT) WITHOUT ROWID")
        for stored in survey.iter_intents():
            if isinstance(stored.intent, DamagedObjectError):
                self.note_damage(stored.intent)
                self._blocked_tags.add(NO_PROFILE)
            else:
                # An intent may be that of a writer that came too late, so its damage proves nothing.
                self._mark(self._needs.read(stored.intent.trees).chunks)
        for session in survey.iter_sessions():
            needs = self._needs.read(session.trees)
            self._mark(needs.chunks)
            for error in (*session.damaged, *needs.damaged):
                self.note_damage(error)
            if session.damaged or not needs.is_complete:
                self._blocked_tags.add(self._needs.find_profile_tag(session))

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocked_tags)

    def note_damage(self, error: DamagedObjectError) -> None:
        if len(self.damaged) < MAX_DAMAGE_LISTED:
            self.damaged[error.key] = error

    def get_needed(self, pack: str) -> int:
        row = self._survey.database.execute("SELECT ordinals FROM needed WHERE pack = ?", (pack,)).fetchone()
        return int(row[0], 16) if row else 0

    def iter_unlisted_packs(self) -> Iterator[str]:
        """Yield the packs that are needed and were not listed. They are lost, or newer than the listing."""
        query = "SELECT pack FROM needed WHERE ordinals != '0x0' AND pack NOT IN (SELECT pack FROM packs)"
        return (pack for (pack,) in self._survey.database.execute(query))

    def read_ordinals(self, pack: StoredPack) -> int:
        return self._needs.read_contents(pack)[1]

    def find_unneeded(self, pack: StoredPack) -> int:
        """Return the ordinals of a pack that nothing can need."""
        self._needs.keep_cached(pack)
        needed = self.get_needed(pack.id)
        if NO_PROFILE in self._blocked_tags:
            return 0
        if not needed and not self._blocked_tags:
            return WHOLE_PACK
        try:
            tag, present = self._needs.read_contents(pack)
        except DamagedObjectError as error:
            if needed:
                self.note_damage(error)
            return 0
        if self._blocked_tags and (tag == NO_PROFILE or tag in self._blocked_tags):
            return 0
        return present & ~needed if needed else WHOLE_PACK

    def _mark(self, chunks: ChunkSets) -> None:
        for pack, ordinals in chunks.items():
            row = pack, hex(ordinals | self.get_needed(pack))
            self._survey.database.execute("REPLACE INTO needed VALUES (?, ?)", row)


def _name_pack(kind: str, pack: StoredPack) -> str:
    return f"{kind} {pack.latest.key} {pack.latest.size} {pack.latest.modified}"
