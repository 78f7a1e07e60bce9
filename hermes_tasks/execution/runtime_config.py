"""One version of a worker's configuration, and the terms that it sets for a session."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from hermes_tasks.catalog.manifest import build_manifest
from hermes_tasks.catalog.sources.manager import SourceManager
from hermes_tasks.catalog.tool import Tool
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.snapshot import ConfigSnapshot
from hermes_tasks.masking.masker import NO_MASK, Masker
from hermes_tasks.model.reasons import call_error
from hermes_tasks.monitoring.logs import mask_in_logs
from hermes_tasks.policy.hooks import Hooks
from hermes_tasks.policy.review import Policy
from hermes_tasks.store.calls import ClaimedSession
from hermes_tasks.store.sessions import parse_selections
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.toolsets.scope import Scope

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerServices:
    """What a worker has for as long as it runs."""

    built_in_tools: dict[str, Tool[ToolContext]]
    sources: SourceManager
    hooks: Hooks
    private_paths: tuple[Path, ...]
    secrets: dict[str, str]


@dataclass(frozen=True)
class SessionConfig:
    """All that governs one session's calls."""

    settings: ProfileSettings
    scope: Scope
    policy: Policy
    mask: Masker
    """A copy of the profile's, so that a call can add secrets to it."""


class LoadedConfig:
    """One snapshot, with all that is worked out from it. Nothing of it outlives a change."""

    def __init__(self, snapshot: ConfigSnapshot, services: WorkerServices) -> None:
        self.snapshot = snapshot
        self.tool_manifests = tool_manifests = {
            name: build_manifest(it, services.built_in_tools.values()) for name, it in snapshot.served.items()
        }
        self._scope: Callable[[str, str, bool], Scope] = lru_cache(1024)(
            lambda profile, selections, gateway: tool_manifests[profile].scope(
                parse_selections(selections), gateway
            )
        )
        served = snapshot.served
        self._policy: Callable[[str, str | None], Policy] = lru_cache(256)(
            lambda profile, cwd: Policy(
                served[profile].with_overrides(cwd, None), services.private_paths, services.hooks
            )
        )
        self.maskers = {
            name: Masker({**services.secrets, **it.secrets})
            if it.profile.security.redact_secrets
            else NO_MASK
            for name, it in snapshot.served.items()
        }
        mask_in_logs(services.secrets, *(it.secrets for it in snapshot.served.values()))
        for warning in snapshot.warnings:
            logger.warning("%s", warning)
        services.sources.apply_profiles({name: it.profile for name, it in served.items()})

    def for_session(self, profile: str, session: ClaimedSession, selections: str) -> SessionConfig:
        settings = self.settings(profile).with_overrides(session.cwd, session.image)
        policy = self._policy(profile, session.cwd)
        scope = self._scope(profile, selections, bool(session.gateway_tools))
        return SessionConfig(settings, scope, policy, self.maskers[profile].for_session(session.secret))

    def settings(self, profile: str) -> ProfileSettings:
        if profile not in self.snapshot.served:
            raise call_error("no_worker", started=False)
        return self.snapshot.served[profile]
