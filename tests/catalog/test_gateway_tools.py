"""Gateway tools: functions that a worker calls in the gateway's process."""

import asyncio
import subprocess
import sys
import threading
import tracemalloc
from datetime import date
from functools import partial

import pytest

from hermes_tasks import ConfigError
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.plugin import Context, tool
from hermes_tasks.plugin.function_tool import FunctionTool
from support.catalog import code_of, names, ok
from support.guarding import new_session
from support.sessions import ONE_AT_A_TIME, Tools, outcome_of
from support.waiting import TIMEOUT, eventually

PROFILES = {"default": {}, "single": ONE_AT_A_TIME["default"], "hasty": {"tools": {"gateway_timeout": 0.5}}}
pytestmark = pytest.mark.xdist_group(__name__)
OTHER_GATEWAY = """
import sys, time
from hermes_tasks import Client
def stall():
    print("running", flush=True)
    time.sleep(600)
client = Client(sys.argv[1])
client.session("elsewhere", gateway_tools=[stall])
print("open", flush=True)
time.sleep(600)
"""


def shout(text: str, times: int = 1) -> str:
    """Sends a loud message."""
    return text.upper() * times


def test_a_program_finds_and_calls_a_gateway_tool_which_runs_once(client):
    sent = []

    def send_message(text: str, context: Context):
        sent.append((text, context.session))
        return {"number": len(sent)} if text else 1 / 0

    tools = new_session(client, toolsets=["code_execution"], gateway_tools=[shout, send_message])
    assert names(tools.tool_search(query="loud")) == ["shout"]
    assert tools.shout(text="a\n", times="2").text == "A\nA\n"
    code = """from concurrent.futures import ThreadPoolExecutor
replies = ThreadPoolExecutor(10).map(lambda it: tool_call('send_message', {'text': str(it)}), range(30))
print(len([it['number'] for it in replies]))"""
    assert tools.run(code) == "30\n"
    assert sorted(sent) == sorted((str(it), tools.session.id) for it in range(30))
    assert code_of(tools.send_message(text=5)) == "invalid_arguments"
    assert tools.send_message(text="").value == {"error": "ZeroDivisionError: division by zero"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({1: (float("nan"), "a\udc80")}, {"1": [None, "a\ufffd"]}),
        ({date(2030, 1, 2): [float("inf"), b"\0", iter("ab")]}, {"2030-01-02": [None, "AA==", ["a", "b"]]}),
    ],
    ids=["plain", "other"],
)
def test_a_gateway_tools_value_arrives_as_valid_json(client, value, expected):
    assert new_session(client, gateway_tools=[tool(name="give")(lambda: value)]).give().value == expected


def test_a_plain_value_is_encoded_without_a_copy():
    value = [[]] * 1_000_000
    give = FunctionTool(tool(name="give")(lambda: value))
    tracemalloc.start()
    try:
        outcome = give.run({}, Context("default", "s", "c", CancelScope()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(outcome) < peak < 5 * len(outcome)


def test_a_gateway_tool_belongs_to_its_session_and_the_children_that_ask_for_it(client):
    session = new_session(client, gateway_tools=[shout]).session
    assert code_of(new_session(client).shout(text="a")) == "unknown_tool"
    scopes = [{}, {"toolsets": ["gateway"]}, {"toolsets": [], "additional_tools": ["shout"]}]
    scopes += [{"toolsets": ["file"]}, {"disabled_toolsets": ["gateway"]}]
    results = [Tools(session.delegate(str(n), **it)).shout(text="a") for n, it in enumerate(scopes)]
    assert list(map(code_of, results)) == [None] * 3 + ["unknown_tool"] * 2
    assert code_of(Tools(client.session(session.id, gateway_tools=[])).shout(text="a")) == "unknown_tool"


def test_a_gateway_tool_runs_in_the_calling_client_or_else_the_last_to_open_the_session(served):
    def opened(answer):
        return Tools(served.client().session("shared", gateway_tools=[tool(name="which")(lambda: answer)]))

    first, second, bystander = opened("first"), opened("second"), Tools(served.client().session("shared"))
    assert [ok(it.which()) for it in (first, second, bystander)] == ["first", "second", "second"]


def test_waiting_for_a_gateway_tool_counts_against_no_limit(client):
    def sub_agent():
        return tools.sh("echo inner")

    tools = new_session(client, profile="single", gateway_tools=[sub_agent])
    assert tools.run("print(tool_call('sub_agent'))") == "inner\n"


@pytest.mark.parametrize("profile", ["default", "hasty"])
def test_a_cancel_or_a_timeout_reaches_a_coroutine(client, profile):
    started, stopped = threading.Event(), threading.Event()

    async def wait():
        try:
            started.set()
            await asyncio.sleep(600)
        finally:
            stopped.set()

    call = new_session(client, profile=profile, gateway_tools=[wait]).session.submit("wait")
    assert started.wait(TIMEOUT)
    if profile == "default":
        call.cancel()
    assert outcome_of(call)[0] == ("cancelled" if profile == "default" else "timeout")
    assert stopped.wait(TIMEOUT)


def test_a_call_fails_when_the_gateway_is_gone(served, client):
    with subprocess.Popen(
        [sys.executable, "-c", OTHER_GATEWAY, served.redis.url], stdout=subprocess.PIPE
    ) as other:
        try:
            assert other.stdout.readline() == b"open\n"
            session = client.session("elsewhere")
            running = session.submit("stall")
            assert other.stdout.readline() == b"running\n"
        finally:
            other.kill()
    results = [it.result(TIMEOUT) for it in (session.submit("stall"), running)]
    assert [(code_of(it), it.error.details["started"]) for it in results] == [
        ("tool_unavailable", False),
        ("tool_unavailable", True),
    ]
    eventually(lambda: not served.keys("*:asking", "*:admitted"), "nothing to be left")


@pytest.mark.parametrize(
    "functions", [[lambda: 1], [shout, shout], [tool(name="terminal")(lambda: 1)], ["text"]]
)
def test_a_function_that_cannot_be_a_tool_is_the_programmers_error(client, functions):
    with pytest.raises(ConfigError):
        client.session("wrong", gateway_tools=functions)


def test_a_partials_bound_arguments_are_hidden_and_a_method_can_be_renamed(client):
    def remember(text: "str", *, store: threading.local, token: str, **more) -> "OnlyForTypeCheckers":  # noqa: F821
        store.append((text, token, more))

    store = []
    functions = [partial(remember, store=store, token="private"), tool(name="size")(store.__len__)]
    tools = new_session(client, gateway_tools=[*functions, tool(name="never", available=bool)(lambda: 1)])
    assert list(ok(tools.tool_describe(name="remember"))["parameters"]["properties"]) == ["text"]
    ok(tools.remember(text="a", token="other", colour="red"))
    assert (store, ok(tools.size())) == ([("a", "private", {"colour": "red"})], 1)
    assert code_of(tools.never()) == "unknown_tool"
