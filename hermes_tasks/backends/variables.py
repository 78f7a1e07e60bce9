"""Decides which of the worker's environment variables a command gets by default."""

import os
import re

from hermes_tasks.config.network import certificates, proxies
from hermes_tasks.config.terminal import Terminal

# The guest drops each variable from a login profile whose NAME=value matches one of these two patterns.
# If the value is a path, only the name is matched.
WORKER_SETTINGS = r"HERMES_TASKS_|CELERY_"
WORKER_SECRETS = (
    rf"(?is){WORKER_SETTINGS}"
    r"|\w*(KEY|TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|COOKIE|WEBHOOK|_PWD?|(\b|_)(PASS|AUTH|PAT|DSN))"
    r"\d*(_\w*)?=."
    r"|\w+=((rediss?|redis\+socket|sentinel)://|(?<=proxy=)[^\s/:@]*:(?!//)\S*@)"
    r"|\w+=.*(://[^\s/:@]*:[^\s@]{0,256}@|(passw(or)?d|pwd|secret|token|key)[\\\"']*[=:]|bearer )"
    # A long run of letters and digits is a token, whatever its name.
    r"|\w+=.*(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}"
)

_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TZ|TMPDIR|LANG|LANGUAGE|LC_[A-Z]+|XDG_[A-Z]+_(HOME|DIRS?)"
)
_LOOPBACK_URL = re.compile(r"(?i)(\w+://)?([^@]*@)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])([:/]|$)")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def scrubbed() -> dict[str, str]:
    """Return the variables for a command on the worker's machine: a short allowlist, CAs and proxies."""
    allowed = {name: value for name, value in os.environ.items() if _ALLOWED.fullmatch(name)}
    return {"PATH": os.defpath} | allowed | certificates() | proxies()


def for_container(terminal: Terminal) -> dict[str, str]:
    """Return the proxy variables that work in a local container. Remote backends get none."""
    if terminal.backend not in ("docker", "singularity") or not terminal.has_network:
        return {}
    given = proxies()
    if terminal.backend == "singularity" or terminal.docker_extra_options.get("network_mode") == "host":
        return given
    # A container cannot reach a proxy on the worker's loopback, and no proxy can reach the container's.
    usable = {
        name: it for name, it in given.items() if name.lower() != "no_proxy" and not _LOOPBACK_URL.match(it)
    }
    if not any(usable.values()):
        return {}
    listed = given.get("no_proxy") or given.get("NO_PROXY") or ""
    hosts = dict.fromkeys([*filter(None, map(str.strip, listed.split(","))), *_LOOPBACK_HOSTS])
    return usable | dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in hosts else ",".join(hosts))
