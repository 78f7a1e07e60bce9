"""The asyncio versions of `Client`, `Session` and `Call`.

They run the same code as the blocking classes, with an `AsyncioBackend` instead of `SYNC`. See
concurrency.py.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from hermes_tasks.client import file_bytes, snapshots
from hermes_tasks.client.async_events import AsyncEvents
from hermes_tasks.client.call import Call
from hermes_tasks.client.call_core import CallCore
from hermes_tasks.client.client import Client, Path
from hermes_tasks.client.concurrency import AsyncioBackend
from hermes_tasks.client.exact_commands import Command, ExecResult, run_command
from hermes_tasks.client.file_objects import Readable, Writable
from hermes_tasks.client.session_core import Arguments, SessionCore
from hermes_tasks.client.session_listing import SessionListing
from hermes_tasks.client.transfers import Download, OnProgress, Transfer, Upload
from hermes_tasks.model.address import DEFAULT_NAMESPACE
from hermes_tasks.model.approvals import ApprovalRequest, Grant
from hermes_tasks.model.events import Event
from hermes_tasks.model.result import Proposal, Result
from hermes_tasks.model.sessions import SessionInfo
from hermes_tasks.model.snapshots import Changes, Snapshot
from hermes_tasks.plugin.function_tool import FunctionTool
from hermes_tasks.toolsets.definitions import Format

IO_THREADS = 16
T = TypeVar("T")


class AsyncCall:
    """The asyncio version of `Call`, with the same arguments, results and exceptions.

    Attributes:
        id (str): The call's id, which is also the id of its Celery task.
    """

    def __init__(self, core: CallCore, concurrency: AsyncioBackend) -> None:
        self.id = core.id
        self._core = core
        self._concurrency = concurrency

    def __repr__(self) -> str:
        return f"AsyncCall({self.id!r})"

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the call to end, and return its result. See `Call.result`.

        A timeout, or cancelling the task, stops only the waiting. The call keeps running.
        """
        return await self._core.wait_for_result(self._concurrency, timeout)

    def events(self, after: str | None = None, *, timeout: float | None = None) -> AsyncIterator[Event]:
        """Iterate over the call's events with `async for`. See `Call.events`.

        The iterator may be started in one event loop and continued in another.
        """
        return AsyncEvents(partial(self._core.events, self._concurrency), after, timeout)

    async def cancel(self) -> bool:
        """Ask for the call to be stopped, and return whether it was still unfinished. See `Call.cancel`."""
        return await self._concurrency.run_io(self._core.cancel)


