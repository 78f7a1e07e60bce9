import socket

import pytest

from hermes_tasks import ScopeError, UnknownProfileError
from support.docker_site import IMAGE
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until


def described(session):
    return {it["function"]["name"]: it["function"]["description"] for it in session.definitions()}


def opens(client, name):
    try:
        return client.session("s", profile=name)
    except UnknownProfileError:
        return None


@on("confined", "docker", "ssh")
def test_after_a_change_the_next_call_gets_a_new_environment_and_running_ones_finish(fleet, site):
    worker = fleet.worker(profiles=profile(timeout=100))
    tools = Tools(fleet.client().session("s"))
    tools.sh("export A=old")
    code = "import os, time\nprint('in')\nwhile not os.path.exists('go'): time.sleep(.02)\n"
    running = tools.session.submit("execute_code", {"code": code + "print(terminal('echo $A')['output'])"})
    output_until(running, "in")
    (old,) = site.environments(fleet)
    site.write_config(worker.config, profile(timeout=200, env_passthrough=["NEW"]))
    result = tools.terminal(command='echo "[$A]"')
    assert (result.value["output"], "settings have changed" in result.notices[0]) == ("[old]", True)
    assert "is 200 by default" in described(tools.session)["terminal"]
    assert tools.terminal(command="touch go").notices == []
    assert running.result(TIMEOUT).value["output"] == "in\nold\n"
    eventually(lambda: old not in site.environments(fleet), "the old environment to end")
    assert len(site.environments(fleet)) == 1


@on("confined")
def test_other_changes_apply_at_once_and_keep_the_environment(fleet, site, timings):
    timings(no_worker_timeout=2)
    worker = fleet.worker(profiles=profile())
    client = fleet.client()
    tools = Tools(client.session("s"))
    tools.sh("export A=1")
    site.write_config(worker.config, {"default": {"toolsets": ["terminal"]}, "new": {}})
    assert tools.read_file(path="f").error.code == "unknown_tool"
    assert (list(described(tools.session)), tools.sh("echo $A")) == (["terminal", "process"], "1")
    assert Tools(client.session("s", profile="new")).sh("echo 1") == "1"
    site.write_config(worker.config, {"third": {}})
    assert Tools(eventually(lambda: opens(client, "third"), "the change to be noticed")).sh("echo 1") == "1"
    assert tools.terminal(command="true").error.code == "no_worker"


@on("confined")
def test_a_broken_config_is_refused_and_the_old_one_stays(fleet, site):
    worker = fleet.worker(profiles=profile(timeout=100))
    tools = Tools(fleet.client().session("s"))
    tools.sh("export A=1")
    for text, cause in [
        ("profiles: {default: {termnal: {}}}", "termnal"),
        ("", "empty"),
        (None, "No such file"),
    ]:
        worker.config.unlink() if text is None else worker.config.write_text(text)
        result = tools.terminal(command="echo $A")
        assert (result.value["output"], result.notices, cause in worker.log) == ("1", [], True)
    site.write_config(worker.config, profile(env_passthrough=["NEW"]))
    assert "settings" in tools.terminal(command="true").notices[0]


