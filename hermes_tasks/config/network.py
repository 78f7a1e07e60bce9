"""The worker's proxy and CA variables, which its commands and its stdio servers need as well."""

import os
import re
from urllib.parse import unquote

_CERTIFICATES = re.compile(
    r"SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CA(INFO|PATH)|PIP_CERT"
    r"|NIX_SSL_CERT_FILE|CARGO_HTTP_CAINFO|DENO_CERT|HTTPLIB2_CA_CERTS|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
    r"|CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE|NPM_CONFIG_CAFILE|npm_config_cafile"
)
_PROXY = re.compile(r"(?i)(https?|ftp|all|no)_proxy")


def certificates() -> dict[str, str]:
    """Return the variables that name a file or a folder of CA certificates."""
    return _matching(_CERTIFICATES)


def proxies() -> dict[str, str]:
    """Return the proxy variables, except those that contain a password."""
    return {name: value for name, value in _matching(_PROXY).items() if not _has_password(value)}


def proxies_with_password() -> list[str]:
    return sorted(name for name, value in _matching(_PROXY).items() if _has_password(value))


def _matching(names: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if names.fullmatch(name)}


def _has_password(url: str) -> bool:
    """Avoid `urlsplit`, which misses a password that has a raw `/` or `#`, or that follows no scheme."""
    return ":" in unquote(re.sub(r"^\s*\w+://", "", url).rpartition("@")[0])
