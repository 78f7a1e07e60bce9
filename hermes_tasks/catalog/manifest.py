"""Builds the tool manifest that a worker publishes in Redis for each of its profiles.

Clients read the manifest to learn which tools a session has, without importing any tool's code.
"""

from collections.abc import Iterable
from typing import Any

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.toolsets.names import build_toolsets, is_read_only
from hermes_tasks.toolsets.scope import ManifestEntry, Selection, ToolManifest


def build_manifest(settings: ProfileSettings, built_in: Iterable[Tool[Any]]) -> ToolManifest:
    profile = settings.profile
    search = profile.tools.tool_search
    return ToolManifest(
        tools=[
            ManifestEntry(
                name=it.name,
                description=f"{it.description} {it.describe_profile(profile)}".strip(),
                parameters=it.shown_parameters,
                helper=it.helper_signature,
                is_available=it.unavailable_reason(profile) is None,
                is_read_only=is_read_only(it.name, profile.approvals.read_only),
            )
            for it in built_in
        ],
        toolsets=build_toolsets(profile.custom_toolsets, profile.sources),
        ceilings=[
            Selection(toolsets=profile.toolsets, disabled_toolsets=settings.disabled_toolsets),
            Selection(toolsets=settings.managed_toolsets),
        ],
        scoped_helpers=profile.code_execution.helpers == "scoped",
        overrides=list(profile.terminal.session_overrides),
        sources=[origin for origin, it in profile.sources.items() if it.enabled],
        always_bridged=search.enabled == "on",
        bridged_programs=search.remote or profile.terminal.backend == "local",
    )
