"""Which folder is a session's home in a container, and the links to earlier paths there."""

import json
from contextlib import closing

import pytest

from hermes_tasks.backends.docker import DockerBackend
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.terminal import Terminal
from support.docker_site import IMAGE, backend_on
from support.guests import Guests
from support.sessions import Tools, profile
from support.sites import on
from support.trees import Transfers

pytestmark = on("docker")
OLD = f"/srv/state/workspaces/hermes/{'0' * 32}"
ADD_USER = """echo dev:x:1500:1500::/home/dev:/bin/bash >> /etc/passwd; mkdir -p /home/dev/.config
echo image | tee /home/dev/.profile /home/dev/.config/settings /root/.profile; chown -R 1500 /home/dev"""


@pytest.fixture(scope="module")
def image(site):
    container = site.client.containers.run(IMAGE, ["bash", "-c", ADD_USER], detach=True, network_mode="none")
    container.wait()
    container.commit("with-homes")
    container.remove()
    yield "with-homes"
    site.client.images.remove("with-homes", force=True)


@pytest.fixture
def start(site, image, monkeypatch, short_path):
    with backend_on(site, monkeypatch) as backend, closing(Guests(short_path)) as guests:

        def start(**terminal):
            settings = Terminal(**site.terminal | {"docker_image": image} | terminal)
            return guests.start(backend=DockerBackend(backend.context, settings))

        yield start
    site.clear()


def with_earlier_paths(**paths):
    return {"state": json.dumps({"earlier_paths": paths})}


@pytest.mark.parametrize(("user", "home"), [(None, "/root"), ("dev", "/home/dev"), ("4321", "/tmp/home")])
def test_each_kind_of_user_has_a_home_and_reaches_the_earlier_paths(start, user, home):
    guest, in_home = start(docker_user=user), f"{home}/.local/state/workspaces/hermes/{'0' * 32}"
    assert guest.load(with_earlier_paths(workspace=[OLD, in_home], home=["/home/session"])) == []
    assert guest.run(f"touch /tmp/file; realpath ~ /home/session {OLD} {in_home}").split() == [
        *(home, home),
        *("/workspace", "/workspace"),
    ]
    assert (guest.export().home, guest.export().is_home_empty) == ("ephemeral", True)
    guest.run("echo mine >> ~/.profile")
    assert not guest.export().is_home_empty


def test_a_hosts_folder_is_neither_saved_nor_given_links(start, short_path):
    host = short_path / "host"
    host.mkdir()
    inside = start(docker_volumes=[f"{host}:/root/.aws"])
    inside.run("touch ~/.aws/credentials")
    assert inside.export().is_home_empty
    guest = start(docker_volumes=[f"{host}:/root", f"{host}:/srv"])
    assert guest.export().home == "none"
    guest.run("touch file")
    (notice,) = guest.load({"state": json.dumps({"paths": {"workspace": OLD}})})
    assert f"was at {OLD}" in notice
    guest.backend.link_folders(guest.id, {OLD: "/workspace", "/usr/lib/python311.zip": "/workspace"})
    assert [it.name for it in host.iterdir()] == ["credentials"]
    assert guest.run("test -e /usr/lib/python311.zip || echo missing") == "missing"


def test_trees_keep_owners_and_only_what_differs_from_the_image(start, short_path):
    transfers, first = Transfers(short_path), start(container_persistent=False)
    options = {"workspace": "root", "place": "here", "cancel_scope": CancelScope()}

    def save(guest, part):
        return transfers.save(guest.connection, part, profile="default", parent=None, **options)

    assert save(first, "home").entries == 0
    first.run("mkdir -m 700 data; echo x > data/f; ln -s f data/l; chown -hR 70:71 data; chmod 4750 data/f")
    first.run("echo mine >> ~/.profile; mkdir -p ~/.cache/pip ~/bin; touch ~/.cache/pip/wheel ~/bin/tool")
    workspace, home = save(first, "workspace"), save(first, "home")
    assert home.entries == 4

    second = start(container_persistent=False)
    image_files = second.run("ls -A ~").split()
    for part, tree in (("workspace", workspace), ("home", home)):
        transfers.restore(second.connection, part, tree, current=None, **options)
        assert save(second, part) == tree
    assert second.run("stat -c '%u:%g %a' data data/*; cat ~/.profile").split() == [
        *("70:71", "700", "70:71", "4750", "70:71", "777", "image", "mine")
    ]
    second.run("touch ~/later; rm -r ~/bin")
    transfers.restore(second.connection, "home", home, current=save(second, "home"), **options)
    assert set(second.run("ls -A ~").split()) == {*image_files, ".cache", "bin"}

    # Another user must not get a program that runs as that user.
    third = start(container_persistent=False, docker_user="dev")
    transfers.restore(third.connection, "workspace", workspace, current=None, **options)
    assert third.run("stat -c '%u %a' data/f") == "1500 750"


def test_the_images_files_are_neither_saved_nor_removed_by_a_restore(site_fleet, site, image):
    worker = site_fleet.worker(profiles=profile(docker_image=image, docker_user="dev"))
    tools = Tools(site_fleet.client().session("s"))
    tools.sh("echo mine | tee -a ~/.profile ~/.config/mine")
    snapshot = tools.session.snapshot()
    tools.sh("touch ~/.config/later")
    tools.session.restore(snapshot)
    assert tools.sh("ls ~/.config").split() == ["mine", "settings"]
    site.write_config(worker.config, profile())
    assert tools.sh("ls ~/.config; cat ~/.profile; realpath /home/dev").split() == [
        "mine",
        "image",
        "mine",
        "/root",
    ]
