import os
import socket

import pytest

from hermes_tasks.config.terminal import Terminal


def isolated_with(source):
    """Return the values of `is_isolated` for a container and a sandbox that mount `source` read-only."""
    container = Terminal(backend="docker", docker_volumes=[f"{source}:/mnt:ro"])
    return {container.is_isolated, Terminal(confine=True, confine_paths=[str(source)]).is_isolated}


@pytest.mark.parametrize(
    ("settings", "is_isolated"),
    [
        ({"docker_volumes": ["/data:/data:ro"]}, True),
        ({"docker_volumes": ["/data:/data:z,ro", "models:/models:ro"]}, True),
        ({"docker_extra_args": "-v /data:/data:ro"}, True),
        ({"docker_volumes": ["/data:/data:ro", "/out:/out"]}, False),
        ({"docker_volumes": ["/data:/ro:rw"]}, False),
        ({"docker_volumes": ["models:/models"]}, False),
        ({"docker_extra_args": "--device /dev/sda:/dev/sda:r"}, False),
    ],
)
def test_only_a_mount_that_can_be_written_ends_isolation(settings, is_isolated):
    assert Terminal(backend="docker", **settings).is_isolated == is_isolated


@pytest.mark.parametrize(
    "source", ["/var/run/docker.sock", "/elsewhere/podman.sock", "/run/user/1000", "/var", "/", "/dev/sda"]
)
def test_the_usual_places_of_sockets_and_devices_end_isolation_even_read_only(source):
    assert isolated_with(source) == {False}


def test_a_socket_is_found_under_any_name_and_inside_a_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    for name in ("data", "service/deep"):
        (folder / name).mkdir(parents=True)
    (folder / "notes.sock").touch()
    (folder / "link").symlink_to("service")
    os.mkfifo(folder / "pipe")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(folder / "service/deep/api"))
        for name in ("service/deep/api", "service", "link", "pipe"):
            assert isolated_with(folder / name) == {False}, name
        for name in ("data", "notes.sock"):
            assert isolated_with(folder / name) == {True}, name
