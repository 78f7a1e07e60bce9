"""Loads a worker's configuration file, its pool file and the files that they name, all at once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hermes_tasks.common.text import suggest
from hermes_tasks.config import hermes
from hermes_tasks.config.loading import ConfigReader, ConfigSource, FileStamp, file_stamp, validate
from hermes_tasks.config.profiles import ConfigFile, PoolConfig, Profile, RawProfile
from hermes_tasks.config.secrets import find_references, substitute
from hermes_tasks.config.settings import ProfileSettings, overlay
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.errors import ConfigError

PERSONAL_POOL: ConfigSource = MappingProxyType({})
"""The pool for one person's own commands. It serves every profile, and uses no sandbox by default."""


@dataclass(frozen=True)
class WorkerConfig:
    """A worker's validated configuration at one moment."""

    served: dict[str, ProfileSettings]
    others: list[str]
    """The names of the configured profiles that this pool does not serve."""
    concurrency: int
    grace_seconds: float
    eviction_seconds: float
    warnings: list[str]
    files: dict[Path, FileStamp]
    """The stamp of each file when it was read, for `has_changed`."""


def has_changed(files: Mapping[Path, FileStamp]) -> bool:
    return any(file_stamp(path) != stamp for path, stamp in files.items())


def load_worker_config(
    config: ConfigSource = None, pool: ConfigSource = None, reader: ConfigReader | None = None
) -> WorkerConfig:
    """Load and validate everything, or raise `ConfigError`. `reader` records the files even on an error."""
    reader = reader or ConfigReader()
    pool_config = _load_pool(reader, pool)
    source, data = reader.yaml(config)
    config_file = validate(ConfigFile, source, data)
    for name in pool_config.profiles or []:
        if name not in config_file.profiles:
            advice = suggest(name, config_file.profiles)
            raise ConfigError(f"The profile '{name}' is asked for, and is not configured. {advice}")
    folder = _base_folder(config)
    served, warnings = {}, []
    for name, raw in config_file.profiles.items():
        loader = _ProfileLoader(reader, source, folder, name, raw or {})
        profile = _unsandboxed_by_default(loader.profile) if pool is PERSONAL_POOL else loader.profile
        settings = ProfileSettings.resolve(
            profile, pool_config.policy, loader.variables, os.environ, loader.referenced
        )
        # Check only served profiles, because this machine need not have the secrets of the others.
        if pool_config.serves(name, settings.profile):
            loader.check(settings)
            served[name] = replace(settings, disabled_toolsets=loader.disabled_toolsets)
            warnings += loader.warnings
    served = {name: replace(settings, files=tuple(reader.files)) for name, settings in served.items()}
    others = [name for name in config_file.profiles if name not in served]
    return WorkerConfig(
        served,
        others,
        pool_config.concurrency,
        pool_config.grace_seconds,
        pool_config.eviction_seconds,
        warnings,
        reader.files,
    )


def _unsandboxed_by_default(profile: Profile) -> Profile:
    if profile.terminal.backend != "local" or profile.terminal.confine is not None:
        return profile
    return profile.model_copy(update={"terminal": profile.terminal.model_copy(update={"confine": False})})


def _load_pool(reader: ConfigReader, pool: ConfigSource) -> PoolConfig:
    if pool is None:
        return PoolConfig.model_construct()
    source, data = reader.yaml(pool, allow_no_keys=True)
    missing: dict[str, str] = {}
    pool_config = validate(PoolConfig, source, substitute(data, os.environ, missing))
    pool_config = pool_config.model_copy(
        update={"policy": _resolve_plugin_paths(pool_config.policy, _base_folder(pool))}
    )
    if missing:
        raise ConfigError("\n".join(_describe_missing(source, missing)))
    return pool_config


def _base_folder(source: ConfigSource) -> Path:
    return Path(source).expanduser().parent if isinstance(source, str | os.PathLike) else Path()


