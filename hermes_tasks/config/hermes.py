"""Takes a profile's settings from Hermes Agent's `config.yaml` and `.env`.

Each function gives the settings that we have, and the names of those that we lack.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from hermes_tasks.config.fields import listed, word
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.terminal import FIXED_KEYS, Terminal, is_as_fixed
from hermes_tasks.model.toolsets import TOOLSETS

Translation = tuple[dict[str, Any], list[str]]
_SECTIONS = ("terminal", "code_execution", "tool_output", "approvals")
# They concern the running of tools, so leaving them out is worth a report. All other keys are the gateway's.
_NOT_SUPPORTED = ("mcp_servers", "command_allowlist", "web", "security", "hooks")
_GATEWAY_ONLY = ("approvals.cron_mode", "approvals.mcp_reload_confirm", "approvals.destructive_slash_confirm")
_BUNDLES = {"debugging": ["terminal", "file", "web"], "search": ["web"], "safe": ["web"]}
_LAUNCH_FOLDER = (".", "auto", "cwd")


def from_config(config: Mapping[str, Any], default_backend: str) -> Translation:
    data = {"file_read_max_chars": config.get("file_read_max_chars"), "toolsets": _toolsets(config)}
    lacking = [key for key in _NOT_SUPPORTED if _says_anything(config.get(key))]
    for name in _SECTIONS:
        data[name] = section = config.get(name) or {}
        if isinstance(section, dict):  # or else validation refuses it
            backend = word(section.get("backend")) or default_backend
            data[name], left_out = _split(name, section, is_docker=backend == "docker")
            lacking += [f"{name}.{key}" for key in left_out if f"{name}.{key}" not in _GATEWAY_ONLY]
    return data, lacking


def from_variables(variables: Mapping[str, str]) -> Translation:
    names = {key: f"TERMINAL_{key.upper()}" for key in (*Terminal.model_fields, *FIXED_KEYS)}
    names |= {"backend": "TERMINAL_ENV", "sudo_password": "SUDO_PASSWORD"}
    given: dict[str, Any] = {key: variables[name] for key, name in names.items() if name in variables}
    for key in given.keys() & Terminal.model_fields.keys():
        if isinstance(Terminal.model_fields[key].default, list | dict):
            with suppress(ValueError):
                given[key] = json.loads(given[key])
    kept, left_out = _split("terminal", given, is_docker=True)
    return {"terminal": kept}, [names[key] for key in left_out]


def _split(name: str, section: dict[str, Any], *, is_docker: bool) -> Translation:
    known = getattr(Profile.model_fields[name].annotation, "model_fields", ())
    kept, left_out = {}, []
    for key, value in section.items():
        # Hermes Agent's default directory is here a workspace for each session.
        if value in (None, "") or is_as_fixed(key, value) or (key == "cwd" and value in _LAUNCH_FOLDER):
            continue
        is_idle_and_wrong = key == "docker_extra_args" and not is_docker and not _are_understood(value)
        if (
            key in known
            and (name, key, value) != ("code_execution", "mode", "strict")
            and not is_idle_and_wrong
        ):
            kept[key] = value
        elif key in FIXED_KEYS or _says_anything(value):
            left_out.append(key)
    return kept, left_out


def _are_understood(arguments: object) -> bool:
    with suppress(ValidationError):
        return bool(Terminal.model_validate({"docker_extra_args": arguments}))
    return False


def _toolsets(config: Mapping[str, Any]) -> list[str] | None:
    agent = config.get("agent")
    disabled = _ours(agent.get("disabled_toolsets") if isinstance(agent, dict) else None)
    enabled = [name for name in _ours(config.get("toolsets") or "all") if name not in disabled]
    return None if len(enabled) == len(TOOLSETS) else enabled


def _ours(given: object) -> list[str]:
    items = listed(given)
    names = [str(name).lower() for name in items] if isinstance(items, list) else []
    if any(name in ("all", "*", "coding") or name.startswith("hermes-") for name in names):
        return list(TOOLSETS)
    return [ours for ours in TOOLSETS if any(ours in _BUNDLES.get(name, [name]) for name in names)]


def _says_anything(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_says_anything, value.values()))
    return bool(value) and word(value) not in ("false", "off", "no")
