"""The MCP server's process: it opens the sessions, serves a transport, and shuts down on a signal."""

import asyncio
import logging
import signal
import socket
import uuid
from collections.abc import Callable, Mapping

from hermes_tasks import AsyncClient, AsyncSession
from hermes_tasks.gateways.mcp.approvals import Approver
from hermes_tasks.gateways.mcp.http import serve_http
from hermes_tasks.gateways.mcp.server import make_server
from hermes_tasks.gateways.mcp.stdio import serve_stdio
from hermes_tasks.gateways.mcp.tokens import TokenBinding, token_digest
from hermes_tasks.model.approvals import default_approver
from hermes_tasks.model.errors import ConfigError, HermesTasksError, ScopeError, UnknownProfileError

logger = logging.getLogger(__name__)


class McpService:
    """Runs the MCP server over stdio with one session, or over HTTP with one session for each token."""

    def __init__(self, connect: Callable[[], AsyncClient], profile: str, *, is_embedded: bool) -> None:
        self._connect = connect
        self._profile = profile
        self._is_embedded = is_embedded

    async def run_stdio(self, session_id: str | None, toolsets: list[str] | None, cwd: str | None) -> None:
        stop = _stop_on_signals()
        async with self._connect() as client:
            session = await client.session(
                session_id or f"mcp-{uuid.uuid4()}", profile=self._profile, toolsets=toolsets, cwd=cwd
            )
            name, choices = f"mcp:{default_approver()}", ("once", "session", "always")
            server = make_server(session, Approver(client, name, choices, self._is_embedded))
            try:
                await serve_stdio(server, stop)
            finally:
                if not session_id or self._is_embedded:
                    await _close(session)

    async def run_http(
        self, bindings: Mapping[str, TokenBinding], listener: socket.socket, on_ready: Callable[[], object]
    ) -> None:
        stop = _stop_on_signals()
        async with self._connect() as client:
            sessions = {name: await self._open_session(client, name, it) for name, it in bindings.items()}
            # `always` is not offered, because it would also apply to the profile's other tokens.
            servers = {
                bindings[name].token: make_server(
                    session, Approver(client, f"mcp:{name}", ("once", "session"), self._is_embedded)
                )
                for name, session in sessions.items()
            }

            async def close_sessions() -> None:
                """Close the sessions before the server stops, so that waiting requests get a reply."""
                await stop.wait()
                await asyncio.gather(*map(_close, sessions.values()))

            await serve_http(servers, listener, on_ready, until=close_sessions)

    async def _open_session(self, client: AsyncClient, name: str, binding: TokenBinding) -> AsyncSession:
        # The id depends on the token, because another server on this broker may use the same name.
        session_id = f"mcp-{name}-{token_digest(binding.token)[:16]}"
        try:
            return await client.session(
                session_id, profile=binding.profile or self._profile, toolsets=binding.toolsets
            )
        except (ScopeError, UnknownProfileError) as error:
            raise ConfigError(f"The token '{name}': {error}") from None


async def _close(session: AsyncSession) -> None:
    try:
        await session.close()
    except HermesTasksError as error:
        logger.warning("The session %s was not closed. %s", session.id, error)


def _stop_on_signals() -> asyncio.Event:
    """Return an event that a stop signal sets. The same signal a second time ends the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        stop.set()
        loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)

    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` has it ignored
        signals.append(signal.SIGHUP)
    for number in signals:
        loop.add_signal_handler(number, on_signal, number)
    return stop
