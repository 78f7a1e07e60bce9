"""An iterator over events belongs to no event loop and to no thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from hermes_tasks import AsyncClient
from support.sessions import Tools
from support.waiting import TIMEOUT


async def step(events):
    return next(events)


def waiting_for(file):
    return {"command": f"until [ -e {file} ]; do sleep .02; done; echo out"}


def test_a_calls_events_go_on_after_the_loop_in_which_they_began(module_fleet, tmp_path):
    call = module_fleet.client().session("call").submit("terminal", waiting_for(tmp_path / "go"))
    events = call.events(timeout=TIMEOUT)
    assert asyncio.run(step(events)).type == "started"
    (tmp_path / "go").touch()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, step(events)).result().type == "output"
    assert [it.type for it in events][-1:] == ["finished"]


def test_a_sessions_events_go_on_after_the_loop_in_which_they_began(module_fleet):
    tools = Tools(module_fleet.client().session("session"))
    events = tools.session.events(timeout=TIMEOUT)
    for code in (3, 4):
        tools.start(f"exit {code}", notify_on_complete=True)
        assert asyncio.run(step(events)).exit_code == code


def test_asynchronous_events_go_on_in_another_loop_and_after_a_cancelled_wait(module_fleet, tmp_path):
    client = AsyncClient(module_fleet.redis.url)

    async def begin():
        call = await (await client.session("async")).submit("terminal", waiting_for(tmp_path / "go"))
        events = call.events(timeout=TIMEOUT)
        assert (await anext(events)).type == "started"
        return events

    async def go_on(events):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.05)
        (tmp_path / "go").touch()
        async with client:
            return [it.type async for it in events]

    assert asyncio.run(go_on(asyncio.run(begin()))) == ["output", "finished"]
