"""Substitutes `${VAR}` in a configuration, and decides which of a profile's values are secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hermes_tasks.config.profiles import Profile
from hermes_tasks.masking.placeholders import is_dummy_word, looks_random

_REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_PASSWORD_WORD = r"PASSW(OR)?D|PASSPHRASE|(^|_)PASS|_PWD"
_SECRET_WORD = rf"{_PASSWORD_WORD}|KEY|TOKEN|SECRET|CREDENTIALS?|(^|_)(AUTH|PAT)"
_SECRET_NAME = re.compile(rf"(?i)({_SECRET_WORD})(_(BASE|VALUE)|_?\d+)?$")
_NAME_WITH_SUFFIX = re.compile(
    rf"(?i)({_PASSWORD_WORD}|\w(TOKEN|SECRET)|(API|ACCESS|PRIVATE|SECRET)_?KEY)\d*_"
)
_MAY_BE_SECRET_NAME = re.compile(rf"(?i)({_SECRET_WORD}|WEBHOOK|COOKIE|DSN|BEARER|SALT|_PW)S?\d*(_|$)")
_NOT_SECRET_NAME = re.compile(
    r"(?i)_(ID|NAME|USER|FILE|PATH|DIR|ARN|ENCODING|HASHER|ALGORITHM)$|PUBLIC|PUBLISHABLE"
)
_SETTING_NAME = re.compile(
    r"(?i)(^|_)(MIN|MAX|LENGTH|SIZE|LIMIT|COUNT|BUDGET|POLICY|SCHEME|METHOD|MODE|TYPE|BACKEND"
    r"|PROVIDER|STORE|RESET|TIMEOUT|TTL|LIFETIME|EXPIR[A-Z]+|REQUIRED|ENABLED|FIELD|HEADER|PREFIX|PROMPT|COMMAND"
    r"|CMD|ENV|VAR|UR[IL]|ENDPOINT|HOST|REGION|ISSUER|AUDIENCE|SCOPES?|VERSION|THROUGH)(_|$)"
)
# Base64 can start with a slash too. Unlike a path's names, it has capitals in the middle of words.
_PATH = re.compile(r"~|/(?!(?=[A-Za-z0-9+/]{20,}={0,2}$)(.*?[a-z0-9][A-Z]){3})")


def substitute(data: Any, variables: Mapping[str, str], missing: dict[str, str], key: str = "") -> Any:
    """Replace each `${VAR}` in parsed data, so that no variable can change the structure. `$${` gives `${`.

    A key that needs an unset variable is left out, and its dotted path is added to `missing`.
    """
    if isinstance(data, Mapping):
        keys = {name: f"{key}.{name}".lstrip(".") for name in data}
        filled = {name: substitute(item, variables, missing, keys[name]) for name, item in data.items()}
        return {name: item for name, item in filled.items() if keys[name] not in missing}
    if isinstance(data, list):
        return [substitute(item, variables, missing, key) for item in data]
    if not isinstance(data, str):
        return data

    def value(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if found[2] not in variables:
            missing[key] = found[2]
        return variables.get(found[2], "")

    return _REFERENCE.sub(value, data)


def find_references(data: Any) -> Iterator[str]:
    """Yield the name of each variable that `data` refers to."""
    if isinstance(data, str):
        yield from (name for escaped, name in _REFERENCE.findall(data) if not escaped)
    elif isinstance(data, Mapping | list):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from find_references(item)


def collect_secrets(profile: Profile, variables: Mapping[str, str], used: Iterable[str]) -> dict[str, str]:
    """Return the secret values of the profile's settings and variables, each mapped to its name."""
    keys = {
        "sudo_password": profile.terminal.sudo_password,
        "api_key": profile.auxiliary.approval.api_key,
        "web_api_key": profile.web.api_key,
    }
    own = {value.get_secret_value(): name for name, value in keys.items() if value}
    return own | dict(_source_secrets(profile)) | find_secret_variables(profile, variables, used)


def find_secret_variables(
    profile: Profile, variables: Mapping[str, str], used: Iterable[str]
) -> dict[str, str]:
    """Return the secret values among `variables`, each mapped to its name.

    A variable is a secret if `security.secret_variables` lists it, or if it is in `used` and looks like one.
    """
    names = [it for it in used if _is_secret(it, variables.get(it, ""))]
    return {variables[it]: it for it in (*names, *profile.security.secret_variables) if it in variables}


def _source_secrets(profile: Profile) -> Iterator[tuple[str, str]]:
    for source in profile.sources.values():
        yield from ((value, name) for name, value in source.env.items() if _is_secret(name, value))
    for server in profile.mcp_servers.values():
        for name, value in server.headers.items():
            is_credential = name.lower().endswith(("authorization", "cookie"))
            if is_credential or _is_secret(name.replace("-", "_"), value):
                yield value.rpartition(" ")[2], name  # without a word such as Bearer


def _is_secret(name: str, value: str) -> bool:
    # A variable named like a secret often holds only a file's path, or a common word such as "postgres".
    if _PATH.match(value) or is_dummy_word(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    if _NOT_SECRET_NAME.search(name):
        return False
    if _NAME_WITH_SUFFIX.search(name) and not _SETTING_NAME.search(name):
        return True
    # Only the value can tell a secret such as TOKEN_WORK from a setting such as TOKEN_ISSUER.
    return bool(_MAY_BE_SECRET_NAME.search(name)) and looks_random(value)
