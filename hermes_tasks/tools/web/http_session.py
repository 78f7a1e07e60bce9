"""Sends HTTP requests with retries, a deadline and a limit on the size of the body."""

import asyncio
import random
import ssl
import time
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

import httpx

from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.config.security import Security
from hermes_tasks.config.web import Web
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.web.transport import PinnedTransport

_BACKOFF_SECONDS = (0.5, 1.0)
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; hermes-tasks)", "Accept-Encoding": "gzip"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_BodyFilter = Callable[[httpx.Response], bool]


@dataclass(frozen=True)
class HttpSession:
    """The client and the limits for one search or one page, including its redirects."""

    client: httpx.AsyncClient
    max_bytes: int
    deadline: float

    async def send(self, request: httpx.Request, wants_body: _BodyFilter) -> tuple[httpx.Response, Payload]:
        """Send a request, retrying transient failures. Read the body only if `wants_body(response)`."""
        for backoff in _BACKOFF_SECONDS:
            pause = backoff * random.uniform(0.5, 1)
            try:
                response, body = await self._attempt(request, wants_body)
            except httpx.TransportError as error:
                if not (_is_transient(error) and self._has_time_for(pause)):
                    raise _transport_error(error) from None
            else:
                pause = max(pause, _retry_after(response))
                if not (response.status_code in _RETRY_STATUSES and self._has_time_for(pause)):
                    return response, body
            await asyncio.sleep(pause)
        try:
            return await self._attempt(request, wants_body)
        except httpx.TransportError as error:
            raise _transport_error(error) from None

    def _has_time_for(self, pause: float) -> bool:
        return time.monotonic() + pause < self.deadline

    async def _attempt(
        self, request: httpx.Request, wants_body: _BodyFilter
    ) -> tuple[httpx.Response, Payload]:
        try:
            async with aclosing(await self.client.send(request, stream=True)) as response:
                return response, await self._body(response) if wants_body(response) else Payload()
        # httpx wraps only the TLS errors of the handshake.
        except ssl.SSLError as error:
            raise httpx.ReadError("TLS failed") from error
        except (httpx.InvalidURL, ValueError):
            raise CallFailedError("tool_failed", "The server redirects to a URL that is not valid.") from None

    async def _body(self, response: httpx.Response) -> Payload:
        # Decompress here. httpx would inflate each chunk in full, through any number of layers, before its
        # size could be checked.
        raw = Payload()
        async for piece in response.aiter_raw():
            self._append(raw, piece)
        coding = response.headers.get("Content-Encoding", "").strip().lower()
        if coding in ("", "identity") or not raw:
            return raw
        if coding in ("gzip", "x-gzip", "deflate"):
            inflater, body = zlib.decompressobj(_GZIP_OR_ZLIB), Payload()
            with suppress(zlib.error):
                for chunk in raw.chunks():
                    while not inflater.eof and (piece := inflater.decompress(chunk, CHUNK_BYTES)):
                        self._append(body, piece)
                        chunk = inflater.unconsumed_tail
                if inflater.eof:
                    return body
        raise CallFailedError(
            "tool_failed", f"The answer's compression, {shorten(coding)}, cannot be undone."
        )

    def _append(self, body: Payload, piece: bytes) -> None:
        if body.size + len(piece) > self.max_bytes:
            message = f"The answer is over the limit of {self.max_bytes:,} bytes."
            raise CallFailedError("limit_exceeded", message, limit="web.max_bytes")
        body.append(piece)


@asynccontextmanager
async def open_session(web: Web, security: Security | None) -> AsyncIterator[HttpSession]:
    """Yield a session. Everything in the block, from DNS lookup to conversion, shares one deadline."""
    client = httpx.AsyncClient(transport=PinnedTransport(security), headers=_HEADERS, trust_env=False)
    try:
        async with client, asyncio.timeout(web.timeout):
            yield HttpSession(client, web.max_bytes, time.monotonic() + web.timeout)
    except TimeoutError:
        raise CallFailedError("timeout", f"It timed out after {web.timeout:g} s.") from None


def describe_status(response: httpx.Response) -> str:
    """Describe a response's status. The server's own reason phrase is untrusted, so it is not used."""
    text = f"HTTP {response.status_code}"
    with suppress(ValueError):
        text += f" {HTTPStatus(response.status_code).phrase}"
    wait = _retry_after(response)
    return f"{text}. Retry in {wait:,.0f} s." if wait >= 1 else f"{text}."


def _retry_after(response: httpx.Response) -> float:
    given = response.headers.get("Retry-After", "").strip()[:100]
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(given)
        return mktime_tz(date) - time.time() if date else int(given)
    return 0


def _is_transient(error: httpx.TransportError) -> bool:
    return not isinstance(_root_cause(error), ssl.SSLCertVerificationError)


def _transport_error(error: httpx.TransportError) -> CallFailedError:
    """Convert an httpx error, leaving out its text, which may quote a header or part of the response."""
    root = _root_cause(error)
    if isinstance(root, ssl.SSLCertVerificationError):
        message = f"The server's certificate is not trusted: {root.verify_message.rstrip('.')}."
    elif isinstance(root, ssl.SSLError):
        message = "No secure connection could be made to the server."
    elif isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        message = "The server could not be reached."
    else:
        message = "The server's answer was broken off, or is not valid HTTP."
    return CallFailedError("tool_failed", message)


def _root_cause(error: BaseException) -> BaseException:
    cause = error.__cause__ or error.__context__
    return error if cause is None or isinstance(error, ssl.SSLError) else _root_cause(cause)
