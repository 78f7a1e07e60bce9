import pytest

from hermes_tasks import ConfigError
from hermes_tasks.backends.docker_options import container_options
from hermes_tasks.catalog.manifest import build_manifest
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.toolsets.names import TOOLSETS
from support.sessions import profile

NON_WEB_TOOLS = [tool for tool in BUILTIN_TOOLS if not tool.name.startswith("web_")]
HERMES = """\
model: {default: any, api_key: "${NOT_SET_AND_NOT_OURS}"}
display: {skin: dark}
display: {skin: light}
toolsets: [hermes-cli]
agent: {disabled_toolsets: "terminal, browser"}
web: {backend: "", use_gateway: false}
terminal:
  backend: ssh
  cwd: "."
  timeout: 60
  persistent_shell: true
  home_mode: real
  shell_init_files: [~/.zprofile, "${UNSET}/nvm.sh"]
  docker_extra_args: [--privileged]
  sudo_password: ""
code_execution: {mode: strict, max_tool_calls: 7}
approvals: {mode: off, cron_mode: deny, deny: ["rm *"]}
mcp_servers: {time: {command: uvx, args: [-p, 3], colour: red}, idle: {enabled: false, url: "${UNSET}"}}
command_allowlist: []
"""


def settings(policy=None, **terminal):
    return load_worker_config({"profiles": profile(**terminal)}, {"policy": {"terminal": policy}}).served[
        "default"
    ]


def options(policy=None, **terminal):
    return container_options(settings(policy, backend="docker", **terminal).profile.terminal, {}, None)


@pytest.fixture
def with_hermes(tmp_path):
    def load(dotenv, own=""):
        (tmp_path / "home").mkdir(exist_ok=True)
        (tmp_path / "home/config.yaml").write_text(HERMES)
        (tmp_path / "home/.env").write_bytes(dotenv.encode())
        (tmp_path / "c.yaml").write_text(f"profiles:\n  default:\n    hermes_config: home\n    {own}")
        return load_worker_config(tmp_path / "c.yaml")

    return load


def test_hermes_files_give_the_settings_and_the_profiles_own_keys_win(with_hermes):
    dotenv = "\ufeffexport TERMINAL_SSH_HOST=far\r\nTERMINAL_TIMEOUT=1\r\n"
    dotenv += 'TERMINAL_PERSISTENT_SHELL=false\r\nSUDO_PASSWORD="a $b #c"\r\nT=${TERMINAL_SSH_HOST}\r\n'
    worker_config = with_hermes(dotenv, "terminal: {ssh_user: me, env_passthrough: T}")
    effective = worker_config.served["default"]
    terminal = effective.profile.terminal
    assert (terminal.backend, terminal.ssh_host, terminal.ssh_user) == ("ssh", "far", "me")
    assert (terminal.timeout, terminal.cwd, terminal.sudo_password.get_secret_value()) == (
        60,
        None,
        "a $b #c",
    )
    assert (effective.profile.code_execution.max_tool_calls, effective.variables) == (7, {"T": "far"})
    assert sorted(warning.split()[1] for warning in worker_config.warnings) == [
        *("TERMINAL_PERSISTENT_SHELL", "code_execution.mode", "mcp_servers.time.colour"),
        *("terminal.docker_extra_args", "terminal.home_mode"),
    ]
    assert terminal.shell_init_files == ["~/.zprofile", "${UNSET}/nvm.sh"]
    assert effective.profile.mcp_servers["time"].args == ["-p", "3"]


def test_hermes_toolsets_only_take_away(with_hermes):
    def scope(own):
        effective = with_hermes("TERMINAL_SSH_HOST=far", own).served["default"]
        return build_manifest(effective, NON_WEB_TOOLS).scope([], False)

    assert scope("toolsets: [terminal, file]").tools == tuple(TOOLSETS["file"])
    with_own_source = scope("mcp_servers: {own: {command: own}}")
    assert [it.name for it in with_own_source.sources] == ["time", "own"]
    assert "terminal" not in with_own_source.helpers


@pytest.mark.parametrize(("enabled", "warnings"), [("false", 0), ("true", 1)])
def test_an_unsupported_key_is_named_only_if_it_is_on(tmp_path, enabled, warnings):
    server = f"{{command: own, sampling: {{enabled: {enabled}}}}}"
    (tmp_path / "c.yaml").write_text(f"profiles: {{default: {{mcp_servers: {{own: {server}}}}}}}")
    assert len(load_worker_config(tmp_path / "c.yaml").warnings) == warnings


@pytest.mark.parametrize(
    ("dotenv", "cause"),
    [
        ("", "ssh_host is needed"),
        ("TERMINAL_TIMEOUT=soon", r"\.env: terminal\.timeout"),
        ("A=1\nthe key: s3cret", r"\.env, line 2: it must be"),
    ],
)
def test_errors_in_hermes_files_name_their_cause(with_hermes, dotenv, cause):
    with pytest.raises(ConfigError, match=cause):
        with_hermes(dotenv)


