"""Creates, supervises and closes all the sources of a worker."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hermes_tasks.catalog.embeddings import EmbeddingCache
from hermes_tasks.catalog.sources.connection import Connector
from hermes_tasks.catalog.sources.mcp import McpConnector
from hermes_tasks.catalog.sources.plugin import IssueTicket, PluginConnector
from hermes_tasks.catalog.sources.source import Source
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.sources import McpServer, Plugin
from hermes_tasks.model.listing import Origin

SUPERVISE_INTERVAL = 0.25
MAX_REFUSALS_SHOWN = 20
logger = logging.getLogger(__name__)


class _SourceKey(NamedTuple):
    profile: str
    origin: Origin
    session: str = ""
    """The session's token for a source with `scope: session`, and otherwise empty."""


class SourceManager:
    """Keeps a worker's sources in line with its configuration, and supervises them in one thread.

    Profiles never share a source. With `scope: session`, each session gets its own instance on first use.
    """

    def __init__(self, issue_ticket: IssueTicket) -> None:
        self.on_change: Callable[[], object] = lambda: None
        """Called from the supervising thread when a source's state or tools have changed."""
        self.embeddings = EmbeddingCache()
        self._issue_ticket = issue_ticket
        self._profiles: Mapping[str, Profile] = {}
        self._sources: dict[_SourceKey, Source] = {}
        self._has_sources = threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._supervise, name="sources", daemon=True).start()

    def apply_profiles(self, profiles: Mapping[str, Profile]) -> None:
        """Add and close sources to match new profiles. A source with unchanged settings keeps running."""
        wanted = {
            _SourceKey(name, origin): settings
            for name, profile in profiles.items()
            for origin, settings in profile.sources.items()
            if settings.enabled
        }
        with self._lock:
            self._profiles = profiles
        self._close_sources(lambda key, source: wanted.get(key._replace(session="")) != source.settings)
        for name in profiles:
            self.sources(name, "")
        if wanted:
            self._has_sources.set()

    def sources(self, profile: str, session: str) -> list[Source]:
        """Return a profile's sources, creating any that are missing.

        `session` is a session's token. If it is empty, the sources with `scope: session` are left out.
        """
        with self._lock:
            configured = self._profiles[profile].sources if profile in self._profiles else {}
            found = []
            for origin, settings in configured.items():
                key = _SourceKey(profile, origin, session if settings.scope == "session" else "")
                if settings.enabled and (session or settings.scope == "profile"):
                    if key not in self._sources:
                        connector = self._create_connector(origin, settings)
                        self._sources[key] = Source(profile, origin, settings, connector)
                    found.append(self._sources[key])
            return found

    def end_session(self, session: str) -> None:
        self._close_sources(lambda key, _: key.session == session)

    def status(self) -> list[dict[str, Any]]:
        """Return a row for each configured source, for `hermes-tasks status`."""
        with self._lock:
            sources, profiles = dict(self._sources), self._profiles
        rows: list[dict[str, Any]] = []
        for name, profile in profiles.items():
            earlier: dict[str, Origin] = {}
            for origin in profile.sources:
                instances = [it for key, it in sources.items() if key[:2] == (name, origin)]
                rows.append(
                    {"profile": name, "toolset": origin.toolset, **_source_status(instances, earlier)}
                )
                if not profile.sources[origin].enabled:
                    rows[-1]["state"] = "disabled"
        return rows

    def _create_connector(self, origin: Origin, settings: McpServer | Plugin) -> Connector:
        if isinstance(settings, McpServer):
            return McpConnector(settings)
        return PluginConnector(origin.name, settings, self._issue_ticket)

    def _close_sources(self, is_unwanted: Callable[[_SourceKey, Source], bool]) -> None:
        with self._lock:
            keys = [key for key, source in self._sources.items() if is_unwanted(key, source)]
            dropped = list(map(self._sources.pop, keys))
        for source in dropped:
            source.close()

    def _supervise(self) -> None:
        known: object = None
        while self._has_sources.wait():
            try:
                self._close_sources(self._has_expired)
                for key, source in list(self._sources.items()):
                    source.supervise()
                    search = self._profiles[key.profile].tools.tool_search
                    if search.semantic and source.registry is not None:
                        self.embeddings.prepare(search.model, source.registry.index)
                states = [(it.state, it.problem, it.registry) for it in list(self._sources.values())]
                if states != known:
                    known = states
                    self.on_change()
            except Exception:
                logger.exception("Tending the tool sources failed")
            time.sleep(SUPERVISE_INTERVAL)

    def _has_expired(self, key: _SourceKey, source: Source) -> bool:
        profile = self._profiles.get(key.profile)
        lifetime = profile.terminal.lifetime_seconds if profile else 0
        return bool(key.session) and source.is_idle_for(source.settings.idle_timeout_seconds or lifetime)


def _source_status(instances: list[Source], earlier: dict[str, Origin]) -> dict[str, Any]:
    """Summarise a source. If each session has its own instance, report one with a problem if there is any.

    `earlier` maps the tool names that earlier sources have taken to their origin. This source's are added.
    """
    source = max(instances, key=lambda it: (bool(it.problem), it.state == "up"), default=None)
    registry = source and source.registry
    tools, refused = (dict(registry.tools), dict(registry.refused)) if registry else ({}, {})
    for name, tool in list(tools.items()):
        if earlier.setdefault(name, tool.origin) != tool.origin:
            refused[tools.pop(name).short_name] = f"The {earlier[name]} has a tool of the same name."
    return {
        "state": source.state if source else "idle",
        "tools": len(tools),
        "reason": source and source.problem,
        "refused": dict(list(refused.items())[:MAX_REFUSALS_SHOWN]),
    }
