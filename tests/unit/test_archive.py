"""Packing and unpacking, and how a client handles malformed or malicious archives."""

import errno
import io
import os
import random
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hermes_tasks.protocol import links, unpacking
from hermes_tasks.protocol.archive import (
    CHUNK_BYTES,
    END,
    FILE,
    FOLDER,
    HEADER,
    LINK,
    TOTAL,
    UNKNOWN_SIZE,
    ArchiveError,
    encode_record,
)
from hermes_tasks.protocol.packing import ContentPacker, Packer
from hermes_tasks.protocol.placement import resolve_target
from hermes_tasks.protocol.unpacking import ContentUnpacker, Unpacker


def file(name, mode=0o644):
    return encode_record(FILE, name, mode, 3) + b"new"


def link(name, text):
    return encode_record(LINK, name, size=len(text)) + text.encode()


def folder(name, *entries):
    return encode_record(FOLDER, name, 0o755) + b"".join(entries) + encode_record(END)


def unpack(target, stream, source="", is_trusted=False):
    with closing(Unpacker(str(target), is_trusted=is_trusted)) as unpacker:
        stream = encode_record(TOTAL, source) + stream
        for start in range(0, len(stream), 7):
            unpacker.feed(stream[start : start + 7])
        unpacker.commit()
        return unpacker


def copy(packer, unpacker, size=CHUNK_BYTES):
    with closing(unpacker):
        for chunk in packer.chunks(size):
            assert 0 < len(chunk) <= size
            unpacker.feed(chunk)
        unpacker.commit()