def test_a_variable_stays_one_value_and_a_missing_one_is_named(monkeypatch):
    monkeypatch.setenv("ODD", "a: b\n${ODD}")
    assert settings(cwd="/${ODD}/$${ODD}/$ODD").profile.terminal.cwd == "/a: b\n${ODD}/${ODD}/$ODD"
    with pytest.raises(ConfigError, match=r"terminal\.ssh_port needs the variable NOT_SET"):
        settings(ssh_port="${NOT_SET}")


def test_hermes_keys_that_change_nothing_are_accepted_and_others_refused():
    assert settings(persistent_shell=True, home_mode="auto") == settings()
    with pytest.raises(ConfigError, match=r"persistent_shell.*not supported"):
        settings(persistent_shell=False)


def test_the_fingerprint_follows_the_effective_settings_alone():
    plain = settings(backend="docker")
    assert plain.fingerprint == settings({"timeout": 180}, backend="Docker", timeout=5).fingerprint
    assert plain.fingerprint == plain.with_overrides(None, plain.profile.terminal.docker_image).fingerprint
    others = [settings(backend="docker", sudo_password=word) for word in "ab"]
    others += [plain, plain.with_overrides("/a", None), plain.with_overrides(None, "/a")]
    assert len({it.fingerprint for it in others}) == len(others)


def test_an_override_that_the_profile_does_not_allow_runs_nothing():
    with pytest.raises(CallFailedError, match="cwd"):
        settings(session_overrides=["image"]).with_overrides("/tmp", None)


def test_a_profile_cannot_get_round_the_policy_by_another_name():
    policy = {"docker_network": False, "docker_volumes": [], "docker_user": "7", "container_cpu": 2}
    made = options(
        policy,
        docker_extra_args="--network host -v /:/host -u 0 --cpus=9 --shm-size 1g",
        docker_run_as_host_user=True,
        docker_mount_cwd_to_workspace=True,
        cwd="/",
    )
    assert (made["network_mode"], made["volumes"], made["user"]) == ("none", [], "7")
    assert (made["nano_cpus"], made["shm_size"], made["mounts"][0]["Type"]) == (2 * 10**9, 2**30, "volume")


def test_a_policy_can_take_a_value_away_and_its_variables_win(monkeypatch):
    monkeypatch.setenv("PROXY", "worker")
    own = {"backend": "docker", "sudo_password": "x", "cwd": "/a", "env_passthrough": "PROXY"}
    effective = settings({"sudo_password": "", "cwd": None, "docker_env": {"PROXY": "policy"}}, **own)
    terminal = effective.with_overrides("/b", None).profile.terminal
    assert (terminal.sudo_password, terminal.cwd, effective.variables) == (None, None, {"PROXY": "policy"})


def test_a_policy_that_names_no_user_leaves_the_profiles_own():
    for own in ({"docker_user": "7"}, {"docker_extra_args": "-u7"}):
        assert options({"docker_run_as_host_user": False}, **own)["user"] == "7"


def test_a_worker_needs_no_file_of_a_profile_that_it_does_not_serve():
    far = {"env_file": "/no/file", "terminal": {"backend": "ssh", "ssh_host": "${HOST}"}}
    config = {"profiles": {"near": {}, "far": far}}
    assert load_worker_config(config, {"backends": "local"}).others == ["far"]
    with pytest.raises(ConfigError, match="/no/file"):
        load_worker_config(config)


def test_flags_are_read_in_each_of_dockers_spellings():
    made = options(docker_extra_args="--init --rm -m512m --add-host=a=::1 --add-host b:10.0.0.1")
    assert (made["mem_limit"], made["extra_hosts"]) == (512 << 20, {"a": "::1", "b": "10.0.0.1"})


def test_a_policys_toolsets_are_a_ceiling():
    config, pool = (
        {"profiles": {"a": {"toolsets": ["debugging"]}, "b": {"toolsets": "terminal"}, "c": {}}},
        {"policy": {"toolsets": "file, web"}},
    )
    served = load_worker_config(config, pool).served
    tools = [build_manifest(it, NON_WEB_TOOLS).scope([], False).tools for it in served.values()]
    assert tools == [tuple(TOOLSETS["file"]), (), tuple(TOOLSETS["file"])]


@pytest.mark.parametrize(
    ("given", "asked"),
    [("all", {"Count": -1}), (2, {"Count": 2}), ('"device=0,2"', {"DeviceIDs": ["0", "2"]})],
)
def test_gpus_are_read_as_docker_reads_them(given, asked):
    assert options(docker_gpus=given)["device_requests"] == [{"Capabilities": [["gpu"]], **asked}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--privileged"], "--privileged is not supported"),
        (["--pid=host"], "--pid is not supported"),
        (["--memroy", "1g"], "Did you mean '--memory'"),
        (["--memory"], "needs a value"),
        (["--memory", "lots"], "512m"),
        (["-v", "/only"], "source:/target"),
    ],
)
def test_an_extra_argument_that_is_not_understood_is_refused_by_name(arguments, cause):
    with pytest.raises(ConfigError, match=f"docker_extra_args.*{cause}"):
        settings(docker_extra_args=arguments)
