"""A profile's `approvals`, `security` and `auxiliary` sections."""

import re
import unicodedata
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from hermes_tasks.config.fields import (
    DAY,
    AsList,
    AsNumber,
    AsWord,
    Name,
    Seconds,
    Section,
    Variable,
    default_section,
    normalize_word,
)


def _parse_mode(value: object) -> object:
    return "off" if normalize_word(value) in (False, "false", "no") else normalize_word(value)


def _compile_pattern(value: object) -> object:
    try:
        return re.compile(value) if isinstance(value, str) else value
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


def _one_or_more(value: object) -> object:
    """Wrap a single string in a list. It is not split at commas, which a command may contain."""
    return [value] if isinstance(value, str) else value


def _limit_wait(seconds: float) -> float:
    if seconds > 7 * DAY:  # `UNFINISHED_TTL` in store/lua/lib/keys.lua must be longer
        raise ValueError(f"a call can wait for approval for at most seven days, which is {7 * DAY} seconds")
    return seconds


def _validate_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url):
        raise ValueError("it must start with http:// or https://")
    return url.rstrip("/")


def _normalize_domain(given: str) -> str:
    """Return a domain as it appears in a request, without a scheme, a port or a path."""
    text = unicodedata.normalize("NFKC", given).strip().lower()
    with suppress(ValueError):
        return str(ip_address(text.strip("[]")))
    host = urlsplit(text if "://" in text else f"//{text}").hostname or ""
    labels = host.strip(".").split(".")
    host = ".".join(it if it.isascii() else f"xn--{it.encode('punycode').decode()}" for it in labels)
    if not re.fullmatch(r"[\w*.:-]+", host):
        raise ValueError("it must be a domain, such as example.com or *.example.com")
    return host


WebAddress = Annotated[str, AfterValidator(_validate_url)]
Domains = Annotated[list[Annotated[str, AfterValidator(_normalize_domain)]], AsList]
Pattern = Annotated[re.Pattern[str], BeforeValidator(_compile_pattern)]
AsOneOrMore = BeforeValidator(_one_or_more)
Commands = Annotated[list[Annotated[str, AfterValidator(str.strip)]], AsOneOrMore]
ToolDecision = Literal["allow", "ask", "propose", "deny"]


class CommandRule(Section):
    """A rule of the command guard. `policy/commands/rules.yaml` explains the keys."""

    decision: Annotated[Literal["ask", "block"], AsWord] = "ask"
    reason: str
    programs: Pattern | None = None
    flags: Annotated[list[Pattern], AsOneOrMore] = []
    unless: Pattern | None = None
    operands: Pattern | None = None
    arguments: Pattern | None = None
    path: Pattern | None = None
    statement: Pattern | None = None


class OperatorRule(CommandRule):
    """A rule in `approvals.rules`."""

    reason: str = "A rule of the operator's covers it."
    programs: Pattern


class Approvals(Section):
    mode: Annotated[Literal["manual", "smart", "off"], BeforeValidator(_parse_mode)] = "manual"
    timeout: Annotated[float, AsNumber, Field(gt=0), AfterValidator(_limit_wait)] = 60
    deny: Commands = []
    rules: dict[Name, OperatorRule] = {}
    tools: dict[str, Annotated[ToolDecision, AsWord]] = {}
    read_only: Annotated[list[str], AsList] = []


class Blocklist(Section):
    enabled: bool = True
    domains: Domains = []


class Security(Section):
    tirith_enabled: bool = True
    tirith_path: str = "tirith"
    tirith_timeout: Seconds = 5
    redact_secrets: bool = True
    secret_variables: Annotated[list[Variable], AsList] = []
    allow_private_urls: bool = False
    website_blocklist: Blocklist = default_section(Blocklist)
    website_allowlist: Domains | None = None


class ApprovalModel(Section):
    """The model that judges commands when `approvals.mode` is `smart`."""

    base_url: WebAddress | None = None
    model: str | None = None
    api_key: SecretStr | None = None
    timeout: Seconds = 30


class Auxiliary(Section):
    approval: ApprovalModel = default_section(ApprovalModel)
