"""`AsyncClient` and its sessions and calls."""

import asyncio
import inspect
import threading

import pytest

import hermes_tasks
from hermes_tasks import AsyncClient, BrokerUnavailableError, HermesTasksError
from support.guarding import ASKS, MARK
from support.waiting import TIMEOUT, eventually

PROFILES = {"default": {"approvals": {**ASKS, "tools": {"write_file": "propose"}}}}


@pytest.mark.parametrize("name", ["Client", "Session", "Call"])
def test_each_async_class_has_the_methods_and_parameters_of_the_blocking_one(name):
    def surface(kind):
        methods = inspect.getmembers(kind, callable)
        return {
            method: [(it.name, it.kind, it.default) for it in inspect.signature(function).parameters.values()]
            for method, function in methods
            if not method.startswith("_")
        }

    assert surface(getattr(hermes_tasks, f"Async{name}")) == surface(getattr(hermes_tasks, name))


def test_calls_events_callbacks_and_gateway_tools_work_on_one_loop(fleet):
    fleet.worker(profiles=PROFILES)

    async def main():
        loop, seen = asyncio.get_running_loop(), []

        async def on_approval(request):
            seen.append((await session.call("terminal", {"command": "echo asked"})).value["output"])
            return "once"

        async def on_proposals(proposals):
            return (await (await client.apply(proposals[0].id)).result()).status

        async def same_loop() -> bool:
            return asyncio.get_running_loop() is loop

        async with AsyncClient(fleet.redis.url) as client:
            callbacks = {
                "on_approval": on_approval,
                "on_proposals": on_proposals,
                "gateway_tools": [same_loop],
            }
            session = await client.session("one", **callbacks)
            call = await session.submit("terminal", MARK)
            types = [it.type async for it in call.events(timeout=TIMEOUT)]
            assert (types[:2], types[-1], seen) == (["started", "approval_requested"], "finished", ["asked"])
            assert (await session.call("write_file", {"path": "a", "content": ""})).value["proposals"] == "ok"
            assert (await session.call("same_loop")).value is True

            threads = threading.active_count()
            results = await asyncio.gather(*(session.call("read_file", {"path": "a"}) for _ in range(300)))
            assert {it.status for it in results} == {"ok"}
            assert threading.active_count() <= threads + 16
            await session.close()
        with pytest.raises(HermesTasksError, match="closed"):
            await client.approvals()

    asyncio.run(main())


def test_cancelling_a_task_cancels_its_call_and_not_one_that_it_only_waits_for(fleet, sleeper):
    fleet.worker()

    async def main():
        async with AsyncClient(fleet.redis.url) as client:
            session = await client.session("one")
            call = await session.submit("terminal", {"command": str(sleeper)})
            tasks = [
                asyncio.create_task(it)
                for it in (call.result(), session.call("terminal", {"command": str(sleeper)}))
            ]
            await asyncio.to_thread(eventually, lambda: sleeper.count() == 2, "both commands")
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return call.id

    call_id = asyncio.run(main())
    eventually(lambda: sleeper.count() == 1, "one command to end")
    assert fleet.client().get_call(call_id).cancel()


def test_the_event_loop_keeps_running_while_redis_is_stalled(fleet):
    fleet.worker()

    async def main():
        async with AsyncClient(fleet.redis.url) as client:
            session = await client.session("one")
            fleet.redis.admin.client_pause(TIMEOUT * 1000, all=False)
            steps = (session.info(), session.definitions(), client.session("two"), session.submit("process"))
            tasks = list(map(asyncio.create_task, steps))
            done, _ = await asyncio.wait(tasks, timeout=0.2)
            assert not done
            fleet.redis.admin.client_unpause()
            await asyncio.gather(*tasks)

    asyncio.run(main())


def test_an_embedded_client_starts_and_a_missing_broker_raises(tmp_path):
    async def main():
        async with AsyncClient.embedded() as client:
            assert (await (await client.session("one")).info())["backend"] == "local"
        async with AsyncClient(f"unix://{tmp_path}/none") as client:
            with pytest.raises(BrokerUnavailableError):
                await client.session("one")

    asyncio.run(main())
