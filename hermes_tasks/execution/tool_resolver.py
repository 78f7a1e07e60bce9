"""Finds tools by name or by search, among the built-in tools and the session's deferred tools."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """Looks up tools for one top-level call and its nested calls. It is the `Catalog` of their contexts."""

    def __init__(
        self,
        built_in: Mapping[str, Tool[ToolContext]],
        get_providers: Callable[[], Sequence[ToolProvider]],
        load_config: Callable[[], SessionConfig],
        embeddings: EmbeddingCache,
    ) -> None:
        self._built_in = built_in
        self._get_providers = get_providers
        self._load_config = load_config
        self._embeddings = embeddings

    def resolve(
        self, context: ToolContext, name: str, config: SessionConfig, allowed: AllowedTools
    ) -> Tool[ToolContext]:
        """Return the tool with this name, or raise `CallFailedError` with advice for the model.

        A tool that is out of scope gets the same error as one that does not exist.
        """
        if name in allowed.built_in:
            return self._built_in[name]
        if name in config.scope.unavailable:
            reason = self._built_in[name].unavailable_reason(config.settings.profile)
            raise CallFailedError("tool_unavailable", f"{name} is not available. {reason}", started=False)
        known = [it for it in allowed.built_in if it not in DEFERRED_ACCESS_TOOLS or it in config.scope.tools]
        advice = suggest(name, known) if known else "It has no tools at all."
        if name in (*PROGRAM_TOOLS, *DEFERRED_ACCESS_TOOLS) and name in config.scope.tools:
            advice = "It cannot be reached from here: no program can be started, and these tools do not nest."
        if allowed.has_deferred and config.scope.sources and name not in RESERVED_TOOL_NAMES:
            view = self._view(context, config)
            is_dotted = context.made_by == "javascript" and "." in name  # `namespace.tool`
            tool = view.find_in_namespace(name) if is_dotted else view.find(name)
            if tool:
                return tool
            similar = view.suggest_names(name, known)
            advice = "Use tool_search to find one."
            if similar:
                advice = f"Did you mean {' or '.join(map(repr, similar))}?"
            context.notices.extend(_skipped_source_notices(view))
        raise CallFailedError("unknown_tool", f"This session has no tool '{shorten(name)}'. {advice}")

    def names(self) -> list[str]:
        scope = self._load_config().scope
        return [
            *(it for it in scope.tools if it not in PROGRAM_TOOLS),
            *(it.namespace for it in scope.sources),
        ]

    def search(self, context: ToolContext, query: str, limit: int) -> dict[str, Any]:
        """Return the value of `tool_search`. An empty query lists the namespaces."""
        config = self._load_config()
        view, settings = self._view(context, config), config.settings.profile.tools.tool_search
        registries = view.registries()
        context.notices.extend(_skipped_source_notices(view))
        counts = view.counts(registries)
        value = {"query": query, "total_available": sum(counts), "matches": []}
        if not query:
            return value | {"namespaces": entries.namespace_entries([it.origin for it in registries], counts)}
        embedder = None
        if settings.semantic and registries:
            embedder = self._embeddings.get_embedder(
                settings.model, [it.index for it in registries], context.cancel_scope
            )
            if not embedder:
                context.notices.append("Semantic search is not ready, so only keywords were used.")
        found = view.search(registries, query, limit, embedder)
        if query in get_allowed_tools(config.scope, context.made_by, via_tool_call=True).built_in:
            found = [self._built_in[query], *found][:limit]
        return value | {"matches": list(map(entries.search_entry, found))}

    def describe(self, context: ToolContext, name: str, form: str) -> dict[str, Any]:
        """Return the value of `tool_describe`."""
        config = self._load_config()
        allowed = get_allowed_tools(config.scope, context.made_by, via_tool_call=context.made_by == "python")
        return entries.describe_tool(self.resolve(context, name, config, allowed), form)

    def _view(self, context: ToolContext, config: SessionConfig) -> CatalogView:
        return CatalogView(self._get_providers(), config.scope, context.cancel_scope)


def _skipped_source_notices(view: CatalogView) -> Iterator[str]:
    """Yield a notice for each tool source that could not be searched."""
    for provider in view.skipped:
        state = "needs credentials" if provider.needs_credentials else "is down or still starting"
        yield f"The {provider.origin} {state}, so its tools are left out."
