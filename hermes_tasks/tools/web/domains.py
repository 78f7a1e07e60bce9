"""Checks URLs against a profile's allowlist and blocklist of domains."""

import re
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address

import httpx

from hermes_tasks.config.security import Security
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.web.addresses import unwrap_ipv4

_HOST = re.compile(rb"[\w.:-]{1,254}")


def parse(text: str) -> httpx.URL:
    """Parse an http or https URL, or raise `CallFailedError`."""
    try:
        url = httpx.URL(text.strip())
        is_valid = bool(url.host and _HOST.fullmatch(url.raw_host)) and 0 < (url.port or 80) < 2**16
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not (is_valid and url.scheme in ("http", "https")):
        raise CallFailedError("tool_failed", "This is not a valid URL that starts with http:// or https://.")
    return url


def check(url: httpx.URL, security: Security) -> None:
    """Raise `CallFailedError` if the lists block the URL's host."""
    host = _canonical(url.raw_host.decode())
    blocklist, allowlist = security.website_blocklist, security.website_allowlist
    # Blocking www.example.com is meant to block example.com too.
    if blocklist.enabled and any(_covers(it.removeprefix("www."), host) for it in blocklist.domains):
        raise CallFailedError("blocked", f"{host} is blocked by the operator's list of domains.")
    if allowlist is not None and not any(_covers(it, host) for it in allowlist):
        raise CallFailedError(
            "blocked", f"{host} is blocked, since the operator allows only certain domains."
        )


def _canonical(host: str) -> str:
    """Normalise a host. Resolvers treat 2130706433, 0x7f.1 and 127.1 alike, so the lists must too."""
    host = host.lower().rstrip(".")
    with suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))
    with suppress(ValueError):
        return str(unwrap_ipv4(ip_address(host)))
    return host


def _covers(rule: str, host: str) -> bool:
    return fnmatchcase(host, rule) if "*" in rule else host == rule or host.endswith(f".{rule}")
