"""Fetches a URL and converts the page to text."""

import re
from urllib.parse import unquote

import httpx

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.config.profiles import Profile
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.web import domains
from hermes_tasks.tools.web.converter import Page
from hermes_tasks.tools.web.http_session import HttpSession, describe_status, open_session
from hermes_tasks.tools.web.offloading import convert

_MAX_REDIRECTS = 10
_MAX_URL_BYTES = 8192
"""Most servers accept no more, and a fetch keeps several parsed copies in the worker's memory."""
_ACCEPT = "text/html, application/xhtml+xml, text/markdown, text/plain;q=0.9, */*;q=0.5"
_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.+|application/((.+\+|x-)?((nd)?json|xml|yaml|toml|markdown)|javascript)")
_STARTS_AS_HTML = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)")
_CREDENTIAL = re.compile(r"(?i)api[-_]?key|((access|auth)[-_]?)?token|(client[-_]?)?secret|passw(or)?d")


def validate_url(text: str, mask: Masker) -> httpx.URL:
    """Parse a URL from the model, and refuse it if it seems to hold a credential.

    A malicious page could tell the model to put a secret in a URL.
    """
    if len(text.encode()) > _MAX_URL_BYTES:
        raise CallFailedError("limit_exceeded", f"The URL is over the limit of {_MAX_URL_BYTES:,} bytes.")
    url = domains.parse(text)
    is_named = any(map(_CREDENTIAL.fullmatch, url.params))
    if url.userinfo or is_named or any(mask(it) != it for it in (text, unquote(text))):
        raise CallFailedError("blocked", "The URL is blocked, since it seems to hold a credential.")
    return url.copy_with(fragment=None)


async def fetch(url: httpx.URL, profile: Profile, cancel_scope: CancelScope) -> Page:
    async with open_session(profile.web, profile.security) as session:
        response, body = await _follow_redirects(session, url)
        if not response.is_success:
            raise CallFailedError("tool_failed", f"The server answered {describe_status(response)}")
        kind = _content_type(response) or _sniff(body)
        if not _is_text(kind):
            message = f"This is {shorten(kind)}, and only HTML and text can be read. Use another tool for it."
            raise CallFailedError("tool_failed", message)
        page = await convert(
            body, response.charset_encoding, str(response.url), cancel_scope, is_html=kind in _HTML
        )
    if kind in _HTML and not page.content:
        raise CallFailedError(
            "tool_failed", "The page has no text. It may need JavaScript, which is not run."
        )
    return page


async def _follow_redirects(session: HttpSession, url: httpx.URL) -> tuple[httpx.Response, Payload]:
    """Follow redirects by hand, because httpx would read each redirect's body however long it is."""
    request = session.client.build_request("GET", url, headers={"Accept": _ACCEPT})
    for _ in range(_MAX_REDIRECTS + 1):
        response, body = await session.send(request, _may_be_text)
        if response.next_request is None:
            return response, body
        request = response.next_request
    raise CallFailedError("tool_failed", f"The server redirected more than {_MAX_REDIRECTS} times.")


def _may_be_text(response: httpx.Response) -> bool:
    return response.is_success and _is_text(_content_type(response) or "text/plain")


def _content_type(response: httpx.Response) -> str:
    given: str = response.headers.get("Content-Type", "")
    return re.split("[;,]", given)[0].strip().lower()


def _is_text(kind: str) -> bool:
    return kind in _HTML or bool(_TEXT.fullmatch(kind))


def _sniff(body: Payload) -> str:
    start = body.read(0, CHUNK_BYTES)
    if _STARTS_AS_HTML.match(start):
        return "text/html"
    is_binary = start.startswith(b"%PDF") or any(b"\0" in it for it in body.chunks())
    return "binary data" if is_binary else "text/plain"
