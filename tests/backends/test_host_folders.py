"""Files and folders of the host that are mounted into a container or a sandbox."""

import os
import subprocess
from contextlib import closing

import pytest

from hermes_tasks import HermesTasksError
from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools, profile
from support.sites import on


@pytest.fixture
def host():
    with open_folder() as folder:
        for name in ("project", "shared"):
            (folder / name).mkdir()
            (folder / name / ".env").write_text("PORT=1\n")
            (folder / name / ".env.example").write_text("PORT=0\n")
        yield folder


@on("docker", "confined")
def test_the_hosts_secrets_stay_refused_and_the_environments_own_do_not(site, fleet, host, tmp_path):
    project, shared = host / "project", host / "shared"
    if site.pool == "docker":
        mounts = {"docker_volumes": [f"{project}:{project}", f"{shared}:{shared}:ro"]}
    else:
        mounts = {"confine_paths": [str(shared)]}
    fleet.worker(profiles=profile(cwd=str(project), **mounts))
    with closing(fleet.client().session("s")) as session:
        tools = Tools(session)
        tools.sh(f"echo PORT=2 > /tmp/.env; ln -s {shared}/.env /tmp/link")
        paths = (".env", f"{shared}/.env", "/tmp/link", f"{shared}/.env.example", "/tmp/.env")
        assert [tools.read_file(path=it).status for it in paths] == ["denied"] * 3 + ["ok"] * 2
        assert tools.search_files(pattern="PORT", path=str(shared)).value["total_count"] == 1
        skipped = ["'.env' is a sensitive path of the host, and was left out."]
        assert session.download(".", tmp_path / "copy").skipped == skipped

        # An upload brings a new project's settings along, and replaces none that the host has.
        (tmp_path / "copy/.env").write_text("PORT=3\n")
        assert session.upload(tmp_path / "copy", "new").skipped == []
        assert session.upload(f"{tmp_path}/copy/.").skipped == skipped
        with pytest.raises(HermesTasksError, match="is refused"):
            session.upload(tmp_path / "copy/.env")
        assert [(project / it).read_text() for it in (".env", "new/.env")] == ["PORT=1\n", "PORT=3\n"]


@on("docker")
def test_a_file_that_is_mounted_by_itself_is_written_in_place(site, host, tmp_path):
    small = host / "small"
    small.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", small], check=True)
    try:
        file = small / "app.conf"
        file.write_text("workers 1\n")
        file.chmod(0o666)
        volumes = [f"{file}:/workspace/my app.conf", f"{file}:/opt/app.conf", f"{file}:/opt/fixed:ro"]
        (host / "shared").chmod(0o777)
        volumes.append(f"{host}/shared:/workspace/shared")
        with open_folder() as folder, closing(Fleet(folder, site)) as fleet:
            # This user can make no file in /opt.
            fleet.worker(profiles=profile(docker_volumes=volumes, docker_user="1234"))
            with closing(fleet.client().session("s")) as session:
                edit_in_place(Tools(session), file)
                upload_in_place(Tools(session), file, tmp_path)
                assert sorted(os.listdir(host / "shared")) == [".env", ".env.example", "data"]
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


def edit_in_place(tools, file):
    inode = os.stat(file).st_ino
    for path in ("my app.conf", "/opt/app.conf"):
        assert tools.write_file(path=path, content="workers 100\n").status == "ok"
        assert tools.patch(path=path, old_string="100", new_string="2").status == "ok"
        assert (file.read_text(), os.stat(file).st_ino) == ("workers 2\n", inode)

    undone = "*** Update File: my app.conf\n-workers 2\n+workers 300\n*** Add File: /opt/new\n+x"
    failures = [
        tools.write_file(path="my app.conf", content="x" * 100_000),
        tools.patch(mode="patch", patch=undone),
        tools.write_file(path="/opt/fixed", content="x"),
    ]
    assert [it.error.message.partition(":")[0] for it in failures] == [
        "No space left on device",
        "Permission denied",
        "The file is read-only",
    ]
    assert (file.read_text(), tools.sh("ls -A")) == ("workers 2\n", "my app.conf\nshared")


def upload_in_place(tools, file, project):
    before, source, upload = os.stat(file), project / "my app.conf", tools.session.upload
    for path, text in [("my app.conf", "workers 1000\n"), ("/opt/app.conf", "workers 3\n")]:
        source.write_text(text)
        upload(source, path)
        assert file.read_text() == text
    tools.session.write_bytes("/opt/app.conf", b"workers 5\n")
    assert tools.session.read_bytes("my app.conf") == b"workers 5\n"
    tools.session.write_bytes("my app.conf", b"workers 3\n")
    for path, words in [("my app.conf", "No space left"), ("/opt/fixed", "Read-only file system")]:
        with pytest.raises(OSError, match=words):
            tools.session.write_bytes(path, bytes(100_000))

    # A project that has a mounted file and a mounted folder in it goes in whole or not at all.
    (project / "shared/data").mkdir(parents=True)
    (project / "shared/data/a").write_text("a")
    (project / "main.py").write_text("b")
    source.write_text("x" * 100_000)
    with pytest.raises(HermesTasksError, match=r"No space left on device: /workspace/my app\.conf"):
        upload(f"{project}/.")
    with pytest.raises(HermesTasksError, match=r"(?i)read-only.*/opt/fixed"):
        upload(source, "/opt/fixed")
    source.unlink()
    source.symlink_to("main.py")
    with pytest.raises(HermesTasksError, match="is a mount point"):
        upload(f"{project}/.")
    assert (file.read_text(), tools.sh("ls -A; ls shared")) == ("workers 3\n", "my app.conf\nshared")

    source.unlink()
    source.write_text("workers 4\n")
    upload(f"{project}/.")
    assert (file.read_text(), tools.sh("cat shared/data/a main.py")) == ("workers 4\n", "ab")
    assert (os.stat(file).st_ino, os.stat(file).st_mode) == (before.st_ino, before.st_mode)
    assert tools.sh("find . /tmp -name '.hermes-*.*'") == ""
