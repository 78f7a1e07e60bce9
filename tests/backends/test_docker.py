import socket
import subprocess

import pytest

from support.docker_site import IMAGE, push_empty_image, registry_in
from support.machine import need
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually

pytestmark = on("docker")


def start(fleet, env=None, **terminal):
    fleet.worker("owner", profiles=profile(**terminal), env=env)
    return Tools(fleet.client().session("s"))


def only_container(site):
    (container,) = site.client.containers.list()
    return container.attrs


def can_limit_disk(site):
    """Work out from the daemon's storage driver whether it supports `--storage-opt size`."""
    driver = site.client.info()["Driver"]
    if driver != "overlay2":
        return driver in ("btrfs", "zfs", "devicemapper")
    argv = ["findmnt", "--noheadings", "--output", "FSTYPE,OPTIONS", "--target", site.folder]
    kind, options = subprocess.check_output(argv, text=True).split()[-2:]
    return kind == "xfs" and "prjquota" in options.split(",")


@pytest.fixture
def registry(tmp_path):
    with registry_in(tmp_path) as address:
        yield address


def test_a_container_is_hardened_and_labelled_by_default(fleet, site):
    tools = start(fleet)
    status = dict(
        line.split() for line in tools.sh("grep -E 'CapBnd|NoNewPrivs' /proc/self/status").split("\n")
    )
    # SETUID, SETGID, KILL, FOWNER, DAC_OVERRIDE and CHOWN
    assert (int(status["CapBnd:"], 16), status["NoNewPrivs:"]) == (0b11101011, "1")
    assert tools.sh("cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat") == "1"  # the guest's init
    assert {"nosuid", "size=524288k"} <= set(tools.sh("findmnt -no OPTIONS /tmp").split(","))
    container = only_container(site)
    limits = [container["HostConfig"][name] for name in ("PidsLimit", "NanoCpus", "Memory", "NetworkMode")]
    assert limits == [256, 10**9, 5120 << 20, "default"]
    for labels in (container["Config"]["Labels"], site.client.volumes.list()[0].attrs["Labels"]):
        assert (labels["hermes-tasks.namespace"], labels["hermes-tasks.owner"]) == ("hermes", "owner")
    is_polled = "enforced only by polling" in fleet.workers[0].log
    expected = ({"size": "51200M"}, False) if can_limit_disk(site) else (None, True)
    assert (container["HostConfig"].get("StorageOpt"), is_polled) == expected


def test_apt_su_and_shared_memory_work_by_default(fleet, sleeper):
    tools = start(fleet)
    tools.put("/srv/debs/Packages", "Package: sample\nVersion: 7\nArchitecture: all\n")
    tools.put("/etc/apt/sources.list", "deb [trusted=yes] copy:/srv/debs ./\n")
    assert "Candidate: 7" in tools.sh("apt-get update && apt-cache policy sample")
    assert tools.sh("su nobody -s /bin/sh -c 'id -un'") == "nobody"
    assert int(tools.sh("df --output=size -m /dev/shm | tail -1")) >= 256

    call = tools.session.submit("terminal", {"command": f"su nobody -s /bin/sh -c '{sleeper}'"})
    eventually(sleeper.count, "the other user's process to start")
    call.cancel()
    eventually(lambda: not sleeper.count(), "the other user's process to be killed")


def test_a_program_that_passes_the_limits_fails_alone(fleet, site):
    flags = ["--pids-limit", "30", "--cap-drop", "cap_setuid"]
    tools = start(fleet, container_memory=128, container_cpu=0.9, docker_extra_args=flags)
    assert tools.execute_code(code="import os; os.setuid(1)").value["exit_code"] == 1
    tools.sh("export A=1")
    assert tools.execute_code(code="data = b'x' * 400_000_000").value["exit_code"] == -9
    code = "import os, time\nfor _ in range(50): os.fork() or time.sleep(60) or os._exit(0)"
    assert "BlockingIOError" in tools.execute_code(code=code).value["error"]
    assert (tools.sh("echo $A"), only_container(site)["HostConfig"]["NanoCpus"]) == ("1", 900_000_000)


def test_volumes_variables_the_user_and_extra_arguments(fleet, site, short_path):
    (short_path / "given").write_text("from the host")
    tools = start(
        fleet,
        env={"FORWARDED": "two", "NOT_FORWARDED": "no"},
        docker_volumes=[f"{short_path}:/data:ro"],
        docker_env={"SET": "one $(x)"},
        docker_forward_env=["FORWARDED"],
        docker_user="1234:99",
        docker_network=False,
        docker_extra_args=[
            "--hostname box",
            "--read-only",
            "-e",
            "EXTRA=three",
            "--ulimit=nofile=512",
            "--net=host",
            "--env=NOT_FORWARDED=${HERMES_TASKS_BROKER_URL}",
        ],
    )
    seen = tools.sh(
        'cat /data/given; echo " $SET $FORWARDED $EXTRA[$NOT_FORWARDED] $(uname -n) $(ulimit -n)"'
    )
    assert seen == "from the host one $(x) two three[] box 512"
    assert tools.sh("touch mine ~/mine; stat -c %u:%g mine") == "1234:99"
    assert "Read-only" in tools.write_file(path="/data/new", content="").value["error"]
    assert only_container(site)["HostConfig"]["NetworkMode"] == "none"


def test_a_host_folder_can_be_the_workspace(fleet, site, short_path):
    start(fleet, cwd=str(short_path), docker_mount_cwd_to_workspace=True).sh("pwd > made")
    assert ((short_path / "made").read_text(), site.workspaces(fleet)) == ("/workspace\n", [])