def _resolve_plugin_paths(profile: Profile, folder: Path) -> Profile:
    """Make plugins' paths absolute. A relative one starts at the folder of the file that names it."""
    moved = {
        name: it.model_copy(update={"path": os.path.abspath(folder / os.path.expanduser(it.path))})
        for name, it in profile.plugins.items()
        if it.path
    }
    return profile.model_copy(update={"plugins": profile.plugins | moved}) if moved else profile


def _describe_missing(source: str, missing: dict[str, str]) -> list[str]:
    return [f"{source}: {key} needs the variable {name}, which is not set." for key, name in missing.items()]


def _read_text(reader: ConfigReader, folder: Path, name: str) -> str:
    path = folder / os.path.expanduser(name)
    reader.track(path)
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


class _ProfileLoader:
    """Loads one profile, on top of the `hermes_config` and `env_file` that it names.

    Missing files and variables are only collected here, and `check` raises them.
    """

    def __init__(
        self, reader: ConfigReader, source: str, folder: Path, name: str, raw: dict[str, Any]
    ) -> None:
        self.variables: dict[str, str] = {}
        self.referenced: list[str] = []
        self.warnings: list[str] = []
        self.disabled_toolsets: list[str] = []
        self._source, self._key = source, f"profiles.{name}"
        self._problems: list[str] = []
        file_keys = {key: raw.get(key) for key in ("hermes_config", "env_file")}
        file_settings = self._substitute_and_validate(source, file_keys, self._key)
        try:
            base = self._read_files(reader, folder, file_settings)
        except ConfigError as error:
            base = Profile.model_construct()
            self._problems.append(str(error))
        self.profile = _resolve_plugin_paths(
            overlay(base, self._substitute_and_validate(source, raw, self._key)), folder
        )

    def check(self, settings: ProfileSettings) -> None:
        """Add warnings about the effective settings, and raise `ConfigError` for all problems found."""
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

    def _read_files(self, reader: ConfigReader, folder: Path, file_settings: RawProfile) -> Profile:
        env_file = file_settings.env_file and folder / os.path.expanduser(file_settings.env_file)
        if not file_settings.hermes_config:
            self.variables = reader.dotenv(env_file) if env_file else {}
            return Profile.model_construct()
        config = folder / os.path.expanduser(file_settings.hermes_config)
        config = config / "config.yaml" if config.is_dir() else config
        env_file = env_file or config.with_name(".env")
        self.variables = reader.dotenv(env_file, optional=not file_settings.env_file)
        source, data = reader.yaml(config, foreign=True)
        if not isinstance(data, dict):
            raise ConfigError(f"{source}: the top level must hold keys and values, written as 'key: value'.")
        from_env, unsupported = hermes.from_variables(self.variables)
        self._warn_unsupported(env_file, unsupported)
        base = overlay(Profile.model_construct(), validate(Profile, str(env_file), from_env))
        from_yaml, unsupported = hermes.from_config(data, base.terminal.backend)
        self.disabled_toolsets = hermes.disabled_toolsets(data)
        hermes.inline_blocklists(from_yaml, partial(_read_text, reader, config.parent))
        self._warn_unsupported(source, unsupported)
        return overlay(base, self._substitute_and_validate(source, from_yaml, ""))

    def _warn_unsupported(self, source: object, unsupported: list[str]) -> None:
        self.warnings += [f"{source}: {key} is not supported, and has no effect." for key in unsupported]

    def _substitute_and_validate(self, source: str, data: dict[str, Any], key: str) -> RawProfile:
        missing: dict[str, str] = {}
        try:
            filled = substitute(data, {**os.environ, **self.variables}, missing, key)
            self.referenced += find_references(data)
        except RecursionError:
            raise ConfigError(f"{source}: a value contains itself.") from None
        profile = validate(RawProfile, source, filled, key)
        disabled = tuple(
            f"{key}.{'mcp_servers' if origin.kind == 'mcp' else 'plugins'}.{origin.name}.".lstrip(".")
            for origin, it in profile.sources.items()
            if not it.enabled
        )
        self._problems += _describe_missing(
            source, {at: it for at, it in missing.items() if not at.startswith(disabled)}
        )
        return profile
