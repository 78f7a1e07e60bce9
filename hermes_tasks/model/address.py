"""Where a deployment is: a Redis server, and a namespace in it."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from hermes_tasks.model.errors import ConfigError

DEFAULT_NAMESPACE = "hermes"
NAME_PATTERN = r"[A-Za-z0-9_-]{1,64}"
"""Of a namespace or a profile. Both go into keys and paths."""
URL_VARIABLE = "HERMES_TASKS_BROKER_URL"
_SCHEMES = {
    "redis": "redis",
    "valkey": "redis",
    "rediss": "rediss",
    "valkeys": "rediss",
    "unix": "unix",
    "redis+socket": "unix",
    "redis+unix": "unix",
    "valkey+unix": "unix",
}
_EXAMPLES = "redis://host:6379/0, rediss://host:6379/0 or unix:///path/to/redis.sock"


@dataclass(frozen=True)
class BrokerAddress:
    url: str = field(repr=False)
    """In redis-py's spelling, and with the password."""
    namespace: str

    @classmethod
    def parse(cls, url: str | None, namespace: str) -> "BrokerAddress":
        url = (url or os.environ.get(URL_VARIABLE, "")).strip()
        if not url:
            raise ConfigError(f"No broker is set. Give its URL, or set {URL_VARIABLE}.")
        if not re.fullmatch(NAME_PATTERN, namespace):
            raise ConfigError(f"The namespace {namespace!r} must be 1 to 64 letters, digits, '_' or '-'.")
        given, separator, rest = url.partition("://")
        scheme = _SCHEMES.get(given.lower())
        if scheme is None or not separator:
            raise ConfigError(f"The broker's URL must look like {_EXAMPLES}.")
        # Celery's spellings of a database and of a certificate check.
        rest = re.sub(r"(?<=[?&])virtual_host=", "db=", rest)
        rest = re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda found: found[1].lower(), rest)
        try:
            parts = urlsplit(f"{scheme}://{rest}")
            _ = parts.port
        except ValueError:
            raise ConfigError(
                "The broker's URL has a bad host or port. Percent-encode its password."
            ) from None
        if scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
            raise ConfigError("The broker's URL must end in a database number. Percent-encode its password.")
        return cls(parts.geturl() if parts.netloc else f"{scheme}://{rest}", namespace)

    @property
    def socket_path(self) -> str | None:
        return unquote(urlsplit(self.url).path) if self.url.startswith("unix:") else None

    def appears_in(self, text: str) -> bool:
        """Whichever way its scheme is spelled."""
        return f"://{self.url.partition('://')[2]}" in text

    def __str__(self) -> str:
        """The address without credentials."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