@pytest.fixture
def project(short_path):
    """A repository of a user whom the image does not know."""
    git = [need("git"), "-C", short_path, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "First"], check=True)
    subprocess.run(["chown", "-R", "4321", short_path], check=True)
    return short_path


def test_git_trusts_a_project_of_another_user(fleet, project):
    own = {"GIT_CONFIG_PARAMETERS": "'a.b=mine'"}
    counted = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "a.b", "GIT_CONFIG_VALUE_0": "counted"}
    mounted = {"docker_volumes": [f"{project}:/project"], "cwd": "/project"}
    terminals = {
        "cwd": {"cwd": str(project), "docker_mount_cwd_to_workspace": True, "docker_env": counted},
        "user": mounted | {"docker_user": "1234"},
        "read-only": mounted | {"docker_extra_args": ["--read-only"], "docker_env": own},
        "default": {},
    }
    fleet.worker(profiles={name: {"terminal": it} for name, it in terminals.items()})
    sh = {name: Tools(fleet.client().session("s", profile=name)).sh for name in terminals}
    assert sh["cwd"]("git log --format=%s; git config a.b") == "First\ncounted"
    assert sh["read-only"]("git log --format=%s; git config a.b") == "First\nmine"
    for name in ("cwd", "user"):
        assert sh[name]("git clone -q . /tmp/copy && env -i git log --format=%s") == "First"
    assert sh["default"]("git init -q unpacked; chown -R 4321 unpacked; git -C unpacked status -s") == ""


def test_a_mounted_git_configuration_is_left_as_it_is(fleet, project, tmp_path):
    (tmp_path / "gitconfig").write_text("[a]\nb = host\n")
    tools = start(fleet, docker_volumes=[f"{project}:/project", f"{tmp_path}/gitconfig:/etc/gitconfig"])
    assert tools.sh("git -C /project log --format=%s; git config a.b") == "First\nhost"
    assert (tmp_path / "gitconfig").read_text() == "[a]\nb = host\n"


def test_an_empty_host_folder_in_its_place_does_not_cost_the_session_its_volume(fleet, site, short_path):
    tools = start(fleet, docker_mount_cwd_to_workspace=True)
    tools.sh("touch kept")
    fleet.client().session("s", cwd=short_path)
    assert "another workspace" in tools.terminal(command="true").notices[0]
    tools.session.close()
    assert Tools(fleet.client().session("s")).sh("ls") == "kept"


def test_a_stalled_pull_is_abandoned_when_the_image_changes_or_the_session_closes(fleet, site):
    client = start(fleet) and fleet.client()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stalled = f"127.0.0.1:{silent.getsockname()[1]}/image:1"
        moved, closed = (client.session(name, image=stalled) for name in ("moved", "closed"))
        calls = [session.submit("terminal", {"command": "true"}) for session in (moved, closed)]
        for call in calls:
            next(event for event in call.events(timeout=30) if event.type == "progress")
        assert Tools(client.session("moved", image=IMAGE)).sh("echo 1") == "1"
        closed.close()
        assert [call.result(30).status for call in calls] == ["ok", "cancelled"]
        assert (fleet.keys("lock:*"), len(site.workspaces(fleet))) == ([], 1)


def test_without_persistence_the_workspace_goes_with_the_container(fleet, site):
    tools = start(fleet, container_persistent=False, lifetime_seconds=1)
    tools.sh("touch gone")
    fleet.beat()
    eventually(lambda: not (fleet.environments() or site.environments(fleet) or site.workspaces(fleet)))
    result = tools.terminal(command="ls")
    assert (result.value["output"], "another workspace" in result.notices[0]) == ("", True)


def test_gpus_are_asked_of_the_daemon(fleet, site):
    # No machine has this device, so the daemon refuses whether or not it has a GPU.
    error = start(fleet, docker_gpus="device=no-such-gpu").terminal(command="true").error
    assert error.code == "backend_unavailable"
    assert "gpu" in error.message.partition("Docker said: ")[2].lower()
    eventually(lambda: not site.environments(fleet), "the container to be removed")


def test_a_missing_image_is_pulled_with_progress_and_one_without_python_is_explained(registry, fleet, site):
    image = push_empty_image(site, registry)
    session = start(fleet, docker_image=image).session
    events = list(session.submit("terminal", {"command": "true"}).events())
    progress = [event.message for event in events if event.type == "progress"]
    assert (progress[0], progress[-1]) == (f"Pulling the image {image}", f"Pulled the image {image}")
    error = events[-1].result.error
    assert (error.code, "Python 3.8" in error.message, "terminal.python" in error.message) == (
        "backend_unavailable",
        True,
        True,
    )
    absent = Tools(fleet.client().session("t", image=f"{registry}/none:1")).terminal(command="true").error
    assert (absent.code, "none" in absent.message) == ("backend_unavailable", True)
    assert site.environments(fleet) + site.workspaces(fleet) == []


def test_a_daemon_that_comes_late_gives_errors_and_then_works(fleet, site):
    tools = start(fleet, env={"DOCKER_HOST": f"unix://{fleet.folder}/late.sock"})
    error = tools.terminal(command="true").error
    assert (error.code, "DOCKER_HOST" in error.message) == ("backend_unavailable", True)
    (fleet.folder / "late.sock").symlink_to(site.folder / "docker.sock")
    assert tools.sh("echo 1") == "1"
