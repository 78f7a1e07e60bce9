"""Builds the path rules: which paths the file tools refuse.

The guest enforces the rules, because only it can resolve symbolic links in its environment.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hermes_tasks.config.state import MountedFolder
from hermes_tasks.config.terminal import Terminal

SYSTEM = r"^(/private)?/(etc|boot|sys|proc/sys|(usr/)?lib/systemd|usr/local/etc|var/spool/cron)(/|$)"
_EXAMPLE = r"[._-](?i:examples?|samples?|templates?|tmpl|tpl|dist|schema|j2|jinja2?)"
# An env file is an example when the first or the last word after `.env` says so.
_ENV_FILE = rf"env(?!{_EXAMPLE}[._-]|[\w.-]*{_EXAMPLE}$)([._-][\w.-]+)?"
_PROJECT_SETTINGS = rf"(^|/)\.({_ENV_FILE}|envrc|npmrc)$"
CREDENTIALS = (
    r"(^|/)\.(ssh|aws|gnupg|kube|azure|config/(gcloud|gh|hermes-tasks))(/|$)"
    rf"|{_PROJECT_SETTINGS}|(^|/)\.(netrc|pgpass|pypirc|s3cfg|boto"
    r"|git-credentials|my(login)?\.cnf|pg_service\.conf|vault-token|terraformrc|cache/huggingface/token"
    r"|(cargo|gem|terraform\.d|config/git)/credentials[\w.]*"
    r"|docker/config\.json|hermes/(profiles/[^/]+/)?(config\.yaml|auth\.json))$"
)
START_UP = (
    r"^(~|/root|/(home|Users)/[^/]+)/\.(bashrc|bash_(profile|login|logout|aliases)|profile"
    r"|z(shrc|shenv|profile|login|logout)|(k|t?c)shrc|config/fish/config\.fish)$"
)
"""Shell start-up files in a home folder. The same names in a project are ordinary files."""
# A container shares the host's kernel, and its runtime may put the host's secrets in /run/secrets.
_REFUSED_EVERYWHERE = r"^/proc/.*/(environ|mem)$|^((/var)?/run/secrets|/sys|/proc/sys)(/|$)"
# These files only describe the machine.
_HARMLESS_TO_READ = r"^/(sys|proc/sys)/|^/etc/(hostname|issue|timezone|debian_version|\w+-release)$"
_GUEST_FOLDERS = ["~/.hermes-tasks", "/tmp/.hermes-tasks", "/var/tmp/.hermes-tasks"]


def build_path_rules(terminal: Terminal, own: Iterable[Path]) -> dict[str, Any]:
    """Return the rules to send to the guest with file requests. `own` has the worker's files and folders."""
    return {
        "everywhere": _REFUSED_EVERYWHERE,
        "sensitive": f"{SYSTEM}|{CREDENTIALS}",
        "project_settings": _PROJECT_SETTINGS,
        "read_only": START_UP,
        "readable": _HARMLESS_TO_READ,
        "own": [*_GUEST_FOLDERS, *paths_in_environment(terminal, own)],
        "host_paths": _host_paths(terminal),
        "has_own_workspace": not terminal.cwd,
        "private_folders": ["HOME", "TMPDIR"] if terminal.is_sandboxed and not terminal.confine else [],
    }


def _host_paths(terminal: Terminal) -> list[tuple[str, str]]:
    """Return the host paths that are visible in the environment, as (path inside, path on the host).

    Read-only mounts are included, because reading a secret is enough to leak it.
    """
    if terminal.backend == "docker":
        return [
            (inside, _realpath(outside) if outside.startswith(("/", "~", ".")) else inside)
            for outside, inside in terminal.host_mounts
        ]
    if terminal.is_sandboxed:
        shared = ["/usr" if terminal.confine else "/", *filter(None, [terminal.cwd]), *terminal.confine_paths]
        return [(os.path.abspath(os.path.expanduser(path)), _realpath(path)) for path in shared]
    return [] if terminal.is_isolated else [("/", "/")]


def _realpath(path: str | Path) -> str:
    return str(path) if isinstance(path, MountedFolder) else os.path.realpath(os.path.expanduser(path))


def paths_in_environment(terminal: Terminal, own: Iterable[Path]) -> list[str]:
    """Return the paths at which the worker's `own` files and its SSH key appear inside the environment."""
    key = [Path(terminal.ssh_key)] if terminal.ssh_key else []
    # With a slash at its end, the guest does not resolve a path again.
    paths = [_realpath(it) + "/" * isinstance(it, MountedFolder) for it in (*own, *key)]
    if terminal.backend in ("local", "ssh"):  # an SSH host may be this very machine
        return paths
    mounts = terminal.host_mounts if terminal.backend == "docker" else []
    return [
        os.path.normpath(os.path.join(inside, os.path.relpath(path, source)))
        for outside, inside in mounts
        for source in [_realpath(outside)]
        for path in paths
        if Path(path).is_relative_to(source)
    ]
