"""Applies a profile's settings to the variables that a gateway has given a session with `env`."""

import json
from dataclasses import dataclass, field

from hermes_tasks.config.secrets import find_secret_variables
from hermes_tasks.config.settings import ProfileSettings
from hermes_tasks.model.result import CallFailedError


@dataclass(frozen=True)
class SessionEnv:
    """The variables that a session's commands get on top of the profile's."""

    variables: dict[str, str] = field(repr=False)
    secrets: dict[str, str] = field(repr=False)
    """The values to mask, each mapped to its name."""
    notices: tuple[str, ...]
    """Notices for the model about variables that were ignored."""


def resolve_session_env(settings: ProfileSettings, env_json: str) -> SessionEnv:
    """Return what applies of a session's stored `env`. Raise `CallFailedError` if the profile forbids it."""
    given: dict[str, str] = json.loads(env_json)
    if given and "env" not in settings.profile.terminal.session_overrides:
        message = "The profile does not let a session choose its env, so nothing was run."
        raise CallFailedError("backend_unavailable", message, started=False)
    ignored = sorted(given.keys() & settings.managed_variables)
    return SessionEnv(
        {name: value for name, value in given.items() if name not in ignored},
        find_secret_variables(settings.profile, given, given),
        tuple(f"The session's {name} is ignored, because the pool's policy sets it." for name in ignored),
    )
