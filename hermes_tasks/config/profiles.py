"""The models of the configuration file, of a profile in it, and of a pool file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from hermes_tasks.common.text import suggest
from hermes_tasks.config.fields import (
    DAY,
    Amount,
    AsList,
    AsNumber,
    AsWord,
    Count,
    Name,
    Seconds,
    Section,
    Size,
    default_section,
)
from hermes_tasks.config.security import Approvals, Auxiliary, Commands, Security
from hermes_tasks.config.sources import McpServer, Plugin, Plugins, SourceName, Tools
from hermes_tasks.config.terminal import BackendName, Terminal
from hermes_tasks.config.web import Web
from hermes_tasks.model.arguments import MIB
from hermes_tasks.model.listing import MCP_PREFIX, Origin
from hermes_tasks.toolsets.names import BUILT_IN_TOOLS, TOOLSETS, build_toolsets, is_source_toolset


def _validate_toolset(name: str, info: ValidationInfo) -> str:
    # If `custom_toolsets` is itself invalid, accept any name, so that only that error is reported.
    known = [*TOOLSETS, *info.data.get("custom_toolsets", [name])]
    if name not in known and not is_source_toolset(name):
        raise ValueError(f"there is no toolset {name!r}. {suggest(name, known)}")
    return name


def _normalize_tool_name(name: str) -> str:
    return name.lower() if name.lower() in BUILT_IN_TOOLS else name


class CustomToolset(Section):
    tools: Annotated[list[Annotated[str, AfterValidator(_normalize_tool_name)]], AsList] = []
    includes: Annotated[list[Annotated[str, AsWord]], AsList] = []


def _validate_custom_toolsets(
    custom: dict[str, CustomToolset], info: ValidationInfo
) -> dict[str, CustomToolset]:
    for name in (name for toolset in custom.values() for name in toolset.tools):
        # A plugin's tool can have any name.
        if not (name in BUILT_IN_TOOLS or name.startswith(MCP_PREFIX) or info.data.get("plugins")):
            raise ValueError(f"there is no tool {name!r}. {suggest(name, BUILT_IN_TOOLS)}")
    build_toolsets(custom)
    return custom


class CodeExecution(Section):
    """The limits of `execute_code`."""

    timeout: Seconds = 300
    max_tool_calls: Annotated[Amount, Field(le=10_000)] = 50
    mode: Annotated[Literal["project"], AsWord] = "project"
    helpers: Annotated[Literal["all", "scoped"], AsWord] = "all"


class CodeMode(Section):
    """The limits of `run_code`."""

    max_source_bytes: Annotated[Count, Field(le=256 * 1024)] = 32 * 1024
    cpu_seconds: Annotated[Seconds, Field(ge=0.01, le=60)] = 5
    timeout: Annotated[Seconds, Field(le=30 * 60)] = 60
    max_memory_bytes: Annotated[Count, Field(ge=4 * MIB, le=512 * MIB)] = 64 * MIB
    # Linux keeps at least 128 MiB free below the stack, so that running past its end touches nothing else.
    max_stack_bytes: Annotated[Count, Field(ge=MIB // 4, le=64 * MIB)] = 2 * MIB
    max_tool_calls: Annotated[Amount, Field(le=10_000)] = 200
    max_concurrent_calls: Annotated[Count, Field(le=64)] = 8
    max_log_bytes: Annotated[Amount, Field(le=256 * 1024)] = 16 * 1024


class ToolOutput(Section):
    max_bytes: Size = 50_000
    max_lines: Count = 2000
    max_line_length: Count = 2000


Rate = Annotated[Count, Field(le=1_000_000)]


class SessionLimits(Section):
    concurrent_calls: Count = 32
    queued_calls: Amount = 2000
    calls_per_minute: Rate | None = None
    argument_megabytes: Count = 64
    stored_megabytes: Count = 64


class ProfileLimits(Section):
    """The `limits` section, which applies to all of a profile's sessions together."""

    concurrent_calls: Count = 512
    queued_calls: Amount = 10_000
    calls_per_minute: Rate | None = None
    environments: Count = 1000
    argument_megabytes: Count = 256
    stored_megabytes: Count = 512
    queue_timeout: Seconds = 600
    audit_entries: Count = 100_000
    session: SessionLimits = default_section(SessionLimits)


class Profile(Section):
    """The settings that a session runs under: its tools, its backend, its approvals and its limits."""

    mcp_servers: dict[SourceName, McpServer] = {}
    plugins: Plugins = {}
    tools: Tools = default_section(Tools)
    custom_toolsets: Annotated[
        dict[Annotated[Name, AsWord], CustomToolset], AfterValidator(_validate_custom_toolsets)
    ] = {}
    toolsets: Annotated[list[Annotated[str, AsWord, AfterValidator(_validate_toolset)]], AsList] | None = None
    terminal: Terminal = default_section(Terminal)
    code_execution: CodeExecution = default_section(CodeExecution)
    code_mode: CodeMode = default_section(CodeMode)
    tool_output: ToolOutput = default_section(ToolOutput)
    file_read_max_chars: Size = 100_000
    web: Web = default_section(Web)
    approvals: Approvals = default_section(Approvals)
    command_allowlist: Commands = []
    security: Security = default_section(Security)
    auxiliary: Auxiliary = default_section(Auxiliary)
    limits: ProfileLimits = default_section(ProfileLimits)

    @property
    def sources(self) -> dict[Origin, McpServer | Plugin]:
        """The MCP servers and then the plugins. If two have a tool of the same name, the earlier wins."""
        return {
            **{Origin("mcp", name): it for name, it in self.mcp_servers.items()},
            **{Origin("plugin", name): it for name, it in self.plugins.items()},
        }


class RawProfile(Profile):
    """A profile as it is written in the configuration, before the files that it names are read."""

    hermes_config: str | None = None
    env_file: str | None = None


class ConfigFile(Section):
    """The top level of the configuration. Each profile is validated later, once its variables are known."""

    profiles: dict[Name, dict[str, Any] | None] = Field({"default": None}, min_length=1)

    @classmethod
    def suggest_key(cls, key: str) -> str:
        if key in RawProfile.model_fields:
            return "It belongs in a profile: put it under 'profiles:' and 'default:'."
        return super().suggest_key(key)


class PoolConfig(Section):
    """A pool file: which profiles a set of workers serves, and the policy that overrides their settings."""

    backends: Annotated[list[BackendName], AsList] | None = None
    profiles: Annotated[list[Name], AsList] | None = None
    concurrency: Annotated[Count, Field(le=1024)] = 64
    grace_seconds: Annotated[float, AsNumber, Field(ge=0, le=DAY)] = 180
    eviction_seconds: Annotated[float, AsNumber, Field(ge=0, le=3650 * DAY)] = 3600
    policy: Profile = default_section(Profile)

    def serves(self, name: str, profile: Profile) -> bool:
        return (self.profiles is None or name in self.profiles) and (
            self.backends is None or profile.terminal.backend in self.backends
        )
