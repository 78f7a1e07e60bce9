"""`read_bytes` and `write_bytes` on every backend."""

import errno
import hashlib
import random

import pytest


def test_bytes_are_exact_and_unmasked(tools):
    session = tools.session
    data = b"ghp_" + b"a1B2" * 9 + b" s3cret\x1b[0m\r\n" + random.Random(1).randbytes(1_500_000) + b" \n\n"
    assert session.write_bytes("new/folder/é.bin", data) == len(data)
    assert tools.sh("sha256sum < new/folder/é.bin") == f"{hashlib.sha256(data).hexdigest()}  -"
    assert session.read_bytes("new/folder/é.bin") == data

    tools.sh("echo old > script; chmod 750 script; ln -s script link; touch plain")
    session.write_bytes("link", b"")
    session.write_bytes("fresh", bytearray(b"x"))
    assert (session.read_bytes("link"), session.read_bytes("fresh")) == (b"", b"x")
    assert (
        tools.sh("stat -c %a script; readlink link; stat -c %a fresh plain | uniq | wc -l")
        == "750\nscript\n1"
    )


def test_errors_are_those_of_open(tools):
    tools.sh("mkdir folder; echo old > fixed; chmod 444 fixed; mkfifo pipe")
    read, write = tools.session.read_bytes, lambda path: tools.session.write_bytes(path, b"new")
    for use, path, kind, code in [
        (read, "missing", FileNotFoundError, errno.ENOENT),
        (read, "folder", IsADirectoryError, errno.EISDIR),
        (read, "pipe", OSError, errno.EINVAL),
        (write, "folder", IsADirectoryError, errno.EISDIR),
        (write, "fixed", PermissionError, errno.EACCES),
        (write, "fixed/below/it", NotADirectoryError, errno.ENOTDIR),
    ]:
        with pytest.raises(kind) as raised:
            use(path)
        assert (type(raised.value), raised.value.errno, raised.value.filename) == (kind, code, path)
    assert tools.sh("cat fixed; ls -A . folder | xargs") == "old\n.: fixed folder pipe folder:"
