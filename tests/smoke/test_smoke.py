"""One call of each kind on the local backend, through what `hermes-tasks up` starts.

`make quick` runs this file. `make test-dependencies` runs it on the lowest and the newest versions of our
dependencies, so each library that a local worker uses should do some work here.
"""

import asyncio
from contextlib import closing
from importlib.util import find_spec

import pytest
import yaml

from hermes_tasks import AsyncClient, Client
from support.catalog import names, ok, plain
from support.machine import ROOT, open_folder
from support.operating import Flower
from support.sessions import Tools, keep_busy, outcome_of
from support.up import Up
from support.waiting import eventually
from support.web import http_server, typed

SECRET = "a-secret-of-the-smoke-test"
PROFILE = {
    "env_file": "secrets.env",
    "terminal": {"env_passthrough": ["SHOP_TOKEN"]},
    "security": {"allow_private_urls": True},
    "plugins": [str(ROOT / "tests/support/toolbox.py")],
    "mcp_servers": {"plain": plain()} if find_spec("mcp") else {},
    "approvals": {"tools": {"shift": "allow"}},
}


@pytest.fixture(scope="module")
def up():
    with open_folder() as folder, closing(Up(folder)) as up:
        (folder / "secrets.env").write_text(f"SHOP_TOKEN={SECRET}\n")
        (folder / "config.yaml").write_text(yaml.safe_dump({"profiles": {"default": PROFILE}}))
        up.start("--config", folder / "config.yaml", "--port", "0")
        yield up


@pytest.fixture
def session(up, request):
    with Client(up.url) as client, closing(client.session(request.node.name)) as session:
        yield session


@pytest.fixture
def tools(session):
    return Tools(session)


def test_a_command_keeps_its_variables_for_the_next(tools):
    tools.sh("export GREETING=hello")
    assert tools.sh("echo $GREETING") == "hello"


def test_a_file_is_written_patched_found_and_read(tools):
    ok(tools.write_file(path="a.py", content="price = 1\n"))
    ok(tools.patch(path="a.py", old_string="1", new_string="2"))
    assert ok(tools.search_files(pattern="price = 2"))["total_count"] == 1
    assert "price = 2" in ok(tools.read_file(path="a.py"))["content"]


def test_a_python_program_calls_a_tool(tools):
    assert tools.run("print(terminal('echo 42')['output'])").strip() == "42"


def test_a_typescript_program_calls_a_tool(tools):
    code = "const ran: {output: string} = await api.terminal({command: 'echo 42'}); return ran.output"
    assert ok(tools.run_code(code=code))["result"] == "42"


def test_wrong_arguments_are_refused(tools):
    assert tools.read_file(path=["a"]).error.code == "invalid_arguments"


def test_a_secret_is_masked(tools):
    assert tools.sh("echo ${#SHOP_TOKEN}") == str(len(SECRET))
    assert SECRET not in tools.sh("echo $SHOP_TOKEN")


def test_a_cancel_kills_the_command(session, sleeper):
    call = keep_busy(session, sleeper)
    call.cancel()
    assert outcome_of(call)[0] == "cancelled"
    eventually(lambda: sleeper.count() == 0, "the command to end")


def test_a_file_is_uploaded_and_downloaded(session, tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(range(256)))
    session.upload(tmp_path / "a.bin")
    session.download("a.bin", tmp_path / "b.bin")
    assert (tmp_path / "b.bin").read_bytes() == bytes(range(256))


def test_a_plugins_tool_is_found_and_called(tools):
    assert names(tools.tool_search(query="moving points"))[0] == "shift"
    assert ok(tools.tool_call(name="shift", arguments={"point": {"x": 1}})) == {"x": 2, "y": 0}


@pytest.mark.extra
def test_an_mcp_servers_tool_is_called(tools):
    assert ok(tools.tool_call(name="mcp__plain__who"))["result"]


@pytest.mark.extra
def test_a_web_page_is_read(tools):
    page = typed(f"<html><body><article><p>{'Tides rise twice a day. ' * 20}</p></article>", "text/html")
    with http_server(lambda _: page) as server:
        (result,) = ok(tools.web_extract(urls=[server.url]))["results"]
    assert result["content"].startswith("Tides rise twice a day.")


def test_the_asyncio_client_runs_a_command(up):
    async def run():
        async with AsyncClient(up.url) as client:
            session = await client.session("asyncio")
            return await session.call("terminal", {"command": "echo hello"})

    assert ok(asyncio.run(run()))["output"] == "hello"


def test_the_command_line_runs_a_command(up):
    ran = up.command("call", "terminal", '{"command": "echo hello"}')
    assert (ran.returncode, ran.stdout) == (0, "hello\n")


@pytest.mark.extra
def test_flower_shows_a_call(up, session):
    call = session.submit("terminal", {"command": "true"})
    assert Flower(up.service.log).task(call.id, "SUCCESS")["uuid"] == call.id
