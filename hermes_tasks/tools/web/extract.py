"""The `web_extract` tool."""

import asyncio
from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.config.profiles import Profile
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import MIB, ChildFailedError, ChildLimits
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.web import event_loop, extra
from hermes_tasks.tools.web.cache import Cache
from hermes_tasks.tools.web.converter import Page, excerpt

_MAX_URLS = 5
_MIN_CHARS, _MAX_CHARS = 2000, 500_000
_SMALL_BYTES = 64 * 1024
_cache: Cache[Page] = Cache()


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    # A model may pass a whole search result instead of its URL.
    urls = [
        it if isinstance(it, str) else str(it.get("url") or it.get("href") or "") for it in arguments["urls"]
    ]
    limit = _clamp_char_limit(
        arguments.get("char_limit", context.profile.web.extract_char_limit), context.profile
    )
    outcomes = event_loop.run(_fetch_all(context, urls), context.cancel_scope)
    return {"results": [_entry(context, url, outcomes[url], limit) for url in urls]}


async def _fetch_all(context: ToolContext, urls: list[str]) -> dict[str, Page | str]:
    async with asyncio.TaskGroup() as group:
        tasks = {url: group.create_task(_fetch(context, url)) for url in dict.fromkeys(urls)}
    return {url: task.result() for url, task in tasks.items()}


async def _fetch(context: ToolContext, given: str) -> Page | str:
    """Return the page, or an error message."""
    from hermes_tasks.tools.web import pages

    try:
        url = pages.validate_url(given, context.mask)
        return await _cache.get(
            context, str(url), partial(pages.fetch, url, context.profile, context.cancel_scope)
        )
    except CallFailedError as error:
        return error.message


def _entry(context: ToolContext, url: str, page: Page | str, limit: int) -> dict[str, Any]:
    if isinstance(page, str):
        return {"url": url, "title": "", "content": "", "error": page}
    is_small = page.title.size + page.content.size <= _SMALL_BYTES
    work, limits = partial(excerpt, page, limit), ChildLimits(answer_bytes=MIB + 4 * limit)
    try:
        title, content, is_cut = run_with_masker(context, work, "Reading the page", limits, is_small=is_small)
    except ChildFailedError as error:
        return _entry(context, url, error.message, limit)
    if is_cut:
        maximum = _clamp_char_limit(_MAX_CHARS, context.profile)
        advice = f" `char_limit` can be up to {maximum:,}." if limit < maximum else ""
        context.notices.append(f"The middle of each page over {limit:,} characters is left out.{advice}")
    return {"url": url, "title": title, "content": content, "error": None}


def _clamp_char_limit(limit: int, profile: Profile) -> int:
    """Keep the limit within the gate's own, or the gate would truncate the text a second time."""
    longest = max(profile.tool_output.max_bytes, profile.file_read_max_chars)
    return max(_MIN_CHARS, min(limit, _MAX_CHARS, longest))


def _validate(_: ToolContext, arguments: Arguments) -> list[str]:
    return ["'urls' must not be empty."] if arguments.get("urls") == [] else []


_TEXT = {"type": "string"}
_ENTRY = {"url": _TEXT, "title": _TEXT, "content": _TEXT, "error": {"type": ["string", "null"]}}

WEB_EXTRACT = Tool(
    "web_extract",
    "Read web pages as Markdown. Text and JSON come as they are; PDFs and images cannot be read, and no "
    "JavaScript is run. Each URL gets an entry, with `error` set if it failed.",
    parameters(
        "urls",
        urls=parameter(
            "array",
            f"From 1 to {_MAX_URLS} http or https URLs.",
            items={"anyOf": [_TEXT, {"type": "object", "properties": {"url": _TEXT}}]},
            maxItems=_MAX_URLS,
        ),
        char_limit=parameter("integer", "The most characters of each page. A longer one loses its middle."),
    ),
    _run,
    failure_value={"results": []},
    helper_signature="web_extract(urls, char_limit=None) -> {results: [{url, title, content, error}]}",
    describe_profile=lambda profile: (
        f"`char_limit` is {_clamp_char_limit(profile.web.extract_char_limit, profile):,} unless you give one."
    ),
    unavailable_reason=lambda _: extra.missing_reason("httpx", "trafilatura"),
    returns={
        "type": "object",
        "properties": {
            "results": {
                "type": "array",
                "items": {"type": "object", "properties": _ENTRY, "required": [*_ENTRY]},
            }
        },
        "required": ["results"],
    },
    validate=_validate,
)