@on("confined")
def test_a_daemon_that_never_answers_does_not_hold_up_a_change_for_other_profiles(fleet, site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        worker = fleet.worker(
            profiles=profile(), pool={}, env={"DOCKER_HOST": f"tcp://127.0.0.1:{silent.getsockname()[1]}"}
        )
        site.write_config(worker.config, profile() | {"stuck": {"terminal": {"backend": "docker"}}})
        assert Tools(fleet.client().session("s")).sh("echo 1") == "1"
        silent.settimeout(TIMEOUT)
        with silent.accept()[0] as first_attempt:
            first_attempt.recv(65536)
            first_attempt.setblocking(False)
            with pytest.raises(BlockingIOError):  # the worker is still waiting on it
                first_attempt.recv(1)


@on("confined")
def test_workers_with_different_versions_do_not_fight_over_a_session(fleet):
    for worker in [
        fleet.start_worker(str(seconds), profiles=profile(timeout=seconds, env_passthrough=[f"A{seconds}"]))
        for seconds in (100, 200)
    ]:
        worker.ready()
    sessions = [fleet.client().session(str(number)) for number in range(4)]
    for session in sessions:
        results = [session.call("terminal", {"command": "export N=$((N + 1)); echo $N"}) for _ in range(8)]
        assert (results[-1].value["output"], [it.notices for it in results]) == ("8", [[]] * 8)
        assert f"is {results[0].worker} by default" in described(session)["terminal"]


@on("docker")
def test_a_profile_that_moves_to_another_pool_takes_its_sessions_along(fleet, site):
    on_local, on_docker = profile(backend="local"), profile()
    for worker in [
        fleet.start_worker("local", profiles=on_local, pool="local"),
        fleet.start_worker("docker", profiles=on_local | {"other": {}}),
    ]:
        worker.ready()
    fleet.beat()
    tools = Tools(fleet.client().session("s"))
    assert tools.terminal(command="touch here").worker == "local"
    for worker in fleet.workers:
        site.write_config(worker.config, on_docker)
    result = tools.terminal(command="ls /.dockerenv .")
    assert (result.worker, result.value["exit_code"], "here" in result.value["output"]) == (
        "docker",
        0,
        False,
    )
    assert "another workspace" in result.notices[0]
    eventually(lambda: [it["backend"] for it in fleet.environments()] == ["docker"], "the old one to end")


@on("docker")
def test_a_session_overrides_the_profile_and_the_policy_overrides_both(fleet, site):
    for name in ("session", "policy"):
        site.client.api.tag(IMAGE, name)
    profiles = profile(docker_image="missing") | {"fixed": {"terminal": {"session_overrides": []}}}
    managed = {"policy": {"terminal": {"docker_image": "policy", "container_memory": 64}}}
    for worker in [
        fleet.start_worker(profiles=profiles),
        fleet.start_worker(
            profiles=profile(docker_extra_args=["--memory=1g"]), pool=managed, namespace="hermes2"
        ),
    ]:
        worker.ready()
    assert Tools(fleet.client().session("s", image="session", cwd="/usr")).sh("pwd") == "/usr"
    result = Tools(fleet.client(namespace="hermes2").session("s", image="session")).terminal(command="true")
    assert "policy sets it" in result.notices[0]
    made = {
        it.attrs["Config"]["Image"]: it.attrs["HostConfig"]["Memory"] for it in site.client.containers.list()
    }
    assert made == {"session": 5120 << 20, "policy": 64 << 20}
    with pytest.raises(ScopeError, match="image"):
        fleet.client().session("s", profile="fixed", image="session")


@on("docker", "apptainer")
def test_a_container_refuses_a_directory_that_is_only_on_the_host(fleet, site, tmp_path):
    fleet.worker(profiles=profile())
    session = fleet.client().session("s", cwd=tmp_path)
    error = Tools(session).terminal(command="true").error
    assert (error.code, f"{tmp_path} does not exist" in error.message) == ("backend_unavailable", True)
    assert site.environments(fleet) + fleet.environments() == []
    session.close()
    assert Tools(fleet.client().session("s")).sh("pwd") == "/workspace"


@on("docker")
def test_a_hermes_home_is_followed_and_its_secrets_stay_out_of_redis(fleet, site, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "model: {default: any}\nterminal:\n  sandbox_dir: /srv\n  docker_env: {KEY: '${API_KEY}'}\n"
    )
    (tmp_path / ".env").write_text("API_KEY=first-s3cret\nSUDO_PASSWORD=sudo-s3cret\nOTHER=other-s3cret\n")
    worker = fleet.worker(profiles={"default": {"hermes_config": str(tmp_path / "config.yaml")}})
    assert ("terminal.sandbox_dir is not supported" in worker.log, "model" in worker.log) == (True, False)
    tools = Tools(fleet.client().session("s"))
    assert tools.sh("echo ${#KEY}; env | grep -c s3c.et") == "12\n1"
    (tmp_path / ".env").write_text("API_KEY=the-second-s3cret\n")
    assert tools.sh("echo ${#KEY}") == "17"
    written = b"".join(path.read_bytes() for path in (fleet.folder / "redis").rglob("*.aof"))
    assert (b"hermes:environment:" in written, b"s3cret" in written) == (True, False)
    assert "s3cret" not in worker.log + str(site.client.containers.list()[0].attrs)
