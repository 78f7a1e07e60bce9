import json
import os
import subprocess
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import yaml

from support.guarding import ASKS
from support.machine import ROOT, missing, open_folder
from support.scripted_model import scripted_model
from support.services import Fleet
from support.waiting import TIMEOUT

HERE = Path(__file__).parent
OFFLINE = {
    "security": {"tirith_enabled": False, "allow_lazy_installs": False},
    "lsp": {"enabled": False},
    "model_catalog": {"enabled": False},
    "model": {"default": "scripted", "provider": "custom", "context_length": 128000},
    "approvals": {"mode": "manual", "deny": ["touch forbidden*"]},
    "tools": {"tool_search": {"enabled": "on"}},
}
ENABLED = {"enabled": ["hermes-tasks"], "entries": {"hermes-tasks": {"allow_tool_override": True}}}


class Home:
    """A user's account on the gateway's host."""

    def __init__(self, venv, folder, variables, **config):
        self.bin = venv / "bin"
        self.folder = folder
        self.hermes = folder / ".hermes"
        self.write(self.hermes, variables, **config)
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "PYTHONPATH": f"{ROOT}:{HERE / 'offline'}",
        }

    def write(self, home, variables, **config):
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.yaml").write_text(yaml.safe_dump({**OFFLINE, "plugins": ENABLED, **config}))
        (home / ".env").write_text("".join(f"HERMES_TASKS_{name}={it}\n" for name, it in variables.items()))


class Gateway:
    def __init__(self, home):
        self.home = home
        self._process = subprocess.Popen(
            [home.bin / "python", "-P", HERE / "gateway.py"],
            cwd=home.folder,
            env=home.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, code):
        """Run code in the Hermes process, and return the value of its last line."""
        print(json.dumps(textwrap.dedent(code)), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["value"]

    def call(self, session, tool, arguments, **options):
        return self(f"call({tool!r}, {arguments!r}, {session!r}, **{options!r})")

    def sh(self, session, command, **arguments):
        result = self.call(session, "terminal", {"command": command, **arguments})
        assert result["exit_code"] == 0, result
        return result["output"]

    def run(self, session, code, **options):
        result = self.call(session, "execute_code", {"code": textwrap.dedent(code)}, **options)
        assert result["status"] == "success", result
        return result["output"].strip()

    def close(self):
        try:
            self._process.communicate(timeout=TIMEOUT)
        finally:
            self._process.kill()


@pytest.fixture
def model():
    with scripted_model() as server:
        yield server


@pytest.fixture(scope="module")
def venv():
    folder = Path(os.environ.get("HERMES_AGENT_VENV", ROOT / ".venv/hermes"))
    return folder if (folder / "bin/hermes").exists() else missing("The environment of `make hermes`")


@pytest.fixture(scope="module")
def workers(venv):
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        default = {"approvals": ASKS, "limits": {"session": {"stored_megabytes": 1}}}
        fleet.worker(profiles={"default": default, "files": {"toolsets": ["file"]}})
        yield fleet


@pytest.fixture(scope="module")
def shared_gateway(venv, workers, tmp_path_factory):
    home = Home(venv, tmp_path_factory.mktemp("host"), {"BROKER_URL": workers.redis.url})
    with closing(Gateway(home)) as gateway:
        yield gateway


@pytest.fixture
def hermes(shared_gateway):
    yield shared_gateway
    shared_gateway("reset()")


@pytest.fixture
def new_home(venv, tmp_path):
    return lambda variables, **config: Home(venv, tmp_path, variables, **config)


@pytest.fixture
def start_gateway():
    with ExitStack() as stack:
        yield lambda home: stack.enter_context(closing(Gateway(home)))


@pytest.fixture
def chat(request):
    """A new Hermes session id."""
    return request.node.name
