import hashlib
import os
import random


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
