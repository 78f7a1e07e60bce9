"""The login profile and `shell_init_files`, through a real worker."""

import os
import uuid
import venv
from contextlib import closing

import pytest

from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools
from support.sites import on
from support.waiting import eventually

on_both = on("local", "ssh")
PROFILES = {
    "default": {"terminal": {"env_passthrough": ["GIVEN"]}},
    "files": {"terminal": {"shell_init_files": ["~/it's first", "~/missing", "$KIT/second"]}},
    "listed": {"security": {"secret_variables": ["DOOR_CODE"]}},
    "brief": {"terminal": {"lifetime_seconds": 1}},
}


class Login:
    def __init__(self, fleet, home):
        self.fleet, self.home, self.client, self.sessions = fleet, home, fleet.client(), []

    def __call__(self, text, profile="default"):
        """Open a session whose login profile is `text`."""
        (self.home / ".profile").write_text(text)
        self.sessions.append(self.client.session(uuid.uuid4().hex, profile=profile))
        return Tools(self.sessions[-1])


@pytest.fixture(scope="module")
def shared_login(site):
    with open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        home = getattr(site, "home", folder)
        env = {"GIVEN": "by the worker", "HOME": site.env.get("HOME", str(home))}
        if site.terminal["backend"] == "local":
            venv.create(folder / "venv", symlinks=True)
            env["PATH"] = f"{folder}/venv/bin:{os.defpath}"
        fleet.worker(profiles=PROFILES, env=env)
        yield Login(fleet, home)


@pytest.fixture
def login(shared_login):
    yield shared_login
    while shared_login.sessions:
        shared_login.sessions.pop().close()
    (shared_login.home / ".profile").unlink(missing_ok=True)


@on_both
def test_the_profile_is_read_once_and_reaches_commands_jobs_programs_and_children(login, site):
    path = login("").sh("echo $PATH").split(":")
    tools = login(
        "echo Welcome; read -p 'Name? ' name; echo x >> ~/reads; cd /; set -u\n"
        "export FROM=profile GIVEN=profile PAGER=less; PATH=$HOME/kit:$PATH\n"
        "word=hello; unused=1; greet() { echo $word; }; alias hi=greet rm='rm -i'\n"
    )
    assert tools.sh('hi; type -t rm; echo "$GIVEN, $PAGER[$unused]"') == "hello\nfile\nby the worker, cat[]"
    position = 1 if site.terminal["backend"] == "local" else 0  # the worker's venv stays first
    path.insert(position, f"{login.home}/kit")
    assert tools.sh("echo $PATH").split(":") == path
    assert tools.sh("pwd") != "/"
    assert tools.run("import os; print(os.environ['FROM'])") == "profile\n"
    job = tools.start("echo $FROM")
    assert tools.process(action="wait", session_id=job).value["output"] == "profile\n"
    tools.sh("export FROM=parent")
    assert Tools(tools.session.delegate("child")).sh("echo $FROM; hi") == "profile\nhello"
    assert (login.home / "reads").read_text() == "x\n"


@pytest.mark.parametrize("last_line", ["exit 1", "exec sh", "set -e; false", "if then (", "exec >&- 2>&-"])
@on_both
def test_a_profile_that_ends_badly_keeps_what_it_had_set(login, last_line):
    assert login(f"export BEFORE=1\n{last_line}\n").sh("echo $BEFORE") == "1"


@on("local")
def test_a_profile_that_hangs_is_stopped_with_a_notice(login, sleeper):
    (login.home / "it's first").write_text("export LATER=2")
    tools = login(f"export BEFORE=1\n{sleeper}\n", "files")
    result = tools.terminal(command="echo $BEFORE $LATER", timeout=5)
    assert (result.value["output"], sleeper.count()) == ("1 2", 0)
    assert [".profile was stopped" in it for it in result.notices] == [True]
    assert tools.terminal(command="true").notices == []


@on_both
def test_init_files_are_read_in_order_after_the_profile(login):
    (login.home / "it's first").write_text('order="$order first"; export API_KEY=chosen; exit')
    (login.home / "second").write_text('export ORDER="$order second"')
    tools = login("order=profile; export KIT=$HOME", "files")
    assert tools.sh('echo "$ORDER" ${#API_KEY}') == "profile first second 6"


@on_both
def test_the_workers_own_login_profile_leaks_no_secrets(login, site):
    tools = login(
        "export HERMES_TASKS_BROKER_URL=x OPENAI_API_KEY=abc DB=postgres://u:pw@h/d https_proxy=u:pw@h:1\n"
        "export SSH_KEY=/etc/key http_proxy=http://h:1"
    )
    names = "HERMES_TASKS_BROKER_URL OPENAI_API_KEY DB https_proxy SSH_KEY http_proxy"
    seen = tools.sh(f"for name in {names}; do [[ -z ${{!name}} ]] || echo $name; done").split()
    assert seen == names.split()[4 if site.terminal["backend"] == "local" else 1 :]


@on("local")
def test_a_secret_is_withheld_by_its_name_its_value_or_the_configuration(login):
    secrets = {
        "AWS_SECRET_ACCESS_KEY": "/Jalr3XU/K7MDENG/bPxRfiCY",
        "GITHUB_TOKEN_WORK": "abc",
        "MYSQL_PWD": "abc",
        "DATABASE": "host=db password=abc",
        "JDBC": "jdbc:mysql://u:abc@h/d",
        "ALERTS": "https://example.com/a8Kd93LmQz71XcVb20PpRr55",
        "DOOR_CODE": "4711",
    }
    plain = {"TOKENIZERS_PARALLELISM": "false", "JAVA_OPTS": "-Xmx2g", "PASSWORD_STORE_DIR": "/etc/store"}
    exports = "".join(f"export {name}='{value}'\n" for name, value in (secrets | plain).items())
    tools = login(exports + "MY_TOKEN=abc; show() { echo $MY_TOKEN; }", "listed")
    assert set(tools.sh("compgen -v").split()) & {*secrets, *plain, "MY_TOKEN"} == set(plain)


@on("local")
def test_the_workers_venv_outranks_one_that_the_profile_activates(login):
    venv.create(login.home / "other", symlinks=True)
    tools = login(". ~/other/bin/activate")
    assert tools.sh("command -v python") == f"{login.home}/venv/bin/python"
    assert tools.run("import sys; print(sys.prefix)") == f"{login.home}/venv\n"


@on("local")
def test_an_agent_that_the_profile_starts_lives_as_long_as_the_environment_and_no_longer(login, sleeper):
    login.fleet.beat()
    tools = login(f"{sleeper} &\nexport AGENT=$!", "brief")
    assert tools.sh("kill -0 $AGENT && echo alive") == "alive"
    eventually(lambda: not sleeper.count(), "the idle environment to expire")
