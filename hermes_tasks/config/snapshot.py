"""Everything that a worker's files say, read together at one moment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hermes_tasks.common.text import suggest
from hermes_tasks.config import hermes
from hermes_tasks.config.loading import Reader, Source, Stamp, stamp_of, validate
from hermes_tasks.config.profiles import Config, Pool, Profile, WrittenProfile
from hermes_tasks.config.secrets import references_in, substitute
from hermes_tasks.config.settings import Settings, overlay
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import ConfigError

PERSONAL_POOL: Source = MappingProxyType({})
"""The pool for one person's own commands. It serves every profile, and sandboxes only those that ask."""


@dataclass(frozen=True)
class Snapshot:
    served: dict[str, Settings]
    others: list[str]
    """The profiles that are configured, and are for other pools."""
    concurrency: int
    grace_seconds: float
    warnings: list[str]
    files: dict[Path, Stamp]


def has_changed(files: Mapping[Path, Stamp]) -> bool:
    return any(stamp_of(path) != stamp for path, stamp in files.items())


def load_snapshot(config: Source = None, pool: Source = None, reader: Reader | None = None) -> Snapshot:
    reader = reader or Reader()
    selection = _load_pool(reader, pool)
    source, data = reader.yaml(config)
    outline = validate(Config, source, data)
    for name in selection.profiles or []:
        if name not in outline.profiles:
            advice = suggest(name, outline.profiles)
            raise ConfigError(f"The profile '{name}' is asked for, and is not configured. {advice}")
    folder = _folder_of(config)
    served, warnings = {}, []
    for name, written in outline.profiles.items():
        draft = _Draft(reader, source, folder, name, written or {})
        profile = _plain_by_default(draft.profile) if pool is PERSONAL_POOL else draft.profile
        settings = Settings.of(profile, selection.policy, draft.variables, os.environ, draft.referenced)
        # Only then does it need its secrets, which other pools' machines need not have.
        if selection.serves(name, settings.profile):
            draft.check(settings)
            served[name] = replace(settings, disabled_toolsets=draft.disabled_toolsets)
            warnings += draft.warnings
    served = {name: replace(settings, files=tuple(reader.files)) for name, settings in served.items()}
    others = [name for name in outline.profiles if name not in served]
    return Snapshot(served, others, selection.concurrency, selection.grace_seconds, warnings, reader.files)


def _plain_by_default(profile: Profile) -> Profile:
    if profile.terminal.backend != "local" or profile.terminal.confine is not None:
        return profile
    return profile.model_copy(update={"terminal": profile.terminal.model_copy(update={"confine": False})})


def _load_pool(reader: Reader, pool: Source) -> Pool:
    if pool is None:
        return Pool.model_construct()
    source, data = reader.yaml(pool, allow_no_keys=True)
    missing: dict[str, str] = {}
    selection = validate(Pool, source, substitute(data, os.environ, missing))
    selection = selection.model_copy(update={"policy": _anchored(selection.policy, _folder_of(pool))})
    if missing:
        raise ConfigError("\n".join(_unset(source, missing)))
    return selection


def _folder_of(source: Source) -> Path:
    return Path(source).expanduser().parent if isinstance(source, str | os.PathLike) else Path()


def _anchored(profile: Profile, folder: Path) -> Profile:
    """A plugin's path starts at the file that names it."""
    moved = {
        name: it.model_copy(update={"path": os.path.abspath(folder / os.path.expanduser(it.path))})
        for name, it in profile.plugins.items()
        if it.path
    }
    return profile.model_copy(update={"plugins": profile.plugins | moved}) if moved else profile


def _unset(source: str, missing: dict[str, str]) -> list[str]:
    return [f"{source}: {key} needs the variable {name}, which is not set." for key, name in missing.items()]


def _read_text(reader: Reader, folder: Path, name: str) -> str:
    path = folder / os.path.expanduser(name)
    reader.note(path)
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


