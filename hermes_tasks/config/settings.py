"""A profile's effective settings: its configuration, a session's overrides, and the pool's policy on top."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from hermes_tasks.config import docker_args
from hermes_tasks.config.fields import Section
from hermes_tasks.config.fingerprint import fingerprint_inputs
from hermes_tasks.config.loading import file_stamp
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.secrets import collect_secrets
from hermes_tasks.config.security import Blocklist, ToolDecision
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.config.web import PROVIDER_KEYS
from hermes_tasks.model.result import CallFailedError

SectionT = TypeVar("SectionT", bound=Section)
_PBKDF2_ITERATIONS = 20_000


@dataclass(frozen=True)
class ProfileSettings:
    """A profile with the pool's policy applied, and the values that are derived from it."""

    profile: Profile
    variables: Mapping[str, str] = field(repr=False)
    """The environment variables that commands get in addition to their backend's."""
    managed: frozenset[str]
    """The `terminal` keys that the policy sets."""
    fingerprint: str
    """A digest of the settings that an environment is built from. If it changes, that is replaced."""
    managed_toolsets: list[str] | None = None
    """The policy's toolsets. They limit the profile's, and never add to them."""
    managed_tools: Mapping[str, ToolDecision] = field(default_factory=dict)
    """The policy's `approvals.tools`, which no pattern in the profile can override."""
    managed_variables: frozenset[str] = frozenset()
    """The names of the variables that the policy sets, which a session's `env` cannot override."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values to mask, each mapped to its name."""
    withheld: tuple[str, ...] = ()
    """The variables that are not passed to commands after all, because they hold the web search key."""
    notices: tuple[str, ...] = ()
    """Notices for the model about session overrides that were ignored."""
    disabled_toolsets: list[str] = field(default_factory=list)
    """The toolsets that Hermes Agent's configuration switches off."""
    files: tuple[Path, ...] = ()
    """Every file from which the worker's configuration was read."""

    @classmethod
    def resolve(
        cls,
        profile: Profile,
        policy: Profile,
        profile_variables: Mapping[str, str],
        worker_variables: Mapping[str, str],
        referenced: Iterable[str],
    ) -> "ProfileSettings":
        """Apply `policy` to `profile`, and work out its variables, secrets and fingerprint.

        `profile_variables` come from the profile's `env_file`, and `worker_variables` from the worker's own
        environment. `referenced` names the variables that the configuration uses as `${VAR}`.
        """
        profile = apply_policy(profile, policy)
        profile = profile.model_copy(update={"web": profile.web.with_provider_from(profile_variables)})
        terminal = profile.terminal
        is_docker = terminal.backend == "docker"
        names = list(terminal.env_passthrough)
        if is_docker:
            names += terminal.docker_forward_env
        variables = {
            name: source[name]
            for source in (worker_variables, profile_variables)
            for name in names
            if name in source
        }
        key = profile.web.api_key and profile.web.api_key.get_secret_value()
        withheld = tuple(name for name, value in variables.items() if key and value.strip() == key)
        variables = {name: value for name, value in variables.items() if name not in withheld}
        if is_docker:
            flagged = terminal.docker_extra_options.get("environment", {})
            variables = terminal.docker_env | variables | flagged | policy.terminal.docker_env
        # The worker's own variables are left out, because all workers must compute the same fingerprint.
        from_env_file = {name: profile_variables[name] for name in names if name in profile_variables}
        all_variables = {**worker_variables, **profile_variables, **variables}
        return cls(
            profile=profile,
            variables=variables,
            managed=frozenset(policy.terminal.model_fields_set),
            fingerprint=_fingerprint(terminal, from_env_file),
            managed_toolsets=policy.toolsets,
            managed_tools=policy.approvals.tools,
            managed_variables=frozenset(_managed_variables(policy.terminal, is_docker) & variables.keys()),
            secrets=collect_secrets(profile, all_variables, [*profile_variables, *variables, *referenced]),
            withheld=withheld,
        )

    def with_overrides(self, cwd: str | None, image: str | None) -> "ProfileSettings":
        """Return these settings with a session's own `cwd` and `image`, which extend the fingerprint."""
        terminal = self.profile.terminal
        changes, notices = {}, []
        for name, key, value in (("cwd", "cwd", cwd), ("image", terminal.image_key, image)):
            if value is None:
                continue
            if name not in terminal.session_overrides:
                message = f"The profile does not let a session choose its {name}, so nothing was run."
                raise CallFailedError("backend_unavailable", message, started=False)
            if key is None or key in self.managed:
                cause = "the pool's policy sets it" if key else f"the {terminal.backend} backend has none"
                notices.append(f"The session's {name} is ignored, because {cause}.")
            elif value != getattr(terminal, key):
                changes[key] = value
        covered = self._covered_files(changes.get("cwd", terminal.cwd))
        if not (changes or notices or covered):
            return self
        suffix = ""
        if changes or covered:
            suffix = hashlib.sha256(json.dumps([changes, covered]).encode()).hexdigest()[:16]
        return replace(
            self,
            profile=self.profile.model_copy(update={"terminal": terminal.model_copy(update=changes)}),
            fingerprint=self.fingerprint + suffix,
            notices=tuple(notices),
        )

    def _covered_files(self, cwd: str | None) -> list[int]:
        """Return the inodes of the configuration files that a sandbox hides inside its folders.

        An editor that saves by replacing a file also removes the mount that hid it. The new inode changes the
        fingerprint, so the sandbox is replaced.
        """
        terminal = self.profile.terminal
        shown = [*filter(None, [cwd]), *terminal.confine_paths] if terminal.is_sandboxed else []
        folders = [Path(folder).expanduser().resolve() for folder in shown]
        inside = (file for file in self.files if any(file.resolve().is_relative_to(it) for it in folders))
        return [stamp[0] for stamp in map(file_stamp, inside) if stamp]


