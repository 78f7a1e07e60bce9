"""`hermes-tasks mcp`, through the official client, in both generations of the protocol."""

import asyncio
import json
import re
import signal
import subprocess
from contextlib import asynccontextmanager, closing, contextmanager

import httpx2
import pytest
import yaml
from click.testing import CliRunner
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from hermes_tasks.cli.main import main
from hermes_tasks.toolsets.names import BASIC_TOOLSETS
from support.catalog import plain
from support.guarding import ASKS
from support.machine import COMMAND, descendants, open_folder
from support.services import Fleet, clean_environment
from support.waiting import TIMEOUT, eventually

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.anyio]
OLD, NEW = "2025-11-25", "2026-07-28"
both_protocols = pytest.mark.parametrize("protocol", [OLD, NEW])
PROFILES = {
    "default": {"approvals": ASKS, "mcp_servers": {"plain": plain()}},
    "hasty": {"approvals": {**ASKS, "timeout": 0.5}},
}
TOKENS = {
    "all": {"token": "a" * 16},
    "other": {"token": "o" * 16, "toolsets": ["terminal"]},
    "files": {"token": "f" * 16, "toolsets": "file"},
    "hasty": {"token": "h" * 16, "profile": "hasty"},
}
ASKING = {"command": "mktemp -p . && echo ran"}
IMAGE = {"type": "image", "data": "iVBORw0KGgo" * 20_000, "mimeType": "image/png"}
HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def served():
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(profiles=PROFILES)
        yield fleet


@contextmanager
def started(*arguments, **variables):
    argv, env = [*COMMAND, "mcp", *map(str, arguments)], clean_environment(**variables)
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.kill()


def address_of(server):
    return re.search(r"http://127\.0\.0\.1:\d+/mcp$", server.stdout.readline())[0]


@pytest.fixture(scope="module")
def url(served):
    file = served.folder / "tokens.yaml"
    file.write_text(yaml.safe_dump({"tokens": TOKENS}), encoding="utf-8-sig", newline="\r\n")
    with started("--http", "--port", 0, "--token-file", file, "--broker", served.redis.url) as server:
        yield address_of(server)


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]['token']}"}


def client_of(transport, protocol, user=None):
    return Client(transport, mode="legacy" if protocol == OLD else "auto", elicitation_callback=user)


@asynccontextmanager
async def connected(url, protocol, name="all", user=None):
    async with (
        asyncio.timeout(2 * TIMEOUT),
        httpx2.AsyncClient(headers=bearer(name), timeout=TIMEOUT, trust_env=False) as http,
        client_of(streamable_http_client(url, http_client=http), protocol, user) as client,
    ):
        assert client.protocol_version == protocol
        yield client


def accepting(choice="once"):
    return types.ElicitResult(action="accept", content={"choice": choice})


class User:
    def __init__(self, *replies):
        self.replies, self.forms = list(replies), []

    async def __call__(self, _context, form):
        self.forms.append(form)
        return self.replies.pop(0)


class Progress:
    def __init__(self):
        self.numbers, self.text = [], ""

    async def __call__(self, number, _total, message):
        self.numbers.append(number)
        self.text += message


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


async def sh(client, command):
    return (await client.call_tool("terminal", {"command": command})).structured_content["output"]


async def check_progress_and_cancel(client, sleeper):
    progress = Progress()
    call = asyncio.create_task(
        client.call_tool("terminal", {"command": f"echo early; {sleeper}"}, progress_callback=progress)
    )
    await until(lambda: "early" in progress.text and sleeper.count())
    assert progress.numbers == sorted(set(progress.numbers))
    call.cancel()
    await until(lambda: not sleeper.count())


@both_protocols
async def test_one_line_gives_an_editor_the_tools_in_its_folder(protocol, tmp_path, sleeper):
    before = descendants()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"profiles": {"default": {"approvals": ASKS}}}))
    command = StdioServerParameters(
        command=COMMAND[0],
        args=[*COMMAND[1:], "mcp", "--config", "config.yaml"],
        cwd=tmp_path,
        env=clean_environment(),
    )
    user = User(accepting(), types.ErrorData(code=types.INTERNAL_ERROR, message="No window"))
    async with client_of(command, protocol, user) as client:
        assert client.protocol_version == protocol
        assert {"terminal", "patch", "run_code"} <= {it.name for it in (await client.list_tools()).tools}
        await sh(client, "mktemp made.XXXXXX")
        assert "always" in user.forms[0].requested_schema["properties"]["choice"]["enum"]
        await check_progress_and_cancel(client, sleeper)
        if protocol == OLD:  # the newer protocol cannot tell a server that asking failed
            refused = await client.call_tool("terminal", {"command": "mktemp made.XXXXXX"})
            assert refused.is_error
            assert "command_allowlist" in refused.structured_content["notices"][0]
        await client.call_tool("terminal", {"command": str(sleeper), "background": True})
        await until(sleeper.count)
    assert len(list(tmp_path.glob("made.*"))) == 1
    await until(lambda: not descendants() - before)


