"""An httpx transport that connects only to addresses that it has checked."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import httpx

from hermes_tasks.config.security import Security
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.web import addresses, domains

_CONNECT_TIMEOUT_PER_ADDRESS = 4


class PinnedTransport(httpx.AsyncBaseTransport):
    """Resolves a request's host once, checks the addresses, and connects to one of those same addresses.

    This defeats DNS rebinding. Redirects and retries pass through here too.
    """

    def __init__(self, security: Security | None) -> None:
        """With no `security`, every host is allowed. That is for URLs that the operator configured."""
        self._security = security
        # Disable keep-alive: the connection pool is keyed by address, so a connection could be reused for a
        # host name that its certificate was not verified for.
        self._transport = httpx.AsyncHTTPTransport(
            verify=_ssl_context(), limits=httpx.Limits(max_keepalive_connections=0)
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        *earlier, last = await self._addresses(domains.parse(str(request.url)))
        for address in earlier:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._send(request, address, _CONNECT_TIMEOUT_PER_ADDRESS)
        return await self._send(request, last, None)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _addresses(self, url: httpx.URL) -> list[str]:
        if self._security is None:
            return await _resolve(url.raw_host)
        domains.check(url, self._security)
        found = await _resolve(url.raw_host)
        if not all(addresses.is_allowed(it, allow_private=self._security.allow_private_urls) for it in found):
            raise CallFailedError(
                "blocked", f"{url.host} is blocked, since its address is private or reserved."
            )
        return found

    async def _send(
        self, request: httpx.Request, address: str, connect_timeout: float | None
    ) -> httpx.Response:
        name = request.url.raw_host.decode().rstrip(".")
        pinned = httpx.Request(
            request.method,
            request.url.copy_with(host=address),
            headers=request.headers,
            stream=request.stream,
            extensions={"sni_hostname": name, "timeout": {"connect": connect_timeout}},
        )
        return await self._transport.handle_async_request(pinned)


async def _resolve(host: bytes) -> list[str]:
    # Avoid the loop's default executor: the loop waits for that when it closes, and a lookup cannot be
    # interrupted.
    thread = ThreadPoolExecutor(1, "resolver")
    lookup = thread.submit(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    thread.shutdown(wait=False)
    try:
        found = await asyncio.wrap_future(lookup)
    except OSError as error:
        if error.errno == socket.EAI_AGAIN:
            raise httpx.ConnectError("the name server does not answer") from None
        raise CallFailedError("tool_failed", f"The host {host.decode()} was not found.") from None
    return list(dict.fromkeys(str(it[4][0]) for it in found))


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
