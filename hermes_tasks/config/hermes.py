"""Translates Hermes Agent's `config.yaml` and `.env` into a profile's settings."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from hermes_tasks.config.fields import Section, is_set, normalize_word, split_commas
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import ApprovalModel
from hermes_tasks.config.sources import McpServer, ToolSearch
from hermes_tasks.config.terminal import FIXED_KEYS, Terminal, matches_fixed_value
from hermes_tasks.config.web import Web
from hermes_tasks.toolsets.names import BASIC_TOOLSETS, TOOLSETS, expand_toolsets

Translation = tuple[dict[str, Any], list[str]]
"""The supported settings, and the names of the unsupported ones, about which the worker warns."""
_SECTIONS = ("terminal", "code_execution", "tool_output", "web", "approvals", "security")
# These top-level keys affect how tools run, so ignoring one deserves a warning. The rest concern the gateway.
_NOT_SUPPORTED = ("hooks",)
_GATEWAY_ONLY = (
    "approvals.cron_mode",
    "approvals.mcp_reload_confirm",
    "approvals.destructive_slash_confirm",
    "security.allow_lazy_installs",
    "security.acked_advisories",
)
_LAUNCH_FOLDER = (".", "auto", "cwd")


def from_config(config: Mapping[str, Any], default_backend: str) -> Translation:
    """Translate the content of `config.yaml`."""
    data = {key: config.get(key) for key in ("file_read_max_chars", "command_allowlist")}
    data |= {"auxiliary": _translate_auxiliary(config.get("auxiliary"))}
    unsupported = [key for key in _NOT_SUPPORTED if is_set(config.get(key))]
    for name in _SECTIONS:
        data[name] = section = config.get(name) or {}
        if isinstance(section, dict):  # validation refuses anything else
            backend = normalize_word(section.get("backend")) or default_backend
            data[name], left_out = _split_section(name, section, is_docker=backend == "docker")
            unsupported += [f"{name}.{key}" for key in left_out if f"{name}.{key}" not in _GATEWAY_ONLY]
    _defer_variables_in_init_files(data["terminal"])
    data["mcp_servers"], left_out = _translate_servers(config.get("mcp_servers") or {})
    tools = config.get("tools")
    search, more = _keep_valid(ToolSearch, tools.get("tool_search") if isinstance(tools, dict) else None)
    data["tools"] = {"tool_search": search}
    return data, [*unsupported, *left_out, *(f"tools.tool_search.{key}" for key in more)]


def from_variables(variables: Mapping[str, str]) -> Translation:
    """Translate the `TERMINAL_*` variables and `SUDO_PASSWORD` of `.env`."""
    names = {key: f"TERMINAL_{key.upper()}" for key in (*Terminal.model_fields, *FIXED_KEYS)}
    names |= {"backend": "TERMINAL_ENV", "sudo_password": "SUDO_PASSWORD"}
    given: dict[str, Any] = {key: variables[name] for key, name in names.items() if name in variables}
    for key in given.keys() & Terminal.model_fields.keys():
        if isinstance(Terminal.model_fields[key].default, list | dict):
            with suppress(ValueError):
                given[key] = json.loads(given[key])
    kept, left_out = _split_section("terminal", given, is_docker=True)
    return {"terminal": kept}, [names[key] for key in left_out]


def inline_blocklists(data: dict[str, Any], read: Callable[[str], str]) -> None:
    """Move the lines of the blocklist's `shared_files` into its `domains`."""
    security = data["security"]
    blocklist = security.get("website_blocklist") if isinstance(security, dict) else None
    if not isinstance(blocklist, dict):
        return
    enabled = blocklist.get("enabled")
    files, domains = (split_commas(blocklist.get(key) or []) for key in ("shared_files", "domains"))
    if enabled is not None and not is_set(enabled):
        domains = []
    elif isinstance(files, list) and isinstance(domains, list):
        lines = [*domains, *(line for file in files for line in read(str(file)).splitlines())]
        domains = [it for line in lines if (it := str(line or "").partition("#")[0].strip())]
    # Hermes Agent writes `enabled: false` by default, which must not switch off a list of the profile's.
    security["website_blocklist"] = {"domains": domains}


