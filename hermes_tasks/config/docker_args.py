"""Translates `docker_extra_args`, which holds flags of `docker run`, into options for the Docker SDK."""

import csv
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hermes_tasks.common.text import shorten, suggest

Flag = tuple[str, str]


def parse_volume(text: str) -> str:
    """Validate `source:/target[:ro]`, and make a source that starts with `.` or `~` absolute."""
    source, _, rest = text.partition(":")
    if not source or not rest.startswith("/"):
        raise ValueError("a volume is written as source:/target, or source:/target:ro")
    return f"{os.path.abspath(os.path.expanduser(source)) if source[0] in '.~' else source}:{rest}"


def parse_gpus(text: str) -> dict[str, Any]:
    """Return the SDK's device request for a value of `--gpus`."""
    request: dict[str, Any] = {"Capabilities": [["gpu"]]}
    text = ",".join(next(csv.reader([text.strip()]), [])).removeprefix("count=")
    if text.startswith("device="):
        return {**request, "DeviceIDs": text.removeprefix("device=").split(",")}
    if text.lower() != "all" and not text.isdigit():
        raise ValueError("GPUs are given as all, a number, or device=0,1")
    return {**request, "Count": int(text) if text.isdigit() else -1}


def as_validator(read: Callable[[str], object]) -> Callable[[str], str]:
    """Turn a parser into a pydantic validator that checks the text but leaves it unchanged."""

    def check(text: str) -> str:
        read(text)
        return text

    return check


def _parse_size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kmgt])i?)?b?", text.lower())):
        raise ValueError("a size is written as 512m or 2g")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _pair_parser(separator: str, *, optional: bool = False) -> Callable[[str], dict[str, str]]:
    def read(text: str) -> dict[str, str]:
        name, found, value = text.partition(separator)
        if not (found or optional):
            raise ValueError(f"it is written as name{separator}value")
        return {name: value}

    return read


def _parse_ulimit(text: str) -> list[dict[str, Any]]:
    name, _, limits = text.partition("=")
    soft, _, hard = limits.partition(":")
    return [{"Name": name, "Soft": int(soft), "Hard": int(hard or soft)}]


def _parse_security_option(text: str) -> list[str]:
    """Replace the path of a seccomp profile with its text, as Docker's own command line does."""
    name, _, value = text.partition("=")
    is_file = name == "seccomp" and value not in ("unconfined", "builtin")
    return [f"seccomp={Path(value).expanduser().read_text('utf-8-sig')}" if is_file else text]


def _as_list(text: str) -> list[str]:
    return [text]


# For each flag, the SDK's option and the parser of its value.
_FLAGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "--add-host": ("extra_hosts", lambda text: _pair_parser("=" if "=" in text else ":")(text)),
    "--cap-add": ("cap_add", _as_list),
    "--cap-drop": ("cap_drop", _as_list),
    "--cpus": ("nano_cpus", lambda text: int(float(text) * 1e9)),
    "--cpuset-cpus": ("cpuset_cpus", str),
    "--device": ("devices", _as_list),
    "--dns": ("dns", _as_list),
    "--env": ("environment", _pair_parser("=")),
    "--gpus": ("device_requests", lambda text: [parse_gpus(text)]),
    "--group-add": ("group_add", _as_list),
    "--hostname": ("hostname", str),
    "--label": ("labels", _pair_parser("=", optional=True)),
    "--memory": ("mem_limit", _parse_size),
    "--network": ("network_mode", str),
    "--pids-limit": ("pids_limit", int),
    "--platform": ("platform", str),
    "--read-only": ("read_only", lambda text: text != "false"),
    "--runtime": ("runtime", str),
    "--security-opt": ("security_opt", _parse_security_option),
    "--shm-size": ("shm_size", _parse_size),
    "--tmpfs": ("tmpfs", _pair_parser(":", optional=True)),
    "--ulimit": ("ulimits", _parse_ulimit),
    "--user": ("user", str),
    "--volume": ("volumes", lambda text: [parse_volume(text)]),
}
_SYNONYMS = {
    "-e": "--env",
    "-h": "--hostname",
    "-l": "--label",
    "-m": "--memory",
    "-u": "--user",
    "-v": "--volume",
    "--net": "--network",
}
_IMPLIED_FLAGS = ("--init", "--rm")
FLAG_FOR_KEY = {
    "container_cpu": "--cpus",
    "container_memory": "--memory",
    "container_network": "--network",
    "docker_env": "--env",
    "docker_gpus": "--gpus",
    "docker_network": "--network",
    "docker_run_as_host_user": "--user",
    "docker_user": "--user",
    "docker_volumes": "--volume",
    "max_processes": "--pids-limit",
}
"""The flag that has the same effect as each `terminal` key. A pool's policy that sets one bars the other."""


def parse_flags(arguments: list[str]) -> list[Flag]:
    """Return pairs of a long flag and its value. In `arguments` the two may be one item or two."""
    words = (
        word for item in arguments for word in (shlex.split(item) if re.match(r"-[\w-]+\s", item) else [item])
    )
    flags = []
    for word in words:
        if word in _IMPLIED_FLAGS:
            continue
        is_joined = word[:2] in _SYNONYMS and word[2:3] not in ("", "=")
        if is_joined:  # such as -eNAME=value
            given, has_value, value = word[:2], "=", word[2:]
        else:
            given, has_value, value = word.partition("=")
        flag = _SYNONYMS.get(given, given)
        if flag not in _FLAGS:
            raise ValueError(f"the flag {shorten(given)} is not supported. {_suggest_flag(flag)}")
        if not has_value and flag != "--read-only":
            value = next(words, "")
            if not value:
                raise ValueError(f"{given} needs a value")
        flags.append((flag, value))
    return flags


def _suggest_flag(flag: str) -> str:
    """Suggest a similar flag. The dashes are left out, since they would make any two look alike."""
    return suggest(flag.lstrip("-"), [name[2:] for name in _FLAGS]).replace("mean '", "mean '--")


def to_sdk_options(flags: list[Flag], base: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return `base` with the flags applied. Lists and dicts are extended, and other values replaced."""
    options = dict(base or {})
    for flag, text in flags:
        name, read = _FLAGS[flag]
        try:
            value = read(text)
        except (ValueError, OverflowError, OSError) as error:
            raise ValueError(f"{flag} has a wrong value ({error})") from None
        if isinstance(value, list):
            value = [*options.get(name, []), *value]
        options[name] = {**options.get(name, {}), **value} if isinstance(value, dict) else value
    return options
