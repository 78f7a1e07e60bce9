"""The worker refuses a listing that no correct guest sends, and one that is past a limit."""

import hashlib
import io

import pytest

from hermes_tasks.protocol import trees
from hermes_tasks.protocol.trees import CHUNK_BYTES, FILE, FOLDER, STAMP, STATUS, SYMLINK
from hermes_tasks.snapshots import listing
from hermes_tasks.snapshots.listing import (
    InvalidListingError,
    ListingLimits,
    ListingReader,
    TreeTooLargeError,
)

KNOWN = [(b"known", STAMP.pack(5, 0, 0, 1), 3, b"c" * 36, b"p" * 16)]


def entry(name, kind=FILE, depth=0, flags=0, size=0, inode=1, mode=0o644):
    return STATUS.pack(kind, flags, depth, len(name), mode, 0, 0, size, 0, 0, inode) + name


def extent(data, offset=0):
    return trees.EXTENT + trees.EXTENT_HEADER.pack(offset, len(data)) + data


def read(*records, **limits):
    source = io.BytesIO(b"".join(records) + trees.END + b"\0")
    reader = ListingReader(
        source, ListingLimits(**limits), lambda it: (hashlib.sha256(it).digest(), bytes(16)), KNOWN
    )
    return [entry for entry, _, _ in reader]


INVALID = {
    **{f"name {it[:9]}": [entry(it)] for it in (b"", b".", b"..", b"/etc", b"a/b", b"a\0b", b"n" * 1024)},
    "twice": [entry(b"a"), entry(b"a", FOLDER)],
    "unsorted": [entry(b"b"), entry(b"a")],
    "in no folder": [entry(b"a", depth=1)],
    "in a file": [entry(b"a", FOLDER), entry(b"b"), entry(b"c", depth=1)],
    "in a symlink": [extent(b"/"), entry(b"a", SYMLINK), entry(b"etc", depth=1)],
    "long path": [entry(b"n" * 1000, FOLDER, depth) for depth in range(40)],
    "device": [entry(b"a", b"c")],
    "mode": [entry(b"a", mode=0o100644)],
    "no target": [entry(b"a", SYMLINK)],
    "long target": [extent(b"t" * 4096), entry(b"a", SYMLINK)],
    "target with a hole": [extent(b"t", 1), entry(b"a", SYMLINK)],
    "folder with content": [extent(b"x"), entry(b"a", FOLDER)],
    "content alone": [extent(b"x")],
    "past the end": [extent(b"xx"), entry(b"a", size=1)],
    "overlap": [extent(b"xx"), extent(b"x", 1)],
    "across chunks": [extent(b"xx", CHUNK_BYTES - 1)],
    "huge extent": [trees.EXTENT + trees.EXTENT_HEADER.pack(0, 2**32 - 1)],
    "huge file": [entry(b"a", size=2**63)],
    "not known": [entry(b"other", flags=trees.IS_KNOWN, size=5)],
    "known with another stamp": [entry(b"known", flags=trees.IS_KNOWN, size=6)],
    "link to nothing": [entry(b"a"), entry(b"b", flags=trees.IS_REPEATED)],
}


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_listing_is_refused(case):
    with pytest.raises(InvalidListingError):
        read(*INVALID[case])


@pytest.mark.parametrize(
    ("records", "limits"),
    [
        ([entry(b"a"), entry(b"b")], {"entries": 1}),
        ([entry(b"n" * 101)], {"metadata_bytes": 100}),
        ([extent(b"x", offset) for offset in range(3)], {"content_bytes": 8192}),
        ([entry(b"known", flags=trees.IS_KNOWN, size=5)], {"content_bytes": 8192}),
        ([extent(b"x"), entry(b"a", size=CHUNK_BYTES)], {"chunk_bytes": 8192}),
    ],
)
def test_a_listing_past_a_limit_is_refused_without_reading_on(records, limits):
    with pytest.raises(TreeTooLargeError):
        read(*records, b"?" * 100, **limits)


def test_hard_links_are_found_beyond_what_memory_holds_and_count_once(monkeypatch):
    monkeypatch.setattr(listing, "_MAX_LINKS_IN_MEMORY_BYTES", 1)
    files = [(b"a", b"1", 1), (b"b", b"2", 2), (b"c", b"1", 1), (b"d", b"2", 2), (b"e", b"3", 2)]
    records = [
        extent(data) + entry(name, flags=trees.HAS_LINKS, size=1, inode=inode) for name, data, inode in files
    ]
    assert [it.link for it in read(*records, content_bytes=3 * 4096)] == [b"", b"", b"a", b"b", b""]


def test_holes_and_zeros_give_the_same_entry():
    size = 2 * CHUNK_BYTES + 10
    dense = [extent(bytes(CHUNK_BYTES)), extent(b"\0x".ljust(CHUNK_BYTES, b"\0"), CHUNK_BYTES)]
    assert read(*dense, entry(b"a", size=size)) == read(extent(b"x", CHUNK_BYTES + 1), entry(b"a", size=size))
