"""A release's workspaces keep all their files, and the environments that it left running are replaced."""

import json
import os
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from hermes_tasks import Client
from support.docker_site import IMAGE
from support.machine import Sleeper, open_folder
from support.sessions import Tools
from support.sites import on
from support.waiting import eventually
from upgrade.releases import UpgradedFleet

PROFILES = {"default": {}, "warm": {"terminal": {"warm_pool": 1}}}
OTHER_NAME_OF_IMAGE = f"docker.io/library/{IMAGE}"
on_each = on("local", "confined", "docker", "ssh")


def make_project(folder):
    for name in ("src/naïve names", "empty", ".git"):
        (folder / name).mkdir(parents=True)
    (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (folder / "src/naïve names/a b.txt").write_bytes(b"caf\xe9\r\nno newline")
    (folder / "data.bin").write_bytes(random.Random(1).randbytes(300_000))
    (folder / "run.sh").write_text("#!/bin/sh\n")
    (folder / "run.sh").chmod(0o755)
    (folder / "link").symlink_to("run.sh")
    return folder


def contents(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), os.access(path, os.X_OK))

    return {path.relative_to(folder): content(path) for path in folder.rglob("*")}


def identity_files(fleet):
    return {it.name: it.read_bytes() for it in (fleet.folder / "state").iterdir() if it.is_file()}


@pytest.fixture(scope="module")
def upgraded(release, site):
    with open_folder() as folder, closing(UpgradedFleet(release, folder, site)) as fleet:
        project, jobs = make_project(folder / "project"), {"running": Sleeper(), "unused": Sleeper()}
        fleet.start_old_worker(profiles=PROFILES).ready()
        eventually(lambda: old_status(fleet)["workers"][0]["warm"], "the warm pool to fill")
        image = OTHER_NAME_OF_IMAGE if site.terminal["backend"] == "docker" else None
        started = fleet.old_gateway("store_workspaces", project=project, jobs=jobs, image=image)
        fleet.stop_workers()
        environments = {it["session"]: it["id"] for it in old_status(fleet)["environments"]}
        assert set(environments.values()) <= set(site.environments(fleet))
        assert [it.count() for it in jobs.values()] == [1, 1]
        files = identity_files(fleet)
        fleet.worker(profiles=PROFILES)
        fleet.beat()
        yield SimpleNamespace(
            fleet=fleet,
            client=fleet.client(),
            listed_at_start=list(fleet.client().sessions()),
            project=project,
            jobs=jobs,
            started=started,
            environments=environments,
            identity_files=files,
        )
    site.clear()


def old_status(fleet):
    return json.loads(fleet.old_command("status", "--json"))


def assert_whole(upgraded, session, folder):
    assert Tools(session).sh("echo again >> name; cat name; ls -A") == f"{session.id}\nagain\nname\nproject"
    session.download("project", folder / "copy")
    assert contents(folder / "copy") == contents(upgraded.project)


def wait_until_gone(upgraded, site, name):
    eventually(lambda: not upgraded.jobs[name].count(), "the release's job to be killed")
    old = upgraded.environments[name]
    eventually(lambda: old not in site.environments(upgraded.fleet), "the release's environment to go")


@on_each
def test_the_open_and_the_closed_sessions_are_listed(upgraded):
    listed = sorted((it.profile, it.id) for it in upgraded.listed_at_start)
    assert listed == [*(("default", it) for it in ("closed", "open", "running", "unused")), ("warm", "warm")]


@on_each
@pytest.mark.parametrize(("name", "profile"), [("open", "default"), ("closed", "default"), ("warm", "warm")])
def test_a_session_has_its_files(upgraded, name, profile, tmp_path):
    assert_whole(upgraded, upgraded.client.session(name, profile=profile, create=False), tmp_path)


@on_each
def test_a_running_environment_is_replaced_with_a_notice(upgraded, site, tmp_path):
    tools = Tools(upgraded.client.session("running"))
    first = tools.terminal(command='echo "[$STAGE]"; cat name')
    assert (first.status, first.value["output"]) == ("ok", "[]\nrunning")
    (notice,) = first.notices
    assert "another version of hermes-tasks had started it. The workspace's files are kept" in notice
    assert ("system packages" in notice) == (site.terminal["backend"] == "docker")
    assert "exported variables are reset. Background processes are gone" in notice
    wait_until_gone(upgraded, site, "running")

    polled = tools.process(action="poll", session_id=upgraded.started["running"]["session_id"])
    assert (polled.value["status"], polled.notices) == ("not_found", [])
    assert_whole(upgraded, tools.session, tmp_path)
    assert "Traceback" not in upgraded.fleet.workers[-1].log


@on_each
def test_closing_a_session_ends_the_releases_environment_and_keeps_the_files(upgraded, site, tmp_path):
    upgraded.client.session("unused").close()
    wait_until_gone(upgraded, site, "unused")
    assert_whole(upgraded, upgraded.client.session("unused"), tmp_path)


@on_each
def test_the_state_folder_keeps_its_id_and_its_known_hosts(upgraded, site):
    Tools(upgraded.client.session("new")).sh("true")
    before, now = upgraded.identity_files, identity_files(upgraded.fleet)
    for name in ["id", "known_hosts"] if site.terminal["backend"] == "ssh" else ["id"]:
        assert now[name] == before[name]


@on("docker")
def test_a_session_keeps_its_image_and_a_warm_pools_volume(upgraded, site):
    Tools(upgraded.client.session("open")).sh("true")
    (environment,) = [it["id"] for it in upgraded.fleet.environments() if it["session"] == "open"]
    container = site.client.containers.get(f"hermes-tasks-{environment}")
    assert container.attrs["Config"]["Image"] == OTHER_NAME_OF_IMAGE
    assert site.client.volumes.list(filters={"label": "hermes-tasks.files-in"})


@pytest.mark.usefixtures("no_process_is_left")
def test_an_embedded_stack_has_the_files_of_its_state_folder(release, short_path):
    release.run("store_embedded", state_dir=short_path)
    with Client.embedded(state_dir=short_path) as client:
        assert [Tools(client.session(name)).sh("cat name") for name in ("open", "closed")] == [
            "open",
            "closed",
        ]
        # It was made on the plain machine, and now runs in a sandbox.
        assert Tools(client.session("open")).sh("venv/bin/answer") == "42"
