"""Chooses the broker and the fleet profile for a Hermes profile. One Hermes process can serve several."""

import os
from typing import NamedTuple

from hermes_cli.config import load_env
from hermes_cli.managed_scope import load_managed_env
from hermes_constants import get_hermes_home, get_process_hermes_home

from hermes_tasks.model.address import DEFAULT_NAMESPACE, URL_VARIABLE
from hermes_tasks.model.errors import ConfigError

PROFILE_VARIABLE = "HERMES_TASKS_PROFILE"


class Destination(NamedTuple):
    url: str
    namespace: str
    profile: str


def get_destination(hermes_profile: str) -> Destination:
    """Read the destination from the environment and from the current Hermes profile's `.env` files."""
    process = dict(os.environ)
    if get_hermes_home().resolve() != get_process_hermes_home().resolve():
        # This variable belongs to the Hermes profile that launched the process. It may name a fleet profile
        # with more rights than the current Hermes profile should have.
        process.pop(PROFILE_VARIABLE, None)
    variables = {**process, **load_env(), **load_managed_env()}
    if not (url := variables.get(URL_VARIABLE, "").strip()):
        raise ConfigError(f"No broker is set. Put {URL_VARIABLE} in {get_hermes_home() / '.env'}.")
    # Hermes reports the profile "custom" for a home folder that has no profile name.
    same_name = "default" if hermes_profile == "custom" else hermes_profile
    return Destination(
        url,
        variables.get("HERMES_TASKS_NAMESPACE") or DEFAULT_NAMESPACE,
        variables.get(PROFILE_VARIABLE) or same_name,
    )
