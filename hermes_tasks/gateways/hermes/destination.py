"""Where the calls of the current Hermes profile go. One gateway can serve several profiles at once."""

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
    process = dict(os.environ)
    if get_hermes_home().resolve() != get_process_hermes_home().resolve():
        # That is the choice of the profile that launched the gateway, and may grant more than this one has.
        process.pop(PROFILE_VARIABLE, None)
    variables = {**process, **load_env(), **load_managed_env()}
    if not (url := variables.get(URL_VARIABLE, "").strip()):
        raise ConfigError(f"No broker is set. Put {URL_VARIABLE} in {get_hermes_home() / '.env'}.")
    # Hermes says "custom" for a home that it cannot name.
    same_name = "default" if hermes_profile == "custom" else hermes_profile
    return Destination(
        url,
        variables.get("HERMES_TASKS_NAMESPACE") or DEFAULT_NAMESPACE,
        variables.get(PROFILE_VARIABLE) or same_name,
    )
