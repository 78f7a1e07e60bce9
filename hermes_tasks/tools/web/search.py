"""The `web_search` tool."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.payload import INLINE_BYTES
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.web import PROVIDER_VARIABLES
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.offload.jobs import MIB, ChildLimits
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.web import event_loop, extra
from hermes_tasks.tools.web.cache import Cache

if TYPE_CHECKING:
    from hermes_tasks.tools.web.providers import Rows

# The most results that Brave and Tavily return. Asking for fewer costs the same, and the domain lists may
# remove some.
_PAGE_SIZE = 20
_LIMITS = ChildLimits(answer_bytes=2 * MIB)
_BRAVE_QUERY_CHARS, _BRAVE_QUERY_WORDS = 400, 50
_BRAVE_LIMITS = f"{_BRAVE_QUERY_CHARS} characters and {_BRAVE_QUERY_WORDS} words"
_cache: "Cache[Rows]" = Cache()


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    from hermes_tasks.tools.web import providers

    query, limit = context.mask(arguments["query"].strip()), arguments["limit"]
    if query != arguments["query"].strip():
        context.notices.append("A secret in the query was masked before it was sent.")
    ask = partial(providers.search, context, query, _PAGE_SIZE)
    rows = event_loop.run(_cache.get(context, query, ask), context.cancel_scope)
    work = partial(providers.filter_results, rows, limit, context.profile.security)
    results, blocked = run_with_masker(
        context, work, "Reading the results", _LIMITS, is_small=rows.lines.size <= INLINE_BYTES
    )
    if blocked:
        context.notices.append(f"The operator's lists of domains left out {blocked} of the results.")
    if limit > rows.total >= _PAGE_SIZE:
        context.notices.append(
            f"The provider gives {rows.total} results at once. For others, change the query."
        )
    return {"success": True, "data": {"web": results}}


def _unavailable_reason(profile: Profile) -> str | None:
    web = profile.web
    if web.provider is None:
        names = ", ".join(PROVIDER_VARIABLES.values())
        return f"The profile has no search provider. Set web.backend, or in its env_file one of {names}."
    key, value = ("base_url", web.base_url) if web.provider == "searxng" else ("api_key", web.api_key)
    if not value:
        variable = PROVIDER_VARIABLES[web.provider]
        return f"Searching through {web.provider} needs web.{key}, or {variable} in the profile's env_file."
    if web.base_url and not re.match(r"https?://[^/\s]", web.base_url):
        return f"The address of {web.provider} must start with http:// or https://."
    if web.api_key and not re.fullmatch(r"\s*[!-~]+\s*", web.api_key.get_secret_value()):
        return f"The API key for {web.provider} has characters that no key has. Copy it again."
    return extra.missing_reason("httpx")


def _validate(context: ToolContext, arguments: Arguments) -> list[str]:
    query = arguments.get("query", "absent").strip()
    if not query:
        return ["'query' must not be empty."]
    if context.profile.web.provider == "brave":
        sent = context.mask(query)
        chars, words = len(sent), len(sent.split())
        if chars > _BRAVE_QUERY_CHARS or words > _BRAVE_QUERY_WORDS:
            return [f"'query' has {chars} characters and {words} words. Brave takes at most {_BRAVE_LIMITS}."]
    return []


def _describe_profile(profile: Profile) -> str:
    return f"A query can have at most {_BRAVE_LIMITS}." if profile.web.provider == "brave" else ""


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
_RESULT = _object(title=_TEXT, url=_TEXT, description=_TEXT, position={"type": "integer"})

WEB_SEARCH = Tool(
    "web_search",
    'Search the web. Each result has a title, a URL and a short description. Operators such as site: and "an '
    'exact phrase" work if the provider knows them.',
    parameters(
        "query",
        query=parameter("string", "What to search for.", maxLength=2000),
        limit=parameter("integer", "The most results to give.", minimum=1, maximum=100, default=5),
    ),
    _run,
    failure_value={"success": False},
    helper_signature="web_search(query, limit=5) -> {data: {web: [{title, url, description, position}]}}",
    describe_profile=_describe_profile,
    unavailable_reason=_unavailable_reason,
    returns=_object(success={"type": "boolean"}, data=_object(web={"type": "array", "items": _RESULT})),
    validate=_validate,
)
