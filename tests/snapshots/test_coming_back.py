"""A session's shell and home folder on another worker, on another backend and in a fork."""

import pytest

from support.coming_back import HOME, SET_UP_HOME, SET_UP_SHELL, SHELL, SHOW_HOME, SHOW_SHELL
from support.guarding import ASKS, MARK, requests_of
from support.saves import kill, wait_until_saved
from support.sessions import Tools, outcome_of, profile
from support.sites import on
from support.waiting import TIMEOUT

MAKE_VENV = """/usr/bin/python3 -m venv --without-pip .venv && . .venv/bin/activate
printf '#!%s\\nimport os, sys; print(os.path.realpath(sys.prefix))' "$PWD/.venv/bin/python" > .venv/bin/where
chmod +x .venv/bin/where"""


@pytest.fixture
def fleet(site_fleet):
    return site_fleet


def assert_venv_is_its_own(tools):
    """Run a script that has the path at which the virtual environment was made."""
    prefix, own = tools.sh('where; realpath "$VIRTUAL_ENV" .venv | uniq').split()
    assert prefix == own


@on("docker")
def test_a_session_follows_its_profile_from_a_sandbox_to_a_container(fleet, site):
    in_sandbox = profile(backend="local", confine=None)
    worker = fleet.worker(profiles=in_sandbox, pool={}, store=fleet.folder / "store")
    client = fleet.client()
    tools = Tools(client.session("s"))
    tools.sh(f"{SET_UP_SHELL}\n{SET_UP_HOME}\n{MAKE_VENV}")
    for terminal in ({}, {"docker_user": "4321"}):  # what was restored must be saved again
        site.write_config(worker.config, profile(**terminal))
        notice, *others = tools.terminal(command="true").notices
        assert ["now at /tmp/home, and was at /root." in it for it in others] == [True] * len(terminal)
        assert "home folder, directory and exported variables are kept" in notice
        assert "such as system packages" in notice
        assert (tools.sh(SHOW_SHELL), tools.sh(SHOW_HOME), tools.sh("ls ~/.cache")) == (SHELL, HOME, "models")
        assert_venv_is_its_own(tools)


@on("bubblewrap")
def test_a_fork_and_another_worker_have_the_shell_and_a_working_virtual_environment(fleet, site):
    secret, store = "correct-horse-battery", fleet.folder / "store"
    store.mkdir()
    store.chmod(0o777)
    with_secret = {
        "default": {"terminal": {"env_passthrough": ["PLAIN"]}, "security": {"secret_variables": ["PLAIN"]}}
    }
    workers = {"a": fleet.worker("a", state="a", store=store, profiles=with_secret, env={"PLAIN": secret})}
    client = fleet.client()
    source = Tools(client.session("s"))
    source.sh(f"{SET_UP_SHELL}\n{SET_UP_HOME}\n{MAKE_VENV}\nexport COPY=$PLAIN LATE=$((6 * 7))-in-the-store")
    fork = Tools(source.session.fork("fork"))
    assert_venv_is_its_own(fork)
    made_at = source.sh("pwd")
    assert (
        fork.search_files(pattern="where", target="files", path=made_at.removesuffix("/src")).status == "ok"
    )
    wait_until_saved(fleet, fork.session)

    kill(fleet, workers, "a", with_disk=True)
    workers["b"] = fleet.worker("b", state="b", store=store, profiles={"default": {"approvals": ASKS}})
    assert fork.sh("echo $PLAIN$COPY").startswith("[redacted-secret:PLAIN")
    assert (fork.sh(SHOW_SHELL), fork.sh(SHOW_HOME)) == (SHELL, HOME)
    assert_venv_is_its_own(fork)
    wait_until_saved(fleet, fork.session)
    fleet.redis.admin.config_set("rdbcompression", "no")
    dumped = b"".join(fleet.redis.admin.dump(key) or b"" for key in fleet.keys("*"))
    assert not any(it.encode() in dumped or it in workers["b"].log for it in (secret, "42-in-the-store"))

    snapshot = fork.session.snapshot()
    call = fork.session.submit("terminal", MARK)
    requests_of(call)
    fork.session.restore(snapshot)
    client.answer(call.id, "once")
    assert outcome_of(call) == ("error", "tool_unavailable")
    assert "restored while it waited" in call.result(TIMEOUT).error.message

    (elsewhere := site.folder / "project").mkdir()
    (notice,) = client.session("fork", cwd=str(elsewhere)).call("terminal", {"command": "true"}).notices
    assert "variables are reset, because the session has another cwd" in notice