@pytest.mark.parametrize("end", ["closed", "signalled"])
def test_stdout_has_only_the_protocol_and_the_end_cancels_calls(end, served, sleeper):
    call = {"name": "terminal", "arguments": {"command": f"echo noise; {sleeper}"}}
    messages = [
        {"id": 1, "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
        {"id": 3, "method": "tools/call", "params": call},
    ]
    kept = ["--session", "kept"] if end == "signalled" else []
    with started("--toolsets", "terminal", *kept, HERMES_TASKS_BROKER_URL=served.redis.url) as server:
        lines = ["not JSON", *(json.dumps({"jsonrpc": "2.0", **it}) for it in messages)]
        print(*lines, sep="\r\n", file=server.stdin, flush=True)
        listed = next(it for it in map(json.loads, server.stdout) if it["id"] == 2)
        assert [it["name"] for it in listed["result"]["tools"]] == ["terminal", "process"]
        eventually(sleeper.count)
        server.stdin.close() if end == "closed" else server.terminate()
        assert server.wait(TIMEOUT) == 0
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in server.stdout)
    eventually(lambda: not sleeper.count())
    if kept:  # a session that had been closed would now have every tool
        assert len(served.client().session("kept").definitions()) == 2


@both_protocols
async def test_only_tools_that_change_nothing_are_marked_read_only(url, protocol):
    async with connected(url, protocol) as client:
        hints = {it.name: it.annotations for it in (await client.list_tools()).tools}
    reading = {"read_file", "search_files", "web_extract", "tool_search", "tool_describe"}
    writing = {"write_file", "patch"}
    running = {"terminal", "process", "execute_code", "run_code", "tool_call"}
    hints = {name: hints[name] for name in reading | writing | running}
    assert {name for name, it in hints.items() if it.read_only_hint} == reading
    assert {name for name, it in hints.items() if it.destructive_hint} == writing | running
    assert {name for name, it in hints.items() if it.open_world_hint} == running | {"web_extract"}
    assert {name for name, it in hints.items() if it.idempotent_hint} == reading | {"write_file"}


@both_protocols
async def test_progress_and_cancellation_over_http(url, protocol, sleeper):
    async with connected(url, protocol) as client:
        await check_progress_and_cancel(client, sleeper)


@both_protocols
async def test_results_keep_their_images_and_structure(url, protocol):
    given = {"content": [{"type": "text", "text": "A chart"}, IMAGE], "structuredContent": {"bars": 3}}
    async with connected(url, protocol) as client:
        for is_error in (False, True):
            arguments = {"name": "mcp__plain__reply", "arguments": {**given, "isError": is_error}}
            result = await client.call_tool("tool_call", arguments)
            assert [it.model_dump(by_alias=True, exclude_none=True) for it in result.content] == given[
                "content"
            ]
            assert (result.structured_content, result.is_error) == ({"bars": 3}, is_error)

        blocks = [{**IMAGE, "data": "iVBORw0KGgo="}, {**IMAGE, "data": "no picture"}]
        text, image = (await client.call_tool("run_code", {"code": f"return {json.dumps(blocks)}"})).content
        assert image.data == "iVBORw0KGgo="
        assert [it["data"] for it in json.loads(text.text)["result"]] == ["[attachment 1]", "no picture"]

        result = await client.call_tool("terminal", {"command": "echo héllo; exit 3"})
        assert json.loads(result.content[0].text) == result.structured_content
        assert (result.structured_content["output"], result.is_error) == ("héllo", False)
        for name, arguments in [("terminal", {}), ("nothing", None), ("mcp__plain__echo", {})]:
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert result.structured_content["error"]


@both_protocols
async def test_only_a_clear_yes_approves(url, protocol):
    refusals = [types.ElicitResult(action=it) for it in ("decline", "cancel")]
    refusals += [accepting("deny"), accepting("always"), accepting(["once"])]
    user = User(*refusals, types.ElicitResult(action="accept"))
    async with connected(url, protocol, user=user) as client:
        for _ in refusals:
            result = await client.call_tool("terminal", ASKING)
            assert result.is_error
            assert "denied" in result.content[0].text
        assert "ran" in await sh(client, ASKING["command"])
    assert len(user.forms) == 6
    assert ASKING["command"] in user.forms[0].message


