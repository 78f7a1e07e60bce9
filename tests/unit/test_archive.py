"""How a client handles malformed or malicious archives."""

import os
from contextlib import closing

import pytest

from hermes_tasks.protocol import archive
from hermes_tasks.protocol.archive import (
    END,
    FILE,
    FOLDER,
    LINK,
    TOTAL,
    ArchiveError,
    Packer,
    Unpacker,
    encode_record,
)


def file(name, mode=0o644):
    return encode_record(FILE, name, mode, 3) + b"new"


def link(name, text):
    return encode_record(LINK, name, size=len(text)) + text.encode()


def folder(name, *entries):
    return encode_record(FOLDER, name, 0o755) + b"".join(entries) + encode_record(END)


def unpack(target, stream):
    with closing(Unpacker(str(target), is_trusted=False)) as unpacker:
        stream = encode_record(TOTAL) + stream
        for start in range(0, len(stream), 7):
            unpacker.feed(stream[start : start + 7])
        unpacker.commit()
        return unpacker


BAD_STREAMS = {
    "a name that climbs": folder("", file("../../escaped")),
    "a folder that climbs": folder("", folder("..", folder("..", file("escaped")))),
    "a name with a NUL": folder("", file("a\0b")),
    "no name": folder("", file("")),
    "a file through a link": folder("", link("a", "b"), file("a")),
    "a folder through a link": folder("", link("a", "."), folder("a", file("b"))),
    "a link for the whole": link("", "elsewhere"),
    "an endless link": folder("", encode_record(LINK, "a", size=2**40)),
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
    unpack(tmp_path / "copy", archive.HEADER.pack(FILE, 0o6755, 5, 0) + b"other")
    assert [(it.name, it.stat().st_mode & 0o7777) for it in tmp_path.iterdir()] == [("copy", 0o755)]


def test_only_links_that_stay_inside_are_kept(tmp_path):
    inner = folder("sub", link("up", ".."), link("near", "../a"), link("far", "../../a"))
    outward = [link("root", "/"), link("parent", ".."), link("chained", "sub/up/.."), link("empty", "")]
    unpacker = unpack(tmp_path / "copy", folder("", file("a"), inner, *outward))
    assert sorted(os.listdir(tmp_path / "copy")) == ["a", "sub"]
    assert sorted(os.listdir(tmp_path / "copy/sub")) == ["near", "up"]
    assert len(unpacker.skipped) == 5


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
    monkeypatch.setattr(archive, "MAX_ENTRIES", 50)
    with pytest.raises(ArchiveError, match="at most 50"):
        unpack(tmp_path / "copy", stream)


def test_a_file_that_shrinks_is_not_passed_off_as_whole(tmp_path):
    (tmp_path / "log").write_bytes(bytes(3 * archive.CHUNK_BYTES))
    chunks = Packer(str(tmp_path / "log")).chunks()
    next(chunks)
    (tmp_path / "log").write_bytes(b"")
    with pytest.raises(ArchiveError, match="became shorter"):
        list(chunks)
