"""A profile's `mcp_servers`, `plugins` and `tools` sections, which configure deferred tools."""

import json
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hermes_tasks.config.fields import (
    AsList,
    AsWord,
    Count,
    LongSeconds,
    Seconds,
    Section,
    default_section,
    is_set,
    normalize_word,
)


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else value


def _reject_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not contain a NUL character")
    return text


def _zero_to_none(value: object) -> object:
    return None if value in (0, "0") else value


def _parse_enabled(value: object) -> object:
    if normalize_word(value) in (False, "false", "off"):
        raise ValueError("it cannot be off, since these tools are always deferred. Use auto or on")
    return "on" if normalize_word(value) in (True, "true") else normalize_word(value)


Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_reject_nul)]
SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_. @/-]{0,63}$")]
ZeroIsNone = BeforeValidator(_zero_to_none)


class SourceSettings(Section):
    """The keys that MCP servers and plugins have in common."""

    enabled: bool = True
    env: dict[str, Text] = Field({}, repr=False)
    scope: Annotated[Literal["profile", "session"], AsWord] = "profile"
    timeout: Seconds
    connect_timeout: Seconds = 60
    idle_timeout_seconds: Annotated[LongSeconds | None, ZeroIsNone] = None
    max_lifetime_seconds: Annotated[LongSeconds | None, ZeroIsNone] = None


class McpTools(Section):
    include: Annotated[list[str], AsList] = []
    exclude: Annotated[list[str], AsList] = []
    resources: bool = False
    prompts: bool = False


class McpServer(SourceSettings):
    command: Text | None = None
    args: list[Text] = []
    cwd: Text | None = None
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]")] | None = None
    headers: dict[str, Text] = Field({}, repr=False)
    transport: Annotated[Literal["stdio", "http", "streamable-http", "sse"] | None, AsWord] = None
    ssl_verify: Annotated[bool | str, Field(union_mode="left_to_right")] = True
    client_cert: str | None = None
    client_key: str | None = None
    timeout: Seconds = 300
    keepalive_interval: Seconds = 180
    supports_parallel_tool_calls: bool = True
    tools: McpTools = default_section(McpTools)
    # These keys of Hermes Agent are accepted, with a warning that they have no effect.
    auth: Any = None
    oauth: Any = Field(None, repr=False)
    sampling: Any = None
    elicitation: Any = None
    skip_preflight: Any = None

    @property
    def keys_without_effect(self) -> list[str]:
        keys = ("auth", "oauth", "sampling", "elicitation", "skip_preflight")
        return [key for key in keys if is_set(getattr(self, key))]


class Plugin(SourceSettings):
    path: Text | None = None
    """If there is no path, the plugin's name is the name of an entry point."""
    timeout: Seconds = 120

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, data: Any) -> Any:
        return {"path": data} if isinstance(data, str) else data


def _plugin_list_to_dict(given: object) -> object:
    """Convert a list of paths and entry-point names to a mapping. A path's stem names its plugin."""
    if not (isinstance(given, list) and all(isinstance(it, str) for it in given)):
        return given
    named = dict((PurePath(it).stem, it) if "/" in it or it.endswith(".py") else (it, None) for it in given)
    if len(named) < len(given):
        raise ValueError("two of them have the same name. Write each as 'name: path'")
    return named


Plugins = Annotated[dict[SourceName, Plugin], BeforeValidator(_plugin_list_to_dict), AsList]


class ToolSearch(Section):
    enabled: Annotated[Literal["auto", "on"], BeforeValidator(_parse_enabled)] = "auto"
    threshold_pct: float | None = None
    """Accepted from Hermes Agent. It has no effect, since deferral does not depend on size."""
    search_default_limit: Count = 5
    max_search_limit: Annotated[Count, Field(le=1000)] = 20
    remote: bool = True
    semantic: bool = False
    model: str = "Xenova/all-MiniLM-L6-v2"


class Tools(Section):
    tool_search: ToolSearch = default_section(ToolSearch)
    gateway_timeout: Seconds = 600