class _Draft:
    """One profile, with the files that it points at read in."""

    def __init__(self, reader: Reader, source: str, folder: Path, name: str, written: dict[str, Any]) -> None:
        self.variables: dict[str, str] = {}
        self.referenced: list[str] = []
        self.warnings: list[str] = []
        self.disabled_toolsets: list[str] = []
        self._source, self._key = source, f"profiles.{name}"
        self._problems: list[str] = []
        pointers = {key: written.get(key) for key in ("hermes_config", "env_file")}
        pointed = self._fill(source, pointers, self._key)
        try:
            base = self._read_files(reader, folder, pointed)
        except ConfigError as error:
            base = Profile.model_construct()
            self._problems.append(str(error))
        self.profile = _anchored(overlay(base, self._fill(source, written, self._key)), folder)

    def check(self, settings: Settings) -> None:
        effective = settings.profile
        if effective.terminal.backend == "ssh" and not (effective.terminal.ssh_host or self._problems):
            self._problems.append(
                f"{self._source}: {self._key}.terminal.ssh_host is needed for the ssh backend."
            )
        for name, server in effective.mcp_servers.items():
            key = f"{self._source}: {self._key}.mcp_servers.{name}"
            self.warnings += [
                f"{key}.{it} is not supported, and has no effect." for it in server.keys_without_effect
            ]
            command_line = " ".join(server.args)
            if server.enabled and command_line and Masker(settings.secrets)(command_line) != command_line:
                self.warnings.append(
                    f"{key}.args holds a secret. Other users, and sessions under Landlock, can read a "
                    "command line, so give it in env or in a file."
                )
            if server.enabled and bool(server.command) == bool(server.url) and not self._problems:
                self._problems.append(f"{key} needs either a command or a url.")
        model = effective.auxiliary.approval
        if effective.approvals.mode == "smart" and not (model.base_url and model.model):
            self.warnings.append(
                f"{self._source}: {self._key}.approvals.mode is smart, but auxiliary.approval lacks a "
                "base_url or a model, so a person is asked."
            )
        self.warnings += [
            f"{self._source}: {self._key} gives no command {name}, since it is the key for web_search."
            for name in settings.withheld
        ]
        if self._problems:
            raise ConfigError("\n".join(dict.fromkeys(self._problems)))

    def _read_files(self, reader: Reader, folder: Path, pointed: WrittenProfile) -> Profile:
        env_file = pointed.env_file and folder / os.path.expanduser(pointed.env_file)
        if not pointed.hermes_config:
            self.variables = reader.dotenv(env_file) if env_file else {}
            return Profile.model_construct()
        config = folder / os.path.expanduser(pointed.hermes_config)
        config = config / "config.yaml" if config.is_dir() else config
        env_file = env_file or config.with_name(".env")
        self.variables = reader.dotenv(env_file, optional=not pointed.env_file)
        source, data = reader.yaml(config, foreign=True)
        if not isinstance(data, dict):
            raise ConfigError(f"{source}: the top level must hold keys and values, written as 'key: value'.")
        lower, lacking = hermes.from_variables(self.variables)
        self._report(env_file, lacking)
        base = overlay(Profile.model_construct(), validate(Profile, str(env_file), lower))
        upper, lacking = hermes.from_config(data, base.terminal.backend)
        self.disabled_toolsets = hermes.toolsets_switched_off(data)
        hermes.inline_blocklists(upper, partial(_read_text, reader, config.parent))
        self._report(source, lacking)
        return overlay(base, self._fill(source, upper, ""))

    def _report(self, source: object, lacking: list[str]) -> None:
        self.warnings += [f"{source}: {key} is not supported, and has no effect." for key in lacking]

    def _fill(self, source: str, data: dict[str, Any], key: str) -> WrittenProfile:
        missing: dict[str, str] = {}
        try:
            filled = substitute(data, {**os.environ, **self.variables}, missing, key)
            self.referenced += references_in(data)
        except RecursionError:
            raise ConfigError(f"{source}: a value contains itself.") from None
        profile = validate(WrittenProfile, source, filled, key)
        disabled = tuple(
            f"{key}.{'mcp_servers' if origin.kind == 'mcp' else 'plugins'}.{origin.name}.".lstrip(".")
            for origin, it in profile.sources.items()
            if not it.enabled
        )
        self._problems += _unset(
            source, {at: it for at, it in missing.items() if not at.startswith(disabled)}
        )
        return profile
