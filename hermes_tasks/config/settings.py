"""A profile's effective settings: its configuration, then a session's overrides, then the pool's policy."""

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
    profile: Profile
    variables: Mapping[str, str] = field(repr=False)
    """What commands are given by name, beyond what their backend gives them."""
    managed: frozenset[str]
    """The `terminal` keys that the policy sets."""
    fingerprint: str
    """Of all that shapes an environment. Another fingerprint means another environment."""
    managed_toolsets: list[str] | None = None
    """The policy's, which are a ceiling and never a grant."""
    managed_tools: Mapping[str, ToolDecision] = field(default_factory=dict)
    """The policy's `approvals.tools`, which no pattern of the profile's can outdo."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values to mask, each with its name."""
    withheld: tuple[str, ...] = ()
    """The variables that commands were to be given, and that hold the search provider's key."""
    notices: tuple[str, ...] = ()
    disabled_toolsets: list[str] = field(default_factory=list)
    """Those that are off in Hermes Agent's configuration."""
    files: tuple[Path, ...] = ()
    """All that the worker's configuration was read from."""

    @classmethod
    def resolve(
        cls,
        profile: Profile,
        policy: Profile,
        profile_variables: Mapping[str, str],
        worker_variables: Mapping[str, str],
        referenced: Iterable[str],
    ) -> "ProfileSettings":
        """`profile_variables` come from the profile file and `worker_variables` from the worker.
        `referenced` are those that the configuration names.
        """
        profile = apply_policy(profile, policy)
        profile = profile.model_copy(update={"web": profile.web.with_provider_from(profile_variables)})
        terminal = profile.terminal
        is_docker = terminal.backend == "docker"
        names = [*terminal.env_passthrough, *terminal.docker_forward_env * is_docker]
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
        return cls(
            profile,
            variables,
            frozenset(policy.terminal.model_fields_set),
            # Not the worker's variables: they differ between workers that must agree on it.
            _fingerprint(
                terminal, {name: profile_variables[name] for name in names if name in profile_variables}
            ),
            policy.toolsets,
            policy.approvals.tools,
            collect_secrets(
                profile,
                {**worker_variables, **profile_variables, **variables},
                [*profile_variables, *variables, *referenced],
            ),
            withheld,
        )

    def with_overrides(self, cwd: str | None, image: str | None) -> "ProfileSettings":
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
        chosen = (
            hashlib.sha256(json.dumps([changes, covered]).encode()).hexdigest()[:16]
            if changes or covered
            else ""
        )
        return replace(
            self,
            profile=self.profile.model_copy(update={"terminal": terminal.model_copy(update=changes)}),
            fingerprint=self.fingerprint + chosen,
            notices=tuple(notices),
        )

    def _covered_files(self, cwd: str | None) -> list[int]:
        """The inodes of those that a sandbox covers. Saving one anew uncovers it, and needs a new sandbox."""
        terminal = self.profile.terminal
        shown = [*filter(None, [cwd]), *terminal.confine_paths] if terminal.is_sandboxed else []
        folders = [Path(folder).expanduser().resolve() for folder in shown]
        inside = (file for file in self.files if any(file.resolve().is_relative_to(it) for it in folders))
        return [stamp[0] for stamp in map(file_stamp, inside) if stamp]


def overlay(base: SectionT, top: Section) -> SectionT:
    """`base`, with whatever `top` sets. Sections and maps merge key by key; lists are replaced."""
    changes = {}
    for name in top.model_fields_set & type(base).model_fields.keys():
        old, new = getattr(base, name), getattr(top, name)
        if isinstance(new, Section):
            new = overlay(old, new)
        changes[name] = old | new if isinstance(new, dict) else new
    return base.model_copy(update=changes)


def apply_policy(profile: Profile, policy: Profile) -> Profile:
    managed = policy.terminal.model_fields_set
    # Nor may a profile reach a managed setting by another of its names.
    barred = {flag for key, flag in docker_args.FLAG_FOR_KEY.items() if key in managed}
    if not (policy.terminal.docker_user or policy.terminal.docker_run_as_host_user):
        barred.discard("--user")  # or a profile's own user would give way to root
    flags = docker_args.parse_flags(profile.terminal.docker_extra_args)
    terminal = profile.terminal.model_copy(
        update={
            "docker_extra_args": [f"{flag}={value}" for flag, value in flags if flag not in barred],
            **({"docker_user": None, "docker_run_as_host_user": False} if "--user" in barred else {}),
            **({"docker_mount_cwd_to_workspace": False} if "--volume" in barred else {}),
        }
    )
    merged = overlay(
        _clear_managed_web_settings(profile, policy).model_copy(update={"terminal": terminal}), policy
    )
    return merged.model_copy(update={"toolsets": profile.toolsets})


def _clear_managed_web_settings(profile: Profile, policy: Profile) -> Profile:
    """Or a profile could send the policy's key to an address of its own, or switch its blocklist off."""
    web, security = profile.web, profile.security
    if policy.web.provider or policy.web.api_key:
        web = web.model_copy(update=dict.fromkeys(PROVIDER_KEYS))
    if policy.security.website_blocklist.domains:
        security = security.model_copy(update={"website_blocklist": Blocklist()})
    return profile.model_copy(update={"web": web, "security": security})


def _fingerprint(terminal: Terminal, variables: dict[str, str]) -> str:
    text = json.dumps([fingerprint_inputs(terminal), variables], sort_keys=True, default=str)
    # Stretched, because it goes to Redis and a password may be among its inputs.
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"hermes-tasks", _PBKDF2_ITERATIONS).hex()[:16]