def overlay(base: SectionT, top: Section) -> SectionT:
    """Return `base` with whatever `top` sets. Sections and maps merge key by key, and lists are replaced."""
    changes = {}
    for name in top.model_fields_set & type(base).model_fields.keys():
        old, new = getattr(base, name), getattr(top, name)
        if isinstance(new, Section):
            new = overlay(old, new)
        changes[name] = old | new if isinstance(new, dict) else new
    return base.model_copy(update=changes)


def apply_policy(profile: Profile, policy: Profile) -> Profile:
    """Return `profile` overridden by a pool's policy. Its `toolsets` stay: see `managed_toolsets`."""
    managed = policy.terminal.model_fields_set
    # A profile must not change a managed setting through an equivalent Docker flag or key either.
    barred = {flag for key, flag in docker_args.FLAG_FOR_KEY.items() if key in managed}
    if not (policy.terminal.docker_user or policy.terminal.docker_run_as_host_user):
        barred.discard("--user")  # otherwise root would replace the profile's own user
    flags = docker_args.parse_flags(profile.terminal.docker_extra_args)
    changes: dict[str, object] = {
        "docker_extra_args": [f"{flag}={value}" for flag, value in flags if flag not in barred]
    }
    if "--user" in barred:
        changes |= {"docker_user": None, "docker_run_as_host_user": False}
    if "--volume" in barred:
        changes["docker_mount_cwd_to_workspace"] = False
    terminal = profile.terminal.model_copy(update=changes)
    restricted = _clear_managed_web_settings(profile, policy).model_copy(update={"terminal": terminal})
    merged = overlay(restricted, policy)
    return merged.model_copy(update={"toolsets": profile.toolsets})


def _managed_variables(policy: Terminal, is_docker: bool) -> set[str]:
    flagged = policy.docker_extra_options.get("environment", {})
    for_docker = [*policy.docker_forward_env, *policy.docker_env, *flagged] if is_docker else []
    return {*policy.env_passthrough, *for_docker}


def _clear_managed_web_settings(profile: Profile, policy: Profile) -> Profile:
    """Drop the profile's web settings where the policy has its own.

    Otherwise a profile could send the policy's key to its own address, or switch the policy's blocklist off.
    """
    web, security = profile.web, profile.security
    if policy.web.provider or policy.web.api_key:
        web = web.model_copy(update=dict.fromkeys(PROVIDER_KEYS))
    if policy.security.website_blocklist.domains:
        security = security.model_copy(update={"website_blocklist": Blocklist()})
    return profile.model_copy(update={"web": web, "security": security})


def _fingerprint(terminal: Terminal, variables: dict[str, str]) -> str:
    text = json.dumps([fingerprint_inputs(terminal), variables], sort_keys=True, default=str)
    # Use a slow hash, because the result is stored in Redis and a password may be among the inputs.
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"hermes-tasks", _PBKDF2_ITERATIONS).hex()[:16]
