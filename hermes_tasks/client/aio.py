"""The asyncio twins. Each holds its blocking one, and only decides how to wait."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from hermes_tasks.client.async_events import AsyncEvents
from hermes_tasks.client.call import Call
from hermes_tasks.client.client import Client, Path
from hermes_tasks.client.concurrency import AsyncioBackend
from hermes_tasks.client.session import Arguments, Session
from hermes_tasks.client.transfers import Download, OnProgress, Transfer, Upload
from hermes_tasks.model.address import DEFAULT_NAMESPACE
from hermes_tasks.model.approvals import ApprovalRequest, Grant
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import Proposal, Result
from hermes_tasks.plugin.function_tool import FunctionTool
from hermes_tasks.toolsets.definitions import Format

IO_THREADS = 16
T = TypeVar("T")


class AsyncCall:
    """Like `Call`."""

    def __init__(self, call: Call, concurrency: AsyncioBackend) -> None:
        self.id = call.id
        self._call = call
        self._concurrency = concurrency

    def __repr__(self) -> str:
        return f"AsyncCall({self.id!r})"

    async def result(self, timeout: float | None = None) -> Result:
        """`TimeoutError`, or cancelling the task, stops the waiting and not the call."""
        return await self._call._await_result(self._concurrency, timeout)

    def events(self, after: str | None = None, *, timeout: float | None = None) -> AsyncIterator[Event]:
        return AsyncEvents(partial(self._call._events, self._concurrency), after, timeout)

    async def cancel(self) -> bool:
        return await self._concurrency.run_io(self._call.cancel)


class AsyncSession:
    """Like `Session`."""

    def __init__(self, session: Session, concurrency: AsyncioBackend) -> None:
        self.id = session.id
        self.profile = session.profile
        self._session = session
        self._concurrency = concurrency

    def __repr__(self) -> str:
        return f"Async{self._session!r}"

    async def submit(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> AsyncCall:
        send = partial(
            self._session.submit, tool, arguments, idempotency_key=idempotency_key, timeout=timeout
        )
        return AsyncCall(await self._concurrency.run_io(send), self._concurrency)

    async def call(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Cancelling the task cancels the call."""
        describe = partial(self._session._build_request, tool, arguments, idempotency_key, timeout)
        return await self._session._call(self._concurrency, describe)

    async def delegate(
        self,
        id: str,
        *,
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
    ) -> "AsyncSession":
        delegate = partial(
            self._session.delegate,
            id,
            toolsets=toolsets,
            disabled_toolsets=disabled_toolsets,
            additional_tools=additional_tools,
            plan_mode=plan_mode,
        )
        return AsyncSession(await self._concurrency.run_io(delegate), self._concurrency)

    async def definitions(self, format: Format = "openai") -> list[dict[str, Any]]:
        return await self._concurrency.run_io(partial(self._session.definitions, format))

    async def info(self) -> dict[str, Any]:
        return await self._session._info(self._concurrency)

    def events(self, after: str | None = None, *, timeout: float | None = None) -> AsyncIterator[Event]:
        return AsyncEvents(partial(self._session._events, self._concurrency), after, timeout)

    async def upload(
        self, source: Path, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        """Cancelling the task cancels the transfer, here and in `download`."""
        return await Upload(
            self._session, self._concurrency, source, destination, _bind_to_current_loop(progress)
        ).run()

    async def download(
        self, source: Path, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        return await Download(
            self._session, self._concurrency, source, destination, _bind_to_current_loop(progress)
        ).run()

    async def close(self) -> None:
        await self._session._close(self._concurrency)

    async def delete(self) -> None:
        await self._session._delete(self._concurrency)


class AsyncClient:
    """Like `Client`. A callback or a tool that is a coroutine runs on the loop that opened its session."""

    def __init__(self, url: str | None = None, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        client = Client(url, namespace=namespace)
        self._begin(lambda: client)

    @classmethod
    def embedded(
        cls, config: Path | Mapping[str, Any] | None = None, *, state_dir: Path | None = None
    ) -> Self:
        """It starts in the background. `async with`, or awaiting it, waits for that."""
        return cls._around(partial(Client.embedded, config, state_dir=state_dir))

    @classmethod
    def _around(cls, make: Callable[[], Client]) -> Self:
        self = cls.__new__(cls)
        self._begin(make)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._with_client(lambda _: None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def session(
        self,
        id: str,
        *,
        profile: str = "default",
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
        cwd: Path | None = None,
        image: str | None = None,
        gateway_tools: Iterable[Callable[..., Any]] | None = None,
        on_approval: Callable[[ApprovalRequest], Awaitable[str | None] | str | None] | None = None,
        on_proposals: Callable[[list[Proposal]], object] | None = None,
    ) -> AsyncSession:
        loop = asyncio.get_running_loop()
        tools: Any = None if gateway_tools is None else (FunctionTool(it, loop) for it in gateway_tools)
        open_session = partial(
            Client.session,
            id=id,
            profile=profile,
            toolsets=toolsets,
            disabled_toolsets=disabled_toolsets,
            additional_tools=additional_tools,
            plan_mode=plan_mode,
            cwd=cwd,
            image=image,
            gateway_tools=tools,
            on_approval=None if on_approval is None else partial(_call_on_loop, loop, on_approval),
            on_proposals=None if on_proposals is None else partial(_call_on_loop, loop, on_proposals),
        )
        return AsyncSession(await self._with_client(open_session), self._concurrency)

    async def get_call(self, id: str) -> AsyncCall:
        return AsyncCall(await self._with_client(lambda it: it.get_call(id)), self._concurrency)

    async def approvals(self) -> list[ApprovalRequest]:
        return await self._with_client(Client.approvals)

    async def answer(self, request_id: str, choice: str, *, approver: str | None = None) -> bool:
        return await self._with_client(lambda it: it.answer(request_id, choice, approver=approver))

    async def grants(self) -> list[Grant]:
        return await self._with_client(Client.grants)

    async def withdraw(self, grant_id: str) -> bool:
        return await self._with_client(lambda it: it.withdraw(grant_id))

    async def apply(self, proposal_id: str) -> AsyncCall:
        return AsyncCall(await self._with_client(lambda it: it.apply(proposal_id)), self._concurrency)

    async def close(self) -> None:
        def close() -> None:
            self._threads.shutdown()  # after the cancels of calls whose tasks were cancelled
            if self._client.exception() is None:
                self._client.result().close()

        await asyncio.shield(self._concurrency.run_callback(close))

    def _begin(self, make: Callable[[], Client]) -> None:
        self._threads = ThreadPoolExecutor(IO_THREADS, "hermes-tasks")
        self._concurrency = AsyncioBackend(self._threads)
        self._client: Future[Client] = self._threads.submit(make)

    async def _with_client(self, work: Callable[[Client], T]) -> T:
        return await self._concurrency.run_io(lambda: work(self._client.result()))


def _bind_to_current_loop(progress: OnProgress | None) -> OnProgress | None:
    return None if progress is None else partial(_call_on_loop, asyncio.get_running_loop(), progress)


def _call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., Any], *given: object) -> Any:
    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    answer = callback(*given)
    return (
        asyncio.run_coroutine_threadsafe(wait(answer), loop).result()
        if inspect.isawaitable(answer)
        else answer
    )
