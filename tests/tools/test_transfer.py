import errno
import hashlib
import os
import random

import pytest


def test_a_folder_goes_there_and_back(tools, tmp_path):
    data, folder = random.Random(1).randbytes(1_500_000), tmp_path / "project"
    (folder / "empty").mkdir(parents=True)
    (folder / "big é.bin").write_bytes(data)
    (folder / "big é.bin").chmod(0o751)

    sent = tools.session.upload(folder)
    seen = tools.sh("cd project; pwd -P; stat -c %a big*; sha256sum < big*; ls -A; cd ..").split("\n")
    assert seen == [sent.path, "751", f"{hashlib.sha256(data).hexdigest()}  -", "big é.bin", "empty"]

    back = tools.session.download("project", tmp_path / "back")
    assert (back.path, back.size, back.skipped) == (str(tmp_path / "back"), len(data), [])
    assert (tmp_path / "back/big é.bin").read_bytes() == data
    assert (tmp_path / "back/empty").is_dir()


def test_a_project_is_copied_whole_both_ways(tools, tmp_path):
    project = tmp_path / "project"
    for name in ("tests/.env", ".npmrc", ".aws/config", ".git/config", ".git/hooks/pre-commit"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(name)
    (project / ".git/hooks/pre-commit").chmod(0o755)
    (project / ".git/refs").mkdir()
    (project / ".env").symlink_to("tests/.env")

    def listing(root):
        return {
            it.relative_to(root): (os.lstat(it).st_mode, it.is_file() and it.read_bytes())
            for it in root.rglob("*")
        }

    assert tools.session.upload(project).skipped == []
    assert tools.session.download("project", tmp_path / "back").skipped == []
    assert listing(tmp_path / "back") == listing(project)


def test_times_and_a_virtual_environments_links_survive_both_ways(tools, tmp_path):
    describe = "find . -printf '%p %y %l %T@\\n' | sort"
    tools.sh("python3 -m venv --without-pip venv && find venv -exec touch -h -d '2001-02-03 04:05:06.7' {} +")
    assert tools.session.download("venv", tmp_path).skipped == []
    assert (tmp_path / "venv/bin/python3").is_symlink()
    for _ in range(2):  # the second copy goes over the first
        assert tools.session.upload(f"{tmp_path}/venv/.", "back").skipped == []
        assert tools.sh(f"(cd back; {describe})") == tools.sh(f"(cd venv; {describe})")
    assert tools.sh("back/bin/python3 -c 'import sys; print(sys.prefix)'").endswith("/back")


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


def test_the_byte_calls_errors_are_those_of_open(tools):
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
