"""Takes a profile's settings from Hermes Agent's `config.yaml` and `.env`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.terminal import Terminal, is_as_fixed
from hermes_tasks.model.toolsets import TOOLSETS

_SECTIONS = ("terminal", "code_execution", "tool_output", "approvals")
# They concern the running of tools, so leaving them out is worth a report. All other keys are the gateway's.
_NOT_SUPPORTED = ("mcp_servers", "command_allowlist", "web")
_GATEWAY_ONLY = ("approvals.cron_mode", "approvals.mcp_reload_confirm", "approvals.destructive_slash_confirm")
_BUNDLES = {"debugging": ["terminal", "file", "web"], "search": ["web"], "safe": ["web"]}
_LAUNCH_FOLDER = (".", "auto", "cwd")


def translate(config: Mapping[str, Any], variables: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The settings that we have, and the names of those that we lack."""
    data: dict[str, Any] = {"terminal": _from_variables(variables)}
    lacking = [key for key in _NOT_SUPPORTED if _says_anything(config.get(key))]
    for name in _SECTIONS:
        section = config.get(name) or {}
        if not isinstance(section, dict):
            data[name] = section  # for validation to refuse
            continue
        known = getattr(Profile.model_fields[name].annotation, "model_fields", ())
        for key, value in section.items():
            if key in known and (name, key, value) != ("code_execution", "mode", "strict"):
                data.setdefault(name, {}).update({key: value} if value not in (None, "") else {})
            elif (
                _says_anything(value) and not is_as_fixed(key, value) and f"{name}.{key}" not in _GATEWAY_ONLY
            ):
                lacking.append(f"{name}.{key}")
    if isinstance(data["terminal"], dict) and data["terminal"].get("cwd") in _LAUNCH_FOLDER:
        del data["terminal"]["cwd"]  # Hermes Agent's default, which here is a workspace for each session
    data |= {"file_read_max_chars": config.get("file_read_max_chars"), "toolsets": _toolsets(config)}
    return data, lacking


def _from_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    names = {f"TERMINAL_{key.upper()}": key for key in Terminal.model_fields}
    names |= {"TERMINAL_ENV": "backend", "SUDO_PASSWORD": "sudo_password"}
    settings: dict[str, Any] = {}
    for name, key in names.items():
        if value := variables.get(name):
            settings[key] = value
            if isinstance(Terminal.model_fields[key].default, list | dict):
                with suppress(ValueError):
                    settings[key] = json.loads(value)
    return settings


def _toolsets(config: Mapping[str, Any]) -> list[str] | None:
    given = config.get("toolsets")
    names = [str(name).lower() for name in given] if isinstance(given, list) else [str(given or "all")]
    if any(name in ("all", "*", "coding") or name.startswith("hermes-") for name in names):
        return None
    return [ours for name in names for ours in _BUNDLES.get(name, [name]) if ours in TOOLSETS]


def _says_anything(value: object) -> bool:
    return any(map(_says_anything, value.values())) if isinstance(value, dict) else bool(value)
