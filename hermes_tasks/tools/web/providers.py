"""The search providers: SearXNG, Brave and Tavily."""

import html
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx

from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.config.security import Security
from hermes_tasks.config.web import Web
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.inline import checkpoint
from hermes_tasks.offload.jobs import ChildLimits
from hermes_tasks.tools.web import domains
from hermes_tasks.tools.web.http_session import describe_status, open_session

if TYPE_CHECKING:  # importing it would load every backend into the fork server
    from hermes_tasks.tools.context import ToolContext

_MAX_TITLE_CHARS, _MAX_DESCRIPTION_CHARS = 500, 2000
_Row = tuple[str, str, str]


class _Provider(NamedTuple):
    """How to build one provider's request and read its response."""

    name: str
    request: Callable[[httpx.AsyncClient, Web, str, int], httpx.Request]
    rows: Callable[[Any], list[_Row]]
    advice: dict[int | str, str]
    """Advice for the operator, by HTTP status or by the error code in the response."""


class Rows(NamedTuple):
    """The results of one search, as they are cached."""

    lines: Payload
    """One line of JSON for each result, with its title, URL and description."""
    total: int


async def search(context: "ToolContext", query: str, count: int) -> Rows:
    web = context.profile.web
    provider = _PROVIDERS[web.provider]
    # A provider may quote the API key. Hide it even if the profile has masking turned off.
    hide_key = Masker({_key(web): "web_api_key"}, shapes=False)
    try:
        async with open_session(web, None) as session:
            # Redirects are not followed, because the API key would be sent along.
            request = provider.request(session.client, web, query, count)
            request.headers["Accept"] = "application/json"
            response, body = await session.send(request, lambda it: not it.is_redirect)
        failure = None if response.is_success else (response.status_code, describe_status(response))
        work = partial(_read, provider, failure, body, hide_key)
        # This blocks the event loop, which is fine because the loop belongs to this call.
        return run_with_masker(
            context, work, "Reading its answer", ChildLimits(), is_small=body.size <= INLINE_BYTES
        )
    except CallFailedError as error:
        message = f"The search through {provider.name} failed. {error.message}"
        raise CallFailedError(error.code, hide_key(message), **error.details) from None


def filter_results(
    rows: Rows, limit: int, security: Security, mask: Masker
) -> tuple[list[dict[str, Any]], int]:
    """Return the first `limit` results that the domain lists allow, and how many they blocked."""
    results: list[dict[str, Any]] = []
    blocked = 0
    for title, url, description in map(json.loads, rows.lines.read().splitlines()):
        checkpoint()
        if len(results) == limit:
            break
        try:
            domains.check(domains.parse(url), security)
        except CallFailedError as error:
            if error.code == "blocked":
                blocked += 1
            continue
        results.append(
            {
                "title": mask(title)[:_MAX_TITLE_CHARS],
                "url": url,
                "description": mask(description)[:_MAX_DESCRIPTION_CHARS],
                "position": len(results) + 1,
            }
        )
    return results, blocked


def _read(
    provider: _Provider, failure: tuple[int, str] | None, body: Payload, hide_key: Masker, mask: Masker
) -> Rows:
    """Parse a provider's response. `failure` is an unsuccessful HTTP status and its description."""
    answer = None
    with suppress(ValueError, RecursionError):
        answer = json.loads(body.read())
    if failure:
        status, description = failure
        advice = provider.advice.get(_error_code(answer)) or provider.advice.get(status)
        parts = [description, advice, shorten(mask(hide_key(_error_message(answer))), 300)]
        raise CallFailedError("tool_failed", f"It answered {' '.join(filter(None, parts))}")
    try:
        rows = provider.rows(answer)
    except (LookupError, TypeError, AttributeError):
        raise CallFailedError("tool_failed", "Its answer is not in the format of its API.") from None
    lines = []
    for row in rows:
        checkpoint()
        lines.append(json.dumps(list(map(hide_key, row))))
    return Rows(Payload("\n".join(lines).encode()), len(rows))


def _error_code(answer: Any) -> str:
    with suppress(LookupError, TypeError):
        return str(answer["error"]["code"])
    return ""


def _error_message(answer: Any) -> str:
    """Return the message: SearXNG puts it in `error`, Brave in `error.detail`, Tavily in `detail.error`."""
    while isinstance(answer, dict):
        answer = answer.get("error") or answer.get("detail")
    return answer if isinstance(answer, str) else ""


def _key(web: Web) -> str:
    return web.api_key.get_secret_value().strip() if web.api_key else ""


def _rows(results: list[dict[str, Any]], description: str) -> list[_Row]:
    return [
        (str(it.get("title") or ""), str(it.get("url") or ""), str(it.get(description) or ""))
        for it in results
    ]


def _searxng_request(client: httpx.AsyncClient, web: Web, query: str, _: int) -> httpx.Request:
    url = f"{web.base_url}".removesuffix("/search") + "/search"
    return client.build_request("GET", url, params={"q": query, "format": "json"})


def _read_searxng(answer: Any) -> list[_Row]:
    # SearXNG returns 200 even if every engine has failed, which is not the same as finding nothing.
    if not answer["results"] and (failed := answer.get("unresponsive_engines")):
        engines = shorten(", ".join(engine for engine, *_ in failed), 300)
        raise CallFailedError(
            "tool_failed", f"It found nothing, and these engines did not answer: {engines}."
        )
    return _rows(answer["results"], "content")


def _brave_request(client: httpx.AsyncClient, web: Web, query: str, count: int) -> httpx.Request:
    return client.build_request(
        "GET",
        f"{web.base_url or 'https://api.search.brave.com'}/res/v1/web/search",
        params={"q": query, "count": count, "text_decorations": False, "result_filter": "web"},
        headers={"X-Subscription-Token": _key(web)},
    )


def _read_brave(answer: Any) -> list[_Row]:
    if answer["type"] != "search":
        raise LookupError
    rows = _rows((answer.get("web") or {}).get("results", []), "description")
    return [(html.unescape(title), url, html.unescape(description)) for title, url, description in rows]


def _tavily_request(client: httpx.AsyncClient, web: Web, query: str, count: int) -> httpx.Request:
    return client.build_request(
        "POST",
        f"{web.base_url or 'https://api.tavily.com'}/search",
        json={"query": query, "max_results": count},
        headers={"Authorization": f"Bearer {_key(web)}"},
    )


def _read_tavily(answer: Any) -> list[_Row]:
    return _rows(answer["results"], "content")


# Brave answers 422 both to a wrong key and to a wrong parameter, so only its code tells them apart.
_CHECK_KEY: dict[int | str, str] = dict.fromkeys(
    (401, 403, "SUBSCRIPTION_TOKEN_INVALID"), "The operator should check the API key."
)
_ALLOW_JSON = "The operator should add `json` to `search.formats` in its settings.yml."
_PROVIDERS: dict[str | None, _Provider] = {
    "searxng": _Provider("SearXNG", _searxng_request, _read_searxng, {403: _ALLOW_JSON}),
    "brave": _Provider("Brave", _brave_request, _read_brave, _CHECK_KEY),
    "tavily": _Provider("Tavily", _tavily_request, _read_tavily, _CHECK_KEY),
}
