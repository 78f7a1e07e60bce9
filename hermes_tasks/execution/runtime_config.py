"""A worker's configuration as calls use it: for the whole worker, and for one session."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from hermes_tasks.catalog.manifest import build_manifest
from hermes_tasks.catalog.sources.manager import SourceManager
from hermes_tasks.catalog.tool import Tool
from hermes_tasks.config.session_env import SessionEnv, resolve_session_env
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.config.worker_config import WorkerConfig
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
    """The parts of a worker that stay the same when its configuration is reloaded."""

    built_in_tools: dict[str, Tool[ToolContext]]
    source_manager: SourceManager
    """The MCP servers and plugins."""
    hooks: Hooks
    private_paths: tuple[Path, ...]
    """The worker's own files, which the file tools must refuse."""
    secrets: dict[str, str]
    """The worker's own secrets, as a map from value to name. Every profile masks them."""


@dataclass(frozen=True)
class SessionConfig:
    """The settings, scope, policy and masker that apply to one session's calls."""

    settings: ProfileSettings
    scope: Scope
    policy: Policy
    mask: Masker
    """A copy of the profile's masker, so that a call can add secrets to it."""
    env: SessionEnv | None = None
    """None if the session has never been given `env`."""


class LoadedConfig:
    """One version of the configuration files, with everything that is derived from it.

    A reload creates a new instance, so its caches never need invalidating. Creating one also applies it to
    the log's masking and to the tool sources.
    """

    def __init__(self, worker_config: WorkerConfig, services: WorkerServices) -> None:
        served, built_in_tools = worker_config.served, services.built_in_tools.values()
        tool_manifests = {name: build_manifest(it, built_in_tools) for name, it in served.items()}

        @lru_cache(1024)
        def get_scope(profile: str, selections: str, has_gateway_tools: bool) -> Scope:
            return tool_manifests[profile].scope(parse_selections(selections), has_gateway_tools)

        @lru_cache(256)
        def get_policy(profile: str, cwd: str | None) -> Policy:
            return Policy(served[profile].with_overrides(cwd, None), services.private_paths, services.hooks)

        @lru_cache(256)
        def get_env(profile: str, env_json: str) -> SessionEnv:
            return resolve_session_env(served[profile], env_json)

        self.worker_config = worker_config
        self.tool_manifests = tool_manifests
        self.maskers = {name: _make_masker(it, services) for name, it in served.items()}
        self._get_scope = get_scope
        self._get_policy = get_policy
        self._get_env = get_env
        mask_in_logs(services.secrets, *(it.secrets for it in worker_config.served.values()))
        for warning in worker_config.warnings:
            logger.warning("%s", warning)
        services.source_manager.apply_profiles({name: it.profile for name, it in served.items()})

    def for_session(self, profile: str, session: ClaimedSession, selections: str) -> SessionConfig:
        settings = self.settings(profile).with_overrides(session.cwd, session.image)
        policy = self._get_policy(profile, session.cwd)
        scope = self._get_scope(profile, selections, bool(session.gateway_tools))
        mask = self.maskers[profile].for_session(session.secret)
        if session.env is None:
            return SessionConfig(settings, scope, policy, mask)
        env = self._get_env(profile, session.env)
        mask.add(env.secrets)
        settings = replace(settings, notices=(*settings.notices, *env.notices))
        return SessionConfig(settings, scope, policy, mask, env)

    def settings(self, profile: str) -> ProfileSettings:
        """Return a profile's settings. Raise `CallFailedError` if this worker does not serve the profile."""
        if profile not in self.worker_config.served:
            raise call_error("no_worker", started=False)
        return self.worker_config.served[profile]


def _make_masker(settings: ProfileSettings, services: WorkerServices) -> Masker:
    if not settings.profile.security.redact_secrets:
        return NO_MASK
    return Masker({**services.secrets, **settings.secrets})