def _split_section(name: str, section: dict[str, Any], *, is_docker: bool) -> Translation:
    """Split one section into the settings that are supported and the names of those that are not."""
    known = getattr(Profile.model_fields[name].annotation, "model_fields", ())
    kept, left_out = {}, []
    for key, value in section.items():
        # Where Hermes Agent defaults to its launch folder, each session here gets its own workspace.
        if (
            value in (None, "")
            or matches_fixed_value(key, value)
            or (key == "cwd" and value in _LAUNCH_FOLDER)
        ):
            continue
        is_unused_and_invalid = key == "docker_extra_args" and not (
            is_docker or _is_valid(Terminal, key, value)
        )
        is_other_provider = name == "web" and key.endswith("backend") and not _is_valid(Web, key, value)
        if (
            key in known
            and (name, key, value) != ("code_execution", "mode", "strict")
            and not (is_unused_and_invalid or is_other_provider)
        ):
            kept[key] = value
        elif key in FIXED_KEYS or is_set(value):
            left_out.append(key)
    return kept, left_out


def _defer_variables_in_init_files(terminal: object) -> None:
    """Escape `${VAR}` so that the environment expands it. Hermes Agent allows it to be unset there."""
    if isinstance(terminal, dict) and isinstance(
        files := split_commas(terminal.get("shell_init_files")), list
    ):
        terminal["shell_init_files"] = [str(file).replace("${", "$${") for file in files if file]


def _is_valid(section: type[Section], key: str, value: object) -> bool:
    with suppress(ValidationError):
        return bool(section.model_validate({key: value}))
    return False


def _keep_valid(section: type[Section], given: object) -> Translation:
    settings = given if isinstance(given, dict) else {}
    kept = {key: value for key, value in settings.items() if _is_valid(section, key, value)}
    return kept, [key for key in settings if key not in kept]


def _translate_servers(given: Any) -> tuple[Any, list[str]]:
    if not (isinstance(given, dict) and all(isinstance(it, dict) for it in given.values())):
        return given, []  # validation refuses it
    servers, left_out = {}, []
    for name, server in given.items():
        servers[name] = {key: value for key, value in server.items() if key in McpServer.model_fields}
        left_out += [f"mcp_servers.{name}.{key}" for key in server if key not in servers[name]]
    return servers, left_out


def _translate_auxiliary(given: object) -> dict[str, Any]:
    model = given.get("approval") if isinstance(given, dict) else None
    # Only a URL can be used here. A provider's name means nothing outside Hermes Agent.
    if not (isinstance(model, dict) and model.get("base_url")):
        return {}
    return {"approval": {key: model.get(key) for key in ApprovalModel.model_fields}}


def disabled_toolsets(config: Mapping[str, Any]) -> list[str]:
    """Return the toolsets, including MCP servers, that Hermes Agent's configuration switches off."""
    agent = config.get("agent")
    disabled = split_commas(agent.get("disabled_toolsets") if isinstance(agent, dict) else None)
    tools = _expand_toolsets(config.get("toolsets") or "all") - _expand_toolsets(disabled)
    servers = [f"mcp-{str(it).removeprefix('mcp-')}" for it in disabled] if isinstance(disabled, list) else []
    return [name for name, its in BASIC_TOOLSETS.items() if not tools.intersection(its)] + servers


def _expand_toolsets(given: object) -> set[str]:
    items = split_commas(given)
    names = [str(name).lower() for name in items] if isinstance(items, list) else []
    # Assume that a platform which is newer than our list has the same tools as the others.
    names = ["all" if it.startswith("hermes-") and it not in TOOLSETS else it for it in names]
    return set(expand_toolsets(names, TOOLSETS))
