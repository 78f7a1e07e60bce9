"""The catalog for one call and those nested in it: the built-in tools, and the session's view."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hermes_tasks.catalog import entries
from hermes_tasks.catalog.embeddings import EmbeddingCache
from hermes_tasks.catalog.tool import Tool
from hermes_tasks.catalog.view import CatalogView, ToolProvider
from hermes_tasks.common.text import shorten, suggest
from hermes_tasks.execution.runtime_config import SessionConfig
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.policy.scope import AllowedTools, get_allowed_tools
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.names import DEFERRED_ACCESS_TOOLS, PROGRAM_TOOLS, RESERVED_TOOL_NAMES


class ToolResolver:
    def __init__(
        self,
        built_in: Mapping[str, Tool[ToolContext]],
        providers: Callable[[], Sequence[ToolProvider]],
        current_config: Callable[[], SessionConfig],
        embeddings: EmbeddingCache,
    ) -> None:
        self._built_in = built_in
        self._providers = providers
        self._current_config = current_config
        self._embeddings = embeddings

    def resolve(
        self, context: ToolContext, name: str, config: SessionConfig, allowed: AllowedTools
    ) -> Tool[ToolContext]:
        """A tool that is out of scope looks like one that does not exist."""
        if name in allowed.built_in:
            return self._built_in[name]
        if name in config.scope.unavailable:
            lack = self._built_in[name].unavailable_reason(config.settings.profile)
            raise CallFailedError("tool_unavailable", f"{name} is not available. {lack}", started=False)
        known = [it for it in allowed.built_in if it not in DEFERRED_ACCESS_TOOLS or it in config.scope.tools]
        advice = suggest(name, known) if known else "It has no tools at all."
        if name in (*PROGRAM_TOOLS, *DEFERRED_ACCESS_TOOLS) and name in config.scope.tools:
            advice = "It cannot be reached from here: no program can be started, and these tools do not nest."
        if allowed.has_deferred and config.scope.sources and name not in RESERVED_TOOL_NAMES:
            view = self._view(context, config)
            if (
                tool := view.find_in_namespace(name)
                if context.made_by == "javascript" and "." in name
                else view.find(name)
            ):
                return tool
            near = view.suggest_names(name, known)
            advice = (
                f"Did you mean {' or '.join(map(repr, near))}?" if near else "Use tool_search to find one."
            )
            context.notices.extend(_left_out(view))
        raise CallFailedError("unknown_tool", f"This session has no tool '{shorten(name)}'. {advice}")

    def names(self) -> list[str]:
        scope = self._current_config().scope
        return [
            *(it for it in scope.tools if it not in PROGRAM_TOOLS),
            *(it.namespace for it in scope.sources),
        ]

    def search(self, context: ToolContext, query: str, limit: int) -> dict[str, Any]:
        config = self._current_config()
        view, settings = self._view(context, config), config.settings.profile.tools.tool_search
        registries = view.registries()
        context.notices.extend(_left_out(view))
        counts = view.counts(registries)
        value = {"query": query, "total_available": sum(counts), "matches": []}
        if not query:
            return value | {"namespaces": entries.namespace_entries([it.origin for it in registries], counts)}
        embedder = None
        if settings.semantic and registries:
            embedder = self._embeddings.get_embedder(
                settings.model, [it.index for it in registries], context.cancel_scope
            )
            context.notices.extend(
                ["Semantic search is not ready, so only keywords were used."] * (not embedder)
            )
        found = view.search(registries, query, limit, embedder)
        if query in get_allowed_tools(config.scope, context.made_by, via_tool_call=True).built_in:
            found = [self._built_in[query], *found][:limit]
        return value | {"matches": list(map(entries.search_entry, found))}

    def describe(self, context: ToolContext, name: str, form: str) -> dict[str, Any]:
        config = self._current_config()
        allowed = get_allowed_tools(config.scope, context.made_by, via_tool_call=context.made_by == "python")
        return entries.describe_tool(self.resolve(context, name, config, allowed), form)

    def _view(self, context: ToolContext, config: SessionConfig) -> CatalogView:
        return CatalogView(self._providers(), config.scope, context.cancel_scope)


def _left_out(view: CatalogView) -> list[str]:
    states = {True: "needs credentials", False: "is down or still starting"}
    return [
        f"The {it.origin} {states[it.needs_credentials]}, so its tools are left out." for it in view.skipped
    ]
