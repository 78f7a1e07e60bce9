"""The default folders of the embedded stacks that `run`, `call` and `mcp` start."""

import fcntl
import os

from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.model.errors import ConfigError


def get_default_cwd(config: str | None, profile: str) -> str | None:
    """Return the `cwd` that makes a session work in this process's folder, or None if the profile forbids it.

    The path is relative because an embedded worker starts in the same folder as this process.
    """
    served = load_worker_config(config).served.get(profile)
    if served is None:
        return None
    terminal = served.profile.terminal
    if terminal.backend == "local" and not terminal.cwd and "cwd" in terminal.session_overrides:
        return "."
    return None


def lock_mcp_state_folder() -> str:
    """Lock the default state folder of `mcp --http` until this process ends, and return its path.

    It is separate from the folder of `worker` and `up`. Their sweep would remove this broker's environments,
    because their own broker has no record of them.
    """
    folder = StateFolder.open(StateFolder.open(None).path / "mcp").path
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(
            f"Another `mcp --http` keeps its files in {folder}. Stop it, or give this one a --state-dir."
        ) from None
    return str(folder)