@both_protocols
async def test_a_program_that_asks_many_times_runs_once(url, protocol):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
open("runs-{protocol}", "a").write("x")
ask = lambda _: terminal("mktemp -p .")["exit_code"]
print(ask(0), *ThreadPoolExecutor(3).map(ask, range(3)), open("runs-{protocol}").read())
"""
    user, progress = User(*[accepting()] * 4), Progress()
    async with connected(url, protocol, user=user) as client:
        result = await client.call_tool("execute_code", {"code": code}, progress_callback=progress)
    assert result.structured_content["output"].split() == ["0", "0", "0", "0", "x"]
    assert not user.replies
    assert progress.numbers == sorted(set(progress.numbers))
    assert progress.text.count("terminal: ok") == 4


async def test_a_retry_never_runs_the_call_again_and_is_good_for_nothing_else(url):
    arguments = {"command": "mkdir -p retried && mktemp -p retried"}

    def send(client, arguments=arguments, **retry):
        return client.session.call_tool("terminal", arguments, allow_input_required=True, **retry)

    async with connected(url, NEW, user=User()) as client, connected(url, NEW, "other", User()) as other:
        asked, asked_of_other = await send(client), await send(other)
        state, yes = asked.request_state, dict.fromkeys(asked.input_requests, accepting())
        for wrong in (
            send(other, request_state=state, input_responses=yes),
            send(client, ASKING, request_state=state, input_responses=yes),
            send(client, request_state=state[:-4], input_responses=yes),
            send(client, input_responses=yes),
        ):
            with pytest.raises(MCPError, match="requestState"):
                await wrong
        # An answer to another token's request is ignored, so both are still open.
        again = await send(other, request_state=asked_of_other.request_state, input_responses=yes)
        assert again.input_requests.keys() == asked_of_other.input_requests.keys()
        assert (await send(client, request_state=state)).input_requests.keys() == yes.keys()

        results = await asyncio.gather(
            *(send(client, request_state=state, input_responses=yes) for _ in "ab")
        )
        results.append(await send(client, request_state=state, input_responses=yes))
        assert len({it.content[0].text for it in results}) == 1
        assert await sh(client, "ls retried | wc -l") == "1"
        no = dict.fromkeys(again.input_requests, accepting("deny"))
        assert (await send(other, request_state=again.request_state, input_responses=no)).is_error


@both_protocols
async def test_a_client_that_cannot_ask_is_told_how_to_approve(url, protocol, served):
    progress = Progress()
    async with connected(url, protocol) as client:
        call = asyncio.create_task(client.call_tool("terminal", ASKING, progress_callback=progress))
        told = await until(lambda: re.search(r"hermes-tasks approve ([\w-]{36})", progress.text))
        assert served.client().answer(told[1], "once")
        assert "ran" in (await call).structured_content["output"]
        assert "notices" not in (await call).structured_content
    async with connected(url, protocol, "hasty") as client:
        result = await client.call_tool("terminal", ASKING)
        assert result.is_error
        assert "hermes-tasks approve" in result.content[0].text


async def test_a_prompt_is_withdrawn_when_its_request_expires(url):
    shown, withdrawn = asyncio.Event(), asyncio.Event()

    async def away(_context, _form):
        shown.set()
        try:
            await asyncio.Future()
        finally:
            withdrawn.set()

    async with connected(url, OLD, "hasty", away) as client:
        while not shown.is_set():  # on a busy machine a request can expire before it is shown
            assert (await client.call_tool("terminal", ASKING)).is_error
        await withdrawn.wait()


@both_protocols
async def test_a_token_has_its_own_tools_files_and_processes(url, protocol):
    async with (
        connected(url, protocol) as client,
        connected(url, protocol, "other") as other,
        connected(url, protocol, "files") as files,
    ):
        job = await client.call_tool("terminal", {"command": "true", "background": True})
        await sh(client, "echo mine > mine.txt; export MINE=1")
        assert await sh(other, "ls mine.txt 2>/dev/null; echo ${MINE-unset}") == "unset"
        poll = {"action": "poll", "session_id": job.structured_content["session_id"]}
        assert (await other.call_tool("process", poll)).is_error
        assert not (await client.call_tool("process", poll)).is_error
        names = {it.name for it in (await files.list_tools()).tools}
        assert names == set(BASIC_TOOLSETS["file"])
        assert (await files.call_tool("terminal", {"command": "true"})).is_error
        assert (await files.call_tool("read_file", {"path": "mine.txt"})).is_error
        large = await files.call_tool("write_file", {"path": "large", "content": "x" * 5_000_000})
        assert not large.is_error


def test_http_checks_the_origin_the_token_and_whose_connection_it_is(url):
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    with httpx2.Client(headers={"Accept": "application/json, text/event-stream"}, trust_env=False) as http:

        def status(headers, message=hello):
            return http.post(url, json=message, headers=headers).status_code

        for header in ("", "Bearer", "Bearer " + "x" * 16, "Basic " + "a" * 16, b"Bearer \xe9"):
            assert status({"Authorization": header}) == 401
        for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
            assert status({**bearer("all"), "Origin": origin}) == 403
        assert status({**bearer("all"), "Origin": url.removesuffix("/mcp")}) == 200

        mine = {"Mcp-Session-Id": http.post(url, json=hello, headers=bearer("all")).headers["mcp-session-id"]}
        ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
        assert status(bearer("other") | mine, ping) == 404
        assert http.delete(url, headers=bearer("other") | mine).status_code == 404
        assert status(bearer("all") | mine, ping) == 200


async def test_a_token_from_the_variable_is_served_until_a_signal(served, sleeper):
    variables = {
        "HERMES_TASKS_MCP_TOKEN": TOKENS["all"]["token"],
        "HERMES_TASKS_BROKER_URL": served.redis.url,
    }
    with started("--http", "--port", 0, "--toolsets", "terminal", **variables) as server:
        async with connected(address_of(server), NEW, user=User(accepting("session"))) as client:
            assert len((await client.list_tools()).tools) == 2
            for _ in range(2):
                assert "ran" in await sh(client, ASKING["command"])
            assert [it.approver for it in served.client().grants()] == ["mcp:default"]
            call = asyncio.create_task(client.call_tool("terminal", {"command": str(sleeper)}))
            await until(sleeper.count)
            server.send_signal(signal.SIGTERM)
            assert (await call).is_error
        assert server.wait(TIMEOUT) == 0
    assert not sleeper.count()


async def test_an_embedded_server_keeps_each_tokens_files_and_hides_them_from_the_others(tmp_path):
    file = tmp_path / "tokens.yaml"
    file.write_text(yaml.safe_dump({"tokens": {name: TOKENS[name] for name in ("all", "other")}}))
    arguments, variables = ("--http", "--port", 0, "--token-file", file), {"XDG_STATE_HOME": str(tmp_path)}
    with started(*arguments, **variables) as server:
        async with connected(address_of(server), NEW) as client:
            await sh(client, "echo mine > mine.txt")
        second = CliRunner().invoke(main, ["mcp", *map(str, arguments)], env=variables)
        assert (second.exit_code, "Another `mcp --http`" in second.output) == (2, True)
        server.terminate()
        assert server.wait(TIMEOUT) == 0
    (kept,) = tmp_path.rglob("mine.txt")
    with started(*arguments, **variables) as server:
        url = address_of(server)
        async with connected(url, NEW) as client, connected(url, NEW, "other") as other:
            assert await sh(client, "cat mine.txt") == "mine"
            assert await sh(other, f"cat mine.txt {kept} {file} 2>/dev/null; echo end") == "end"
        server.terminate()
        assert server.wait(TIMEOUT) == 0


@pytest.mark.parametrize(
    ("arguments", "tokens", "complaint"),
    [
        ("--http", None, "needs a bearer token"),
        ("--port 0", None, "needs --http"),
        ("--http --session a", None, "is for stdio"),
        ("--http", "tokens: {}", "it is empty"),
        ("--http", "tokens: {a: {token: too-short}}", "at least 16"),
        ("--http", "tokens: {a: {token: %s, toolset: file}}", "Did you mean 'toolsets'"),
        ("--http", "tokens: {a: {token: %s}, b: {token: %s}}", "the same token"),
        ("--http --toolsets file", "tokens: {a: {token: %s}}", "in that file"),
        ("--http --port 0", "tokens: {a: {token: %s, toolsets: [fil]}}", "'a': There is no toolset"),
        ("--http --port 0", "tokens: {a: {token: %s, profile: none}}", "'a': No worker has"),
    ],
)
def test_a_wrong_set_up_is_explained_without_showing_a_token(served, tmp_path, arguments, tokens, complaint):
    env = {"HERMES_TASKS_BROKER_URL": served.redis.url}
    if tokens:
        env["HERMES_TASKS_MCP_TOKEN_FILE"] = str(tmp_path / "tokens.yaml")
        (tmp_path / "tokens.yaml").write_text(tokens.replace("%s", "s" * 16))
    ran = CliRunner().invoke(main, ["mcp", *arguments.split()], env=env)
    assert ran.exit_code == 2
    assert complaint in ran.output
    assert "s" * 16 not in ran.output
    assert "too-short" not in ran.output