class AsyncSession:
    """The asyncio version of `Session`, with the same arguments, results and exceptions.

    Attributes:
        id (str): The id with which the session was opened.
        profile (str): The name of the session's profile.
    """

    def __init__(self, core: SessionCore, concurrency: AsyncioBackend) -> None:
        self.id = core.id
        self.profile = core.profile
        self._core = core
        self._concurrency = concurrency

    def __repr__(self) -> str:
        return f"AsyncSession({self.id!r}, profile={self.profile!r})"

    async def submit(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> AsyncCall:
        """Submit a tool call, and return without waiting for its result. See `Session.submit`."""
        submit = partial(self._core.submit, tool, arguments, idempotency_key, timeout)
        return AsyncCall(await self._concurrency.run_io(submit), self._concurrency)

    async def call(
        self,
        tool: str,
        arguments: Arguments = None,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Submit a tool call and return its result. See `Session.call`.

        Cancelling the task cancels the call.
        """
        return await self._core.call(self._concurrency, tool, arguments, idempotency_key, timeout)

    async def delegate(
        self,
        id: str,
        *,
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
    ) -> "AsyncSession":
        """Open or resume a child session. See `Session.delegate`."""
        delegate = partial(self._core.delegate, id, toolsets, disabled_toolsets, additional_tools, plan_mode)
        return AsyncSession(await self._concurrency.run_io(delegate), self._concurrency)

    async def definitions(self, format: Format = "openai") -> list[dict[str, Any]]:
        """Return the definitions of the session's tools, to send to a model. See `Session.definitions`."""
        return await self._concurrency.run_io(partial(self._core.definitions, format))

    async def info(self) -> dict[str, Any]:
        """Describe the session's environment. See `Session.info`."""
        return await self._core.info(self._concurrency)

    def events(self, after: str | None = None, *, timeout: float | None = None) -> AsyncIterator[Event]:
        """Iterate over the events of background processes with `async for`. See `Session.events`."""
        return AsyncEvents(partial(self._core.events, self._concurrency), after, timeout)

    async def exec(
        self,
        command: Command,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> ExecResult:
        """Run a command, and return its exact output. See `Session.exec`.

        Cancelling the task kills the command.
        """
        return await run_command(self._core, self._concurrency, command, stdin, env, cwd, user, timeout)

    async def upload(
        self, source: Path | Readable, destination: Path | None = None, *, progress: OnProgress | None = None
    ) -> Transfer:
        """Copy a file or a folder into the session's environment. See `Session.upload`.

        Cancelling the task cancels the upload. `progress` may be a coroutine function.
        """
        return await Upload(
            self._core, self._concurrency, source, destination, _bind_to_current_loop(progress)
        ).run()

    async def download(
        self,
        source: Path,
        destination: Path | Writable | None = None,
        *,
        progress: OnProgress | None = None,
        trust_links: bool = False,
    ) -> Transfer:
        """Copy a file or a folder out of the session's environment. See `Session.download`.

        Cancelling the task cancels the download. `progress` may be a coroutine function.
        """
        report = _bind_to_current_loop(progress)
        return await Download(
            self._core, self._concurrency, source, destination, report, trust_links=trust_links
        ).run()

    async def read_bytes(self, path: Path) -> bytes:
        """Return the exact content of a file in the session's environment. See `Session.read_bytes`."""
        return await file_bytes.read_bytes(self._core, self._concurrency, path)

    async def write_bytes(self, path: Path, data: bytes | bytearray | memoryview) -> int:
        """Replace a file's content in the session's environment, or create it. See `Session.write_bytes`."""
        return await file_bytes.write_bytes(self._core, self._concurrency, path, data)

    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Store the session's files, directory and exported variables. See `Session.snapshot`."""
        return await snapshots.take_snapshot(self._core, self._concurrency, name)

    async def snapshots(self) -> list[Snapshot]:
        """Return the session's snapshots, oldest first. See `Session.snapshots`."""
        return await snapshots.list_snapshots(self._core, self._concurrency)

    async def changes(self, snapshot: Snapshot | str) -> Changes:
        """Compare the workspace with a snapshot. See `Session.changes`."""
        return await snapshots.list_changes(self._core, self._concurrency, snapshot)

    async def restore(self, snapshot: Snapshot | str) -> Snapshot:
        """Put the session back to a snapshot, and return one that undoes that. See `Session.restore`."""
        return await snapshots.restore(self._core, self._concurrency, snapshot)

    async def fork(self, name: str, snapshot: Snapshot | str | None = None) -> "AsyncSession":
        """Create a top-level session with a copy of this one's files. See `Session.fork`."""
        core = await snapshots.fork(self._core, self._concurrency, name, snapshot)
        return AsyncSession(core, self._concurrency)

    async def close(self) -> None:
        """Close the session and its children, cancel their calls and kill their processes."""
        await self._core.close(self._concurrency)

    async def delete(self) -> None:
        """Close the session, and remove its files and results everywhere. See `Session.delete`."""
        await self._core.delete(self._concurrency)


class AsyncClient:
    """The asyncio version of `Client`, with the same arguments, results and exceptions.

    Use it with `async with`, or await `close`. It never blocks the event loop, and a call that is being
    awaited holds no thread.
    """

    def __init__(self, url: str | None = None, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        """Create a client for a broker that is already running. See `Client`."""
        client = Client(url, namespace=namespace)
        self._start(lambda: client)

    @classmethod
    def embedded(
        cls, config: Path | Mapping[str, Any] | None = None, *, state_dir: Path | None = None
    ) -> Self:
        """Start a private Redis and one worker in the background. See `Client.embedded`.

        Enter the client with `async with`, or await it, to wait until they are ready and to see any error.
        """
        return cls._from_factory(partial(Client.embedded, config, state_dir=state_dir))

    @classmethod
    def _from_factory(cls, make_client: Callable[[], Client]) -> Self:
        """Return a client whose blocking `Client` is made by `make_client`, in a background thread."""
        self = cls.__new__(cls)
        self._start(make_client)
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
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        create: bool = True,
        gateway_tools: Iterable[Callable[..., Any]] | None = None,
        on_approval: Callable[[ApprovalRequest], Awaitable[str | None] | str | None] | None = None,
        on_proposals: Callable[[list[Proposal]], object] | None = None,
    ) -> AsyncSession:
        """Open or resume a session. See `Client.session`.

        Callbacks and gateway tools may be coroutine functions, which run on the event loop that opened the
        session. Plain functions run in threads.
        """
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
            env=env,
            labels=labels,
            create=create,
            gateway_tools=tools,
            on_approval=None if on_approval is None else partial(_call_on_loop, loop, on_approval),
            on_proposals=None if on_proposals is None else partial(_call_on_loop, loop, on_proposals),
        )
        session = await self._with_client(open_session)
        return AsyncSession(session._core, self._concurrency)  # noqa: SLF001

    def sessions(
        self, *, profile: str | None = None, labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[SessionInfo]:
        """Iterate over the top-level sessions with `async for`. See `Client.sessions`."""
        listing = SessionListing(profile, labels)

        async def iterate() -> AsyncIterator[SessionInfo]:
            while listing.has_more:
                for info in await self._with_client(lambda it: listing.read_page(it._context)):  # noqa: SLF001
                    yield info

        return iterate()

    async def get_call(self, id: str) -> AsyncCall:
        """Return a call that any process has submitted. See `Client.get_call`."""
        return self._wrap_call(await self._with_client(lambda it: it.get_call(id)))

    async def approvals(self) -> list[ApprovalRequest]:
        """Return the open approval requests of every session, starting with the first to expire."""
        return await self._with_client(Client.approvals)

    async def answer(self, request_id: str, choice: str, *, approver: str | None = None) -> bool:
        """Answer an approval request, and return whether the answer counted. See `Client.answer`."""
        return await self._with_client(lambda it: it.answer(request_id, choice, approver=approver))

    async def grants(self) -> list[Grant]:
        """Return the grants that the answers `session` and `always` have created and that still hold."""
        return await self._with_client(Client.grants)

    async def withdraw(self, grant_id: str) -> bool:
        """Withdraw a grant, and return whether there was one. See `Client.withdraw`."""
        return await self._with_client(lambda it: it.withdraw(grant_id))

    async def apply(self, proposal_id: str) -> AsyncCall:
        """Run a proposed call. See `Client.apply`."""
        return self._wrap_call(await self._with_client(lambda it: it.apply(proposal_id)))

    async def close(self) -> None:
        """Close the connections, and stop the broker if it is embedded. See `Client.close`."""

        def close() -> None:
            self._threads.shutdown()  # first, so that the cancels of interrupted calls are sent
            if self._client.exception() is None:
                self._client.result().close()

        await asyncio.shield(self._concurrency.run_callback(close))

    def _start(self, make_client: Callable[[], Client]) -> None:
        self._threads = ThreadPoolExecutor(IO_THREADS, "hermes-tasks")
        self._concurrency = AsyncioBackend(self._threads)
        self._client: Future[Client] = self._threads.submit(make_client)

    def _wrap_call(self, call: Call) -> AsyncCall:
        return AsyncCall(call._core, self._concurrency)  # noqa: SLF001

    async def _with_client(self, work: Callable[[Client], T]) -> T:
        """Run `work` on the blocking client in a thread, once that client exists."""
        return await self._concurrency.run_io(lambda: work(self._client.result()))


def _bind_to_current_loop(progress: OnProgress | None) -> OnProgress | None:
    return None if progress is None else partial(_call_on_loop, asyncio.get_running_loop(), progress)


def _call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., Any], *args: object) -> Any:
    """Call a callback from another thread. If it returns an awaitable, run that on `loop` and wait for it."""

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    answer = callback(*args)
    if inspect.isawaitable(answer):
        return asyncio.run_coroutine_threadsafe(wait(answer), loop).result()
    return answer
