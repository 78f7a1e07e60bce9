"""The bearer tokens of the HTTP transport."""

import hashlib
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from hermes_tasks.config.fields import AsList, Name, Section
from hermes_tasks.config.loading import ConfigReader, validate
from hermes_tasks.model.errors import ConfigError

MIN_TOKEN_CHARS = 16


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _validate_token(token: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9._~+/=-]{{{MIN_TOKEN_CHARS},}}", token := token.strip()):
        raise ValueError(
            f"it needs at least {MIN_TOKEN_CHARS} characters, all of them letters, digits or ._~+/=- "
            "(`openssl rand -hex 32` makes one)"
        )
    return token


class TokenBinding(Section):
    """A token, and the profile and toolsets of its session."""

    token: Annotated[str, AfterValidator(_validate_token), Field(repr=False)]
    profile: Name | None = None
    toolsets: Annotated[list[str] | None, AsList] = None


class _TokenFile(Section):
    tokens: Annotated[dict[Name, TokenBinding], Field(min_length=1)]


def read_token_file(path: str) -> dict[str, TokenBinding]:
    """Return the file's tokens by name. Raise `ConfigError` if the file is invalid or repeats a token."""
    bindings = validate(_TokenFile, *ConfigReader().yaml(path)).tokens
    names: dict[str, str] = {}
    for name, binding in bindings.items():
        if (first := names.setdefault(binding.token, name)) != name:
            raise ConfigError(f"{path}: '{first}' and '{name}' have the same token.")
    return bindings