def describe(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {
        it.relative_to(root): (it.lstat().st_mode, it.lstat().st_mtime_ns, content(it))
        for it in [root, *root.rglob("*")]
    }


def links_in(root):
    return {str(it.relative_to(root)): os.readlink(it) for it in root.rglob("*") if it.is_symlink()}


@pytest.mark.parametrize("seed", range(8))
def test_any_tree_is_copied_exactly_and_again_over_its_copy(tmp_path, seed):
    chance, source, target = random.Random(seed), tmp_path / "source", tmp_path / "copy"
    source.mkdir()
    folders = [source]
    for number in range(40):
        path, kind = chance.choice(folders) / str(number), chance.choice(["file", "folder", "link"])
        if kind == "file":
            path.write_bytes(chance.randbytes(chance.choice([0, 1, 63, 64, 65, 3000])))
            path.chmod(chance.choice([0o400, 0o644, 0o755]))
        elif kind == "folder":
            path.mkdir(chance.choice([0o700, 0o755]))
            folders.append(path)
        else:
            path.symlink_to(chance.choice([".", "..", "../..", path.name, "missing", tmp_path, "/"]))
    for size in (chance.choice([1, 21, 64]), CHUNK_BYTES):
        for path in describe(source):
            os.utime(source / path, ns=(0, chance.randrange(-(10**17), 2 * 10**18)), follow_symlinks=False)
        copy(Packer(str(source)), Unpacker(str(target), is_trusted=True), size)
        assert describe(target) == describe(source)
    assert sorted(os.listdir(tmp_path)) == ["copy", "source"]


def test_content_of_unknown_size_survives_short_reads_and_writes():
    chance, received = random.Random(1), io.BytesIO()
    source = io.BytesIO(chance.randbytes(10_000))
    packer = ContentPacker(lambda size: source.read(chance.randint(1, size)))
    copy(packer, ContentUnpacker(lambda data: received.write(data[: chance.randint(1, 50)])), 100)
    assert (received.getvalue(), packer.done) == (source.getvalue(), 10_000)


def test_a_file_whose_size_is_made_up_is_read_to_its_end(tmp_path):
    copy(Packer("/proc/version"), Unpacker(str(tmp_path / "copy"), is_trusted=False))
    assert (tmp_path / "copy").read_bytes() == Path("/proc/version").read_bytes() != b""


BAD_STREAMS = {
    "a name that climbs": folder("", file("../../escaped")),
    "a folder that climbs": folder("", folder("..", folder("..", file("escaped")))),
    "a name with a NUL": folder("", file("a\0b")),
    "no name": folder("", file("")),
    "a file through a link": folder("", link("a", "b"), file("a")),
    "a folder through a link": folder("", link("a", "."), folder("a", file("b"))),
    "a link for the whole": link("", "elsewhere"),
    "an endless link": folder("", encode_record(LINK, "a", size=2**40)),
    "an empty link": folder("", link("a", "")),
    "a link with a NUL": folder("", link("a", "/usr/bin/\0")),
    "a file among pieces": encode_record(FILE, size=UNKNOWN_SIZE) + file("a"),
    "an unknown kind": folder("", encode_record(b"?", "a")),
    "too deep": encode_record(FOLDER, "a", 0o755) * 200,
    "too short": folder("", file("a"))[:-1],
    "too long": file("") + file("second"),
}


@pytest.mark.parametrize("stream", BAD_STREAMS.values(), ids=BAD_STREAMS)
def test_a_bad_stream_writes_nothing(tmp_path, stream):
    with pytest.raises((ArchiveError, FileExistsError)):
        unpack(tmp_path / "a/b/copy", stream)
    assert os.listdir(tmp_path) == []


def test_the_sender_chooses_neither_the_destination_nor_a_setuid_bit(tmp_path):
    with pytest.raises(ArchiveError):
        unpack(tmp_path / "copy", folder("", file(str(tmp_path / "absolute"))))
    unpack(tmp_path / "copy", HEADER.pack(FILE, 0o6755, 5, 0, 0) + b"other")
    assert [(it.name, it.stat().st_mode & 0o7777) for it in tmp_path.iterdir()] == [("copy", 0o755)]


def test_even_a_trusted_archive_cannot_write_through_its_own_link(tmp_path):
    (tmp_path / "outside").mkdir()
    for text, entry in [("outside", folder("a", file("b"))), ("outside/new", file("a"))]:
        with pytest.raises(FileExistsError):
            unpack(tmp_path / "copy", folder("", link("a", f"{tmp_path}/{text}"), entry), is_trusted=True)
    assert list(tmp_path.rglob("*")) == [tmp_path / "outside"]


def test_links_are_kept_unless_they_could_expose_a_file_of_this_machine(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to("../secret")
    kept = {
        "sub/up": "..",
        "sub/near": "../a",
        "loop": "loop",
        "dangling": "no/such/file",
        "python": sys.executable,
        "other python": "/opt/conda/envs/other/bin/python3.9",
        "program": "/usr/bin/env",
        "null": "/dev/null",
        "foreign": "/only-in-the-environment/data",
    }
    skipped = {
        "sub/far": "../../secret",
        "root": "/",
        "parent": "..",
        "chained": "sub/up/..",
        "absolute": f"{tmp_path}/secret",
        "not there yet": f"{tmp_path}/next-download",
        "variables": "/proc/self/environ",
        "climbing": "/usr/bin/../../etc/passwd",
        "climbing from nowhere": "/only-in-the-environment/../etc/passwd",
        "software folder": "/usr/share/doc",
        "disguised": f"{tmp_path}/bin/python",
        "beside the source": f"{tmp_path}/source2",
    }
    into_source = {"sub/absolute": f"{tmp_path}/source/a", "top": f"{tmp_path}/source"}
    every = {**kept, **skipped, **into_source}
    inner = [link(name[4:], text) for name, text in every.items() if "/" in name]
    outer = [link(name, text) for name, text in every.items() if "/" not in name]
    stream = folder("", file("a"), folder("sub", *inner), *outer)

    assert len(unpack(tmp_path / "copy", stream, f"{tmp_path}/source").skipped) == len(skipped)
    assert links_in(tmp_path / "copy") == {**kept, "sub/absolute": "../a", "top": "."}
    assert unpack(tmp_path / "trusted", stream, is_trusted=True).skipped == []
    assert links_in(tmp_path / "trusted") == every


def test_a_top_level_folder_that_the_download_creates_is_this_machines():
    link_to_neighbour = ("/new-downloads/other-user/report", "report", "/workspace/out")
    assert links.make_safe(*link_to_neighbour, "/new-downloads/user/out") is None


def test_no_folder_is_created_through_a_dangling_link(tmp_path):
    (tmp_path / "door").symlink_to("missing")
    for destination, name in [("door/", "a"), ("door/sub/a", "a"), ("door", "")]:
        with pytest.raises(FileNotFoundError):
            resolve_target(f"{tmp_path}/{destination}", name)
    assert resolve_target(f"{tmp_path}/door", "a") == f"{tmp_path}/door"


def test_a_link_that_replaces_an_entry_during_the_packing_is_not_followed(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    (tmp_path / "source/sub").mkdir(parents=True)

    def replace_with_link(path):
        if packer is not None:
            os.rmdir(path)
            os.symlink(tmp_path / "private", path)
        return True

    packer = None
    packer = Packer(str(tmp_path / "source"), replace_with_link)
    with pytest.raises(OSError, match="source/sub") as raised:
        list(packer.chunks())
    assert raised.value.errno in (errno.ELOOP, errno.ENOTDIR)


def test_a_link_that_is_already_there_is_never_followed(tmp_path):
    outside, copy = tmp_path / "outside", tmp_path / "copy"
    for path in (outside, copy):
        path.mkdir()
    (outside / "kept").write_text("old")
    (copy / "door").symlink_to(outside)
    (copy / "hatch").symlink_to(outside / "kept")
    with pytest.raises(ArchiveError, match="door is not a folder"):
        unpack(copy, folder("", file("first"), folder("door", file("kept")), file("last")))
    assert sorted(os.listdir(copy)) == ["door", "hatch"]
    unpack(copy, folder("", file("hatch")))
    assert ((copy / "hatch").read_text(), (outside / "kept").read_text()) == ("new", "old")


def test_entries_and_skip_notices_are_bounded(tmp_path, monkeypatch):
    stream = folder("", *(link(str(it), "/") for it in range(50)))
    assert unpack(tmp_path / "copy", stream).skipped[15:] == ["35 more were left out."]
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 50)
    with pytest.raises(ArchiveError, match="at most 50"):
        unpack(tmp_path / "copy", stream)


def test_a_file_that_shrinks_is_not_passed_off_as_whole(tmp_path):
    (tmp_path / "log").write_bytes(bytes(3 * CHUNK_BYTES))
    chunks = Packer(str(tmp_path / "log")).chunks()
    next(chunks)
    (tmp_path / "log").write_bytes(b"")
    with pytest.raises(ArchiveError, match="became shorter"):
        list(chunks)
