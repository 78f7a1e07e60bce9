"""Packs: what is stored and shared, how many requests that takes, and what happens to damage."""

import hashlib
import os
import random
import sqlite3

import pytest
import zstandard

from hermes_tasks.snapshots import known_chunks, packs
from hermes_tasks.snapshots.errors import DamagedObjectError, MissingObjectError, StoreFullError
from hermes_tasks.snapshots.pack_format import MAX_CHUNK_BYTES, MAX_CHUNKS, NO_PROFILE, PackBuilder
from hermes_tasks.snapshots.packs import PackReader, PackWriter
from hermes_tasks.snapshots.records import ChunkRef
from support.memory_store import World, make_chunk

A, B, TEXT = make_chunk("a"), make_chunk("b"), b"text " * 1000


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def user(world):
    return world.user()


def add(user, *chunks, profile="default"):
    writer = PackWriter(user.store, profile, user.cache_folder)
    refs = [writer.add(it) for it in chunks]
    writer.flush()
    return refs


def may_reuse(user, ref, profile="default"):
    writer = PackWriter(user.store, profile, user.cache_folder)
    answer = writer.reuse(ref)
    writer.flush()
    return answer


def test_chunks_come_back_in_any_order_with_few_requests(world, user):
    large = [make_chunk(number, MAX_CHUNK_BYTES) for number in range(18)]
    chunks = [b"", TEXT, *large, *(b"%d" % number for number in range(MAX_CHUNKS + 1))]
    writer = PackWriter(user.store, "default", user.cache_folder)
    refs = [writer.add(it) for it in (*chunks, TEXT, chunks[-2], chunks[-1])]
    assert refs[-3:] == [refs[1], *refs[-5:-3]]
    assert all(map(writer.reuse, refs[::500] + refs[-2:]))
    writer.flush()
    sizes = [len(data) for data, _ in world.objects.values()]
    assert (len(sizes), sum(sizes)) == (3, writer.written_bytes)
    assert not world.holds(TEXT)

    user.bucket.requests.clear()
    assert list(PackReader(user.store).read_many(refs[: len(chunks)])) == chunks
    assert len(user.bucket.requests) < 20
    order = random.Random(1).choices(range(len(chunks)), k=3000)
    assert list(PackReader(user.store).read_many(refs[it] for it in order)) == [chunks[it] for it in order]
    with pytest.raises(ValueError, match="may have"):
        writer.add(bytes(MAX_CHUNK_BYTES + 1))


def test_chunks_are_shared_within_a_profile_only(world, user):
    (ref,) = add(user, A)
    assert add(user, A) == [ref]
    assert add(user, A, profile="other") != [ref]
    assert not may_reuse(user, ref, "other")
    (unknown,) = add(user, A, profile=None)
    assert ref != unknown != add(user, A, profile=None)[0]
    assert may_reuse(user, unknown)  # its session has been opened since
    assert not may_reuse(user, ChunkRef(pack=ref.pack, hash=hashlib.sha256(B).hexdigest()))


def test_a_worker_learns_the_packs_that_it_reuses(world, user):
    first, second = add(user, A, B)
    other = world.user("other")
    assert may_reuse(other, first)
    assert add(other, B) == [second]


def test_only_the_first_packs_are_checked_at_every_save(world, user, monkeypatch):
    monkeypatch.setattr(known_chunks, "ALWAYS_CHECKED_PACKS", 2)
    chunks = [make_chunk(number) for number in range(6)]
    refs = [add(user, it)[0] for it in chunks]
    assert add(user, *chunks) == refs
    user.bucket.requests.clear()
    assert add(user, *chunks) == refs
    assert [kind for kind, _ in user.bucket.requests] == ["list", "read", "read"]
    world.objects.clear()  # one loss makes it check them all
    assert list(PackReader(user.store).read_many(add(user, *chunks))) == chunks


@pytest.mark.parametrize("problem", ["lost", "truncated", "header", "index", "raw", "compressed", "swapped"])
def test_damage_is_named_and_the_next_save_heals_it(world, user, problem):
    refs, (other,) = add(user, TEXT, A), add(user, B)
    key = f"ns/packs/{refs[0].pack}"
    if problem == "lost":
        del world.objects[key]
    elif problem == "truncated":
        world.objects[key] = world.objects[key][0][:-1], 0
    elif problem == "swapped":
        world.objects[key] = world.objects[f"ns/packs/{other.pack}"]
    else:
        world.damage(key, {"header": 72, "index": 110, "raw": -1, "compressed": -len(A) - 3}[problem])
    with pytest.raises(MissingObjectError if problem == "lost" else DamagedObjectError) as caught:
        list(PackReader(world.user("reader").store).read_many(refs))
    assert key in str(caught.value)
    assert not may_reuse(user, refs[0])
    assert list(PackReader(user.store).read_many(add(user, TEXT, A))) == [TEXT, A]


@pytest.mark.parametrize("has_size", [True, False])
@pytest.mark.parametrize("claimed_size", [100, 4 * MAX_CHUNK_BYTES])
def test_a_chunk_cannot_expand_beyond_the_limit(user, has_size, claimed_size):
    data, builder = bytes(4 * MAX_CHUNK_BYTES), PackBuilder("0" * 32, NO_PROFILE)
    digest = hashlib.sha256(data)
    stored = zstandard.ZstdCompressor(write_content_size=has_size).compress(data)
    builder.add(digest.digest(), 0, stored, claimed_size)
    user.bucket.create(f"ns/packs/{builder.pack}", builder.encode())
    with pytest.raises(DamagedObjectError):
        PackReader(user.store).read(ChunkRef(pack=builder.pack, hash=digest.hexdigest()))


def test_a_reader_follows_a_pack_that_is_rewritten(world, user):
    tree = user.save("deleted", A, B)
    user.save("kept", B)
    user.delete("deleted")
    reader = PackReader(user.store)
    reader.read(tree.manifest)
    world.settle()
    assert reader.read(ChunkRef(pack=tree.manifest.pack, hash=hashlib.sha256(B).hexdigest())) == B
    with pytest.raises(
        DamagedObjectError, match=f"repacked/{tree.manifest.pack}/0+1 in the store lacks a chunk"
    ):
        reader.read(tree.manifest)


def test_a_pack_that_could_not_be_stored_is_never_referred_to(world, user, monkeypatch):
    def refuse(_size):
        raise StoreFullError

    monkeypatch.setattr(packs, "PACK_BYTES", 1)
    writer, world.check_room = PackWriter(user.store, "default", user.cache_folder), refuse
    writer.add(A)
    for _ in range(2):
        with pytest.raises(StoreFullError):
            writer.flush()
    world.check_room = lambda _: None
    assert PackReader(user.store).read(*add(user, A)) == A


@pytest.mark.parametrize("problem", ["garbage", "wrong rows", "not a folder"])
def test_a_broken_cache_costs_only_sharing(user, problem):
    add(user, A)
    (path,) = user.cache_folder.iterdir()
    if problem == "garbage":
        path.write_bytes(os.urandom(20_000))
    elif problem == "wrong rows":
        with sqlite3.connect(path) as database:
            database.execute("UPDATE packs SET pack = '../format'")
        database.close()
    else:
        user.cache_folder = path
    first, second, repeated = add(user, A, B, A)
    assert first == repeated
    assert list(PackReader(user.store).read_many([first, second])) == [A, B]
