"""The address of a fleet: a Redis server and a namespace in it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from hermes_tasks.model.errors import ConfigError

DEFAULT_NAMESPACE = "hermes"
NAME_PATTERN = r"[A-Za-z0-9_-]{1,64}"
"""The valid names of namespaces and profiles. Both appear in Redis keys and in file paths."""
URL_VARIABLE = "HERMES_TASKS_BROKER_URL"
CONNECT_TIMEOUT = 2
SENTINEL_PORT = 26379
SENTINEL_TIMEOUT = 1
_SCHEMES = {
    "redis": "redis",
    "valkey": "redis",
    "rediss": "rediss",
    "valkeys": "rediss",
    "unix": "unix",
    "redis+socket": "unix",
    "redis+unix": "unix",
    "valkey+unix": "unix",
    "sentinel": "redis+sentinel",
    "redis+sentinel": "redis+sentinel",
    "rediss+sentinel": "rediss+sentinel",
}
_EXAMPLES = "redis://host:6379/0, rediss://host:6379/0 or unix:///path/to/redis.sock"
_SENTINEL_EXAMPLE = "redis+sentinel://user:password@host1:26379,host2:26379/MASTER/0"
_SENTINEL_URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@;]+)"
    r"/(?P<master>[\w.-]+)(?:/(?P<database>\d+))?/?(?:\?(?P<query>[^#]*))?"
)
_SENTINEL_LOGIN = ("sentinel_username", "sentinel_password")


@dataclass(frozen=True)
class Sentinels:
    """The Redis Sentinel servers that a `redis+sentinel://` URL names."""

    hosts: list[tuple[str, int]]
    master: str
    is_tls: bool
    login: dict[str, str] = field(repr=False)

    def options(self, server_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the redis-py options for the Sentinels: the servers' TLS settings, and their own login."""
        tls = {name: value for name, value in server_options.items() if name.startswith("ssl_")}
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), SENTINEL_TIMEOUT)
        return {**self.login, **timeouts, **tls, "ssl": self.is_tls, "protocol": 2}


@dataclass(frozen=True)
class BrokerAddress:
    """A broker URL and a namespace. `str()` of an address omits the credentials."""

    url: str = field(repr=False)
    """The full URL, with the password. Unless it is a Sentinel URL, redis-py accepts it as it is."""
    namespace: str

    @classmethod
    def parse(cls, url: str | None, namespace: str) -> "BrokerAddress":
        """Validate and normalize a URL, which defaults to `HERMES_TASKS_BROKER_URL`."""
        url = (url or os.environ.get(URL_VARIABLE, "")).strip()
        if not url:
            raise ConfigError(f"No broker is set. Give its URL, or set {URL_VARIABLE}.")
        if not re.fullmatch(NAME_PATTERN, namespace):
            raise ConfigError(f"The namespace {namespace!r} must be 1 to 64 letters, digits, '_' or '-'.")
        given, separator, rest = url.partition("://")
        scheme = _SCHEMES.get(given.lower())
        if scheme is None or not separator:
            raise ConfigError(f"The broker's URL must look like {_EXAMPLES}.")
        # Accept Celery's spellings of the database number and of the certificate check.
        rest = re.sub(r"(?<=[?&])virtual_host=", "db=", rest)
        rest = re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda found: found[1].lower(), rest)
        address = cls(f"{scheme}://{rest}", namespace)
        address._check()
        return address

    @property
    def sentinels(self) -> Sentinels | None:
        if not (parts := _SENTINEL_URL.fullmatch(self.url)):
            return None
        hosts = [urlsplit(f"//{host.strip()}") for host in parts["hosts"].split(",") if host.strip()]
        query = dict(parse_qsl(parts["query"] or ""))
        return Sentinels(
            hosts=[(host.hostname or "", host.port or SENTINEL_PORT) for host in hosts],
            master=parts["master"],
            is_tls=parts["scheme"] == "rediss",
            login={name.removeprefix("sentinel_"): query[name] for name in _SENTINEL_LOGIN if name in query},
        )

    @property
    def server_url(self) -> str:
        """The URL to pass to redis-py. With Sentinel it has no host, since the Sentinels supply one."""
        if not (parts := _SENTINEL_URL.fullmatch(self.url)):
            return self.url
        query = [option for option in parse_qsl(parts["query"] or "") if option[0] not in _SENTINEL_LOGIN]
        return f"{parts['scheme']}://{parts['login'] or ''}/{parts['database'] or 0}?{urlencode(query)}"

    @property
    def socket_path(self) -> str | None:
        return unquote(urlsplit(self.url).path) if self.url.startswith("unix:") else None

    @property
    def passwords(self) -> list[str]:
        """Every password in the URL, so that logs and results can mask them."""
        parts = urlsplit(self.server_url)
        named = [value for name, value in parse_qsl(self.url.partition("?")[2]) if name.endswith("password")]
        return [*named, *([unquote(parts.password)] if parts.password else [])]

    def without_login(self) -> "BrokerAddress":
        """Return the same address without the username and password."""
        base, _, query = re.sub(r"(?<=://)[^/?#]*@", "", self.url, count=1).partition("?")
        options = [it for it in parse_qsl(query) if it[0] not in ("username", "password")]
        return BrokerAddress(f"{base}?{urlencode(options)}".removesuffix("?"), self.namespace)

    def appears_in(self, text: str) -> bool:
        """Return whether `text` contains this URL, with any spelling of the scheme."""
        return f"://{self.url.partition('://')[2]}" in text

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", self.url)

    def _check(self) -> None:
        try:
            sentinels = self.sentinels
            if self.url.partition(":")[0].endswith("sentinel") and not (sentinels and sentinels.hosts):
                raise ConfigError(
                    f"The broker's URL must look like {_SENTINEL_EXAMPLE}. Percent-encode its password."
                )
            parts = urlsplit(self.server_url)
            _ = parts.port
        except ValueError:
            raise ConfigError(
                "The broker's URL has a bad host or port. Percent-encode its password."
            ) from None
        if parts.scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
            raise ConfigError("The broker's URL must end in a database number. Percent-encode its password.")
