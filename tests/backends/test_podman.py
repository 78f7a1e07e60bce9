"""The Docker backend on a real Podman, whose daemon has no lasting id."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hermes_tasks.backends import docker_daemon
from support.docker_site import Podman, backend_on
from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools, profile

WORKSPACE = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def podman():
    with Podman() as site:
        yield site


@pytest.fixture
def backend(podman, monkeypatch):
    with backend_on(podman, monkeypatch) as backend:
        yield backend
    podman.clear()


def test_a_session_keeps_its_environment_and_files_through_a_restart_and_a_prune(podman, backend):
    with open_folder() as folder, closing(Fleet(folder, site=podman)) as fleet:
        first = fleet.worker("first", profiles=profile())
        tools = Tools(fleet.client().session("s"))
        tools.sh("export A=1; echo kept > file")
        first.stop()
        assert podman.client.volumes.prune()["VolumesDeleted"] == [docker_daemon.MARKER]
        fleet.worker("second", profiles=profile(), state="other")
        result = tools.terminal(command="echo $A; cat file")
        assert (result.value["output"], result.notices) == ("1\nkept", [])
        tools.session.close()
        (workspace,) = backend.workspaces()
        assert ([workspace], backend.workspace_modified(workspace) > 0) == (podman.workspaces(fleet), True)
        assert Tools(fleet.client().session("s")).sh("cat file") == "kept"


def test_workers_that_race_agree_on_the_place_and_a_prune_does_not_change_it(podman, backend):
    with ThreadPoolExecutor(6) as threads:
        places = set(threads.map(lambda _: backend.place(), range(6)))
    assert podman.client.volumes.prune()["VolumesDeleted"] == [docker_daemon.MARKER]
    assert (places, backend.workspaces()) == ({backend.place()}, [])


def test_the_place_outlasts_a_new_host_name_while_any_volume_does(podman, backend, monkeypatch):
    place = backend.place()
    monkeypatch.setattr(docker_daemon, "_derive_identity", lambda _: "renamed")
    assert backend.place() == place
    with docker_daemon.docker_client() as client:
        client.volumes.create("a-workspace", labels=docker_daemon.identity_labels(client))
        client.api.remove_volume(docker_daemon.MARKER)
    assert backend.place() == place


def test_a_volume_without_labels_is_a_workspace_of_its_own_namespace_only(podman, backend):
    for namespace in ("hermes", "hermes-other"):
        podman.client.volumes.create(f"hermes-tasks-{namespace}-{WORKSPACE}")
    assert backend.workspaces() == [WORKSPACE]
