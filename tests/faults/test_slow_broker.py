"""A worker that is far from Redis, or whose live output does not get through at all."""

from contextlib import closing

import pytest

from hermes_tasks.store.scripts import load_script
from support.machine import open_folder
from support.proxy import Proxy
from support.services import Fleet
from support.sessions import Tools
from support.waiting import TIMEOUT, eventually, output_until

REPORT = load_script("report", False).digest.encode()
CHATTY = """import sys, time
for n in range(400):
    print(n, flush=True)
    print(-n, file=sys.stderr, flush=True)
    time.sleep(.005)
"""


@pytest.fixture(scope="module")
def distant():
    with open_folder() as folder, closing(Fleet(folder)) as fleet, closing(Proxy(fleet.redis)) as proxy:
        fleet.worker(url=proxy.url)
        fleet.proxy = proxy
        yield fleet


@pytest.fixture
def session(distant, request):
    session = distant.client().session(request.node.name)
    Tools(session).sh("true")
    yield session
    distant.proxy.delay, distant.proxy.holds = 0, lambda request: False
    session.close()


def output_of(events, stream="stdout"):
    return "".join(it.text for it in events if it.type == "output" and it.stream == stream)


def hold_live_output(proxy):
    """Hold up the worker's reports of output. Return a list that gets an item when one has been held up."""
    held = []
    proxy.holds = lambda request: REPORT in request and b"stdout" in request and not held.append(1)
    return held


def test_a_chatty_program_far_from_redis_succeeds_and_loses_no_output(distant, session):
    distant.proxy.delay = 0.1
    call = session.submit("execute_code", {"code": CHATTY})
    events = list(call.events(timeout=TIMEOUT))
    assert (call.result().status, call.result().notices) == ("ok", [])
    assert output_of(events).split() == [str(n) for n in range(400)]
    assert output_of(events, "stderr").split() == [str(-n) for n in range(400)]
    assert list(call.events()) == events


@pytest.mark.parametrize("end", ["exit", "cancel", "timeout"])
@pytest.mark.parametrize("lines", [1000, 100_000])
def test_output_that_is_stuck_does_not_keep_a_call_from_ending(distant, session, sleeper, end, lines):
    held = hold_live_output(distant.proxy)
    command = f"echo first; until [ -e go ]; do sleep .02; done; seq {lines}; touch printed"
    command += "" if end == "exit" else f"; {sleeper}"
    call = session.submit("terminal", {"command": command, "timeout": 2 if end == "timeout" else 60})
    eventually(lambda: held)
    Tools(session).write_file(path="go", content="")
    if end == "cancel":
        eventually(sleeper.count)
        call.cancel()
    result = call.result(TIMEOUT)
    assert result.status == {"exit": "ok", "cancel": "cancelled", "timeout": "timeout"}[end]
    # The first write is still held, so all of this came with the result.
    events = list(call.events())
    assert output_of(events).split() == ["first", *map(str, range(1, lines + 1))]
    distant.proxy.holds = lambda request: False
    assert Tools(session).terminal(command="ls printed").notices == []  # the environment was not replaced
    assert list(call.events()) == events


def test_a_write_whose_reply_was_lost_is_not_stored_twice(distant, session):
    command = "echo a; until [ -e go ]; do sleep .02; done; echo b"
    proxy, held = distant.proxy, hold_live_output(distant.proxy)
    call = session.submit("terminal", {"command": command})
    eventually(lambda: held)
    proxy.passes_replies, proxy.holds = False, lambda request: False
    output_until(call, "a")
    proxy.mend()
    proxy.reset_connections()
    Tools(session).write_file(path="go", content="")
    assert output_of(list(call.events(timeout=TIMEOUT))) == "a\nb\n"
