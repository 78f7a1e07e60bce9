"""Asking SearXNG, Brave or Tavily, and reading the answer."""

import html
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from hermes_tasks.config.web import Web
from hermes_tasks.model.masking import Masker
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.model.text import shorten
from hermes_tasks.tools.web.exchange import describe, exchanging

_Row = tuple[str, str, str]


class _Provider(NamedTuple):
    name: str
    request: Callable[[httpx.AsyncClient, Web, str, int], httpx.Request]
    rows: Callable[[Any], list[_Row]]
    advice: dict[int | str, str]
    """By HTTP status, or by the code in the answer."""


async def search(web: Web, query: str, count: int, mask: Masker) -> list[_Row]:
    """Each result's title, URL and description."""
    provider = _PROVIDERS[web.provider]
    # A provider may quote the key, and this holds even where the profile masks nothing.
    hide_key = Masker({_key(web): "web_api_key"}, shapes=False)
    try:
        async with exchanging(web, None) as exchange:
            # No redirect is followed, since the key would go with it.
            request = provider.request(exchange.client, web, query, count)
            request.headers["Accept"] = "application/json"
            response, body = await exchange.send(request, lambda it: not it.is_redirect)
        rows = _read(provider, response, body.read(), lambda text: shorten(mask(hide_key(text)), 300))
    except CallFailedError as error:
        message = f"The search through {provider.name} failed. {error.message}"
        raise CallFailedError(error.code, hide_key(message), **error.details) from None
    return [(hide_key(title), hide_key(url), hide_key(description)) for title, url, description in rows]


def _read(
    provider: _Provider, response: httpx.Response, body: bytes, quote: Callable[[str], str]
) -> list[_Row]:
    answer = None
    with suppress(ValueError, RecursionError):
        answer = json.loads(body)
    if not response.is_success:
        advice = provider.advice.get(_error_code(answer)) or provider.advice.get(response.status_code)
        parts = [describe(response), advice, quote(_complaint(answer))]
        raise CallFailedError("tool_failed", f"It answered {' '.join(filter(None, parts))}")
    try:
        return provider.rows(answer)
    except (LookupError, TypeError, AttributeError):
        raise CallFailedError("tool_failed", "Its answer is not in the format of its API.") from None


def _error_code(answer: Any) -> str:
    with suppress(LookupError, TypeError):
        return str(answer["error"]["code"])
    return ""


def _complaint(answer: Any) -> str:
    """SearXNG has it in `error`, Brave in `error.detail`, and Tavily in `detail.error`."""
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


def _ask_searxng(client: httpx.AsyncClient, web: Web, query: str, _: int) -> httpx.Request:
    url = f"{web.base_url}".removesuffix("/search") + "/search"
    return client.build_request("GET", url, params={"q": query, "format": "json"})


def _read_searxng(answer: Any) -> list[_Row]:
    # It answers 200 when every engine has failed, which is not the same as finding nothing.
    if not answer["results"] and (failed := answer.get("unresponsive_engines")):
        engines = shorten(", ".join(engine for engine, *_ in failed), 300)
        raise CallFailedError(
            "tool_failed", f"It found nothing, and these engines did not answer: {engines}."
        )
    return _rows(answer["results"], "content")


def _ask_brave(client: httpx.AsyncClient, web: Web, query: str, count: int) -> httpx.Request:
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


def _ask_tavily(client: httpx.AsyncClient, web: Web, query: str, count: int) -> httpx.Request:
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
    "searxng": _Provider("SearXNG", _ask_searxng, _read_searxng, {403: _ALLOW_JSON}),
    "brave": _Provider("Brave", _ask_brave, _read_brave, _CHECK_KEY),
    "tavily": _Provider("Tavily", _ask_tavily, _read_tavily, _CHECK_KEY),
}
