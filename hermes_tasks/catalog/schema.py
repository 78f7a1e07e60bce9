"""Validates a tool's arguments against its JSON Schema.

Models often send a value in the wrong type, such as "5" for 5, so arguments are coerced first. An error lists
every violation at once, so that the model can fix them all in one retry.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any, NamedTuple

from jsonschema_rs import (
    Draft4Validator,
    Draft7Validator,
    ValidationError,
    ValidationErrorKind,
    Validator,
    validator_for,
)

from hermes_tasks.common.text import shorten, suggest
from hermes_tasks.model.arguments import decode_arguments, has_more_values, is_nested_deeper
from hermes_tasks.model.result import CallFailedError

MAX_VIOLATIONS = 50
MAX_VALUES_EXPLAINED = 2000
"""Arguments that hold more values than this get only their first violation reported."""
_MAX_CHEAP_DEPTH = 4
_MAX_CHEAP_CHARS = 2048
"""Even without backtracking, matching costs the text's length times the pattern's, with repeats expanded."""
_REFERENCE = re.compile(r'"\$(ref|dynamicRef|recursiveRef)"')
_BACKTRACKS = re.compile(r"\(\?[^:]|\\[1-9bBgGkK]|[*+?}]\+")
"""Matches the regex features for which jsonschema-rs uses its backtracking engine."""
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.[0-9]{0,18})?")
_TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "null",
    "number": "a number",
    "object": "an object",
    "string": "a string",
}
_CONSTRAINT_MESSAGES = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "minLength": "must be at least {} characters long",
    "maxLength": "must be at most {} characters long",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "minContains": "must have at least {} matching items",
    "maxContains": "must have at most {} matching items",
    "minProperties": "must have at least {} keys",
    "maxProperties": "must have at most {} keys",
    "pattern": "must match the regular expression {}",
}


def compile_schema(schema: dict[str, Any]) -> Validator:
    """Return a validator for the schema, or raise `ValueError` if the schema is invalid.

    A `$ref` to another document is never fetched, and makes the schema invalid.
    """
    try:
        return validator_for(schema, offline=True, validate_formats=False)
    except ValidationError as error:
        # Many schemas follow an older draft without declaring it.
        if "$schema" not in schema:
            for older in (Draft7Validator, Draft4Validator):
                with suppress(ValidationError):
                    return older(schema, offline=True, validate_formats=False)
        where = "/".join(map(str, error.instance_path))
        raise ValueError(f"{where}: {error.message}" if where else error.message) from None


class TooCostlyError(Exception):
    """Validating these arguments could be slow, so the caller should do it in a child process."""


class SchemaCheck(NamedTuple):
    """The result of `Schema.check`."""

    arguments: dict[str, Any] | None = None
    """The coerced arguments with their defaults, less any invalid ones. None if they are not an object."""
    problems: Sequence[str] = ()
    invalid_names: Sequence[str] = ()
    """The parameters whose values violate the schema."""


class Schema:
    """The compiled parameter schema of one tool.

    Validation has two steps: `check` applies the schema and can run in a child process, and `accept` adds the
    tool's own checks and raises if anything is wrong.

    The schema of an external (deferred) tool is untrusted and may be slow to apply. Such a tool gets valid
    arguments unchanged, and fills in its own defaults.
    """

    def __init__(self, tool: str, schema: dict[str, Any], is_external: bool = False) -> None:
        self._tool = tool
        self._schema = schema
        self._is_external = is_external
        self._validator = compile_schema(schema)
        self._patterns = list(_find_patterns(schema)) if is_external else []
        self._may_backtrack = any(map(_BACKTRACKS.search, self._patterns))
        self._may_recurse = is_external and bool(_REFERENCE.search(json.dumps(schema)))
        properties = {} if is_external else schema.get("properties", {})
        self.defaults = {name: it["default"] for name, it in properties.items() if "default" in it}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source schema, because the compiled validator cannot be pickled."""
        return Schema, (self._tool, self._schema, self._is_external)

    def check(self, given: object, *, only_if_cheap: bool = False) -> SchemaCheck:
        """Coerce and validate the arguments.

        With `only_if_cheap`, raise `TooCostlyError` instead of starting a validation that could be slow.
        """
        if only_if_cheap:
            self._require_cheap(given)
        is_exact = self._is_external and self._validator.is_valid(given)
        arguments: Any = given if is_exact else _coerce(given, self._schema)
        if only_if_cheap and not is_exact:
            self._require_cheap(arguments)
        errors = [] if is_exact else self._errors(arguments)
        explained = (text for it in errors for text in _explain(it, self._schema))
        problems = list(islice(explained, MAX_VIOLATIONS))
        if not isinstance(arguments, dict):
            return SchemaCheck(None, problems or ["The arguments must be an object."])
        if not errors:
            return SchemaCheck({**self.defaults, **arguments})
        declared = {} if self._is_external else self._schema["properties"]
        invalid_names = [name for name in declared if any(it.instance_path[:1] == [name] for it in errors)]
        merged = {**self.defaults, **arguments}
        valid = {name: merged[name] for name in declared if name in merged and name not in invalid_names}
        return SchemaCheck(valid, problems, invalid_names)

    def accept(
        self, checked: SchemaCheck, validate: Callable[[dict[str, Any]], Iterable[str]]
    ) -> dict[str, Any]:
        """Return the arguments, or raise an error that lists all that the schema and `validate` found."""
        violations_found = () if checked.arguments is None else validate(checked.arguments)
        # An invalid argument is hidden from `validate`, which must not then report it as missing.
        prefixes = tuple(f"'{it}'" for it in checked.invalid_names)
        problems = [*checked.problems, *(it for it in violations_found if not it.startswith(prefixes))]
        if violations := list(dict.fromkeys(problems))[:MAX_VIOLATIONS]:
            raise invalid_arguments_error(self._tool, *violations)
        return checked.arguments or {}

    def _require_cheap(self, value: object) -> None:
        """Raise `TooCostlyError` if validating `value` could be slow.

        The time can be exponential in a string's length with backtracking, and in the depth with references.
        """
        if (
            self._may_backtrack
            or (self._patterns and len(json.dumps(value, ensure_ascii=False)) > _MAX_CHEAP_CHARS)
            or (self._may_recurse and is_nested_deeper(value, _MAX_CHEAP_DEPTH))
            or (self._is_external and has_more_values(value, MAX_VALUES_EXPLAINED))
        ):
            raise TooCostlyError

    def _errors(self, arguments: object) -> list[ValidationError]:
        try:
            self._validator.validate(arguments)
        except ValidationError as first:
            # jsonschema-rs computes all errors at once, and each holds a copy of the offending value.
            if has_more_values(arguments, MAX_VALUES_EXPLAINED):
                return [first]
            return list(islice(self._validator.iter_errors(arguments), MAX_VIOLATIONS))
        return []


def _find_patterns(part: object) -> Iterator[str]:
    if isinstance(part, dict):
        by_name = part.get("patternProperties")
        patterns = [part.get("pattern"), *(by_name if isinstance(by_name, dict) else ())]
        yield from (it for it in patterns if isinstance(it, str))
    if isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _find_patterns(item)


def invalid_arguments_error(tool: str, *violations: str) -> CallFailedError:
    message = f"Invalid arguments for {tool}: {' '.join(violations)}"
    return CallFailedError("invalid_arguments", message, violations=list(violations))


def _coerce(value: Any, schema: Any) -> Any:
    """Convert a value to the type that its schema declares, where the intent is clear.

    A null for a property that is not nullable is dropped, as if the property had been omitted.
    """
    if not isinstance(schema, dict):
        return value
    kind = schema.get("type")
    if isinstance(value, str):
        value = _coerce_string(value, schema)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind == "boolean" and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if kind == "array" and isinstance(value, list) and len(value) <= schema.get("maxItems", len(value)):
        return [_coerce(item, schema.get("items", {})) for item in value]
    if kind == "object" and isinstance(value, dict) and "properties" in schema:
        properties = schema["properties"]
        coerced = ((name, _coerce(item, properties.get(name))) for name, item in value.items())
        return {
            name: item for name, item in coerced if item is not None or _is_nullable(properties.get(name))
        }
    return value


def _is_nullable(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return "null" in schema.get("type", ()) or any(map(_is_nullable, schema.get("anyOf", ())))


def _coerce_string(text: str, schema: dict[str, Any]) -> Any:
    kind = schema.get("type")
    word = text.strip().lower() if len(text) < 100 else None
    if word and word in schema.get("enum", ()) and text not in schema["enum"]:
        return word
    if kind in (None, "string") or isinstance(kind, list):
        return text
    if word in ("", "null", "none"):
        return None
    if kind in ("integer", "number") and word and _NUMBER.fullmatch(word):
        return float(word) if "." in word else int(word)
    if kind == "boolean" and word in ("true", "false", "1", "0"):
        return word in ("true", "1")
    return _parse_container(text, kind) if kind in ("array", "object") else text


def _parse_container(text: str, kind: str) -> Any:
    """Parse an array or object that was sent as a JSON string. Other text becomes a one-item array."""
    try:
        value = decode_arguments(text)
    except CallFailedError as error:
        if error.code == "limit_exceeded":
            raise
        value = None
    if isinstance(value, list if kind == "array" else dict):
        return value
    return [text] if kind == "array" else text


def _explain(error: ValidationError, schema: Any) -> Iterator[str]:
    """Yield a message for each violation. The library's own messages quote whole values, however large."""
    path = ".".join(map(str, error.instance_path))
    subject, prefix = (f"'{shorten(path)}'", f"{path}.") if path else ("The arguments", "")
    rule: Any = error.kind.value
    given: Any = error.instance
    match error.kind.name:
        case "required":
            yield f"'{prefix}{rule}' is required."
        case "additionalProperties":
            known = _sibling_properties(error, schema)
            for name in rule:
                yield f"There is no parameter '{shorten(prefix + name)}'. {suggest(name, known)}"
        case "falseSchema" if error.schema_path[-1:] == ["additionalProperties"]:
            yield f"{subject} must be empty: there are no parameters."
        case "type":
            types = " or ".join(_TYPE_NAMES[it] for it in rule)
            yield f"{subject} must be {types}, not {_format_value(given)}."
        case "enum":
            choices = shorten(", ".join(map(str, rule)), 1000)
            yield f"{subject} cannot be {_format_value(given)}. Choose from: {choices}."
        case "minLength" | "minItems" | "minProperties" if rule == 1:
            yield f"{subject} must not be empty."
        case "pattern" if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
            yield f"{subject} cannot be checked: matching it with its pattern takes too many steps."
        case "pattern" if "\0" in given:
            yield f"{subject} must not contain a NUL character."
        case "anyOf" | "oneOf":
            yield from _explain_choice(error, schema, subject)
        case keyword if keyword in _CONSTRAINT_MESSAGES:
            yield f"{subject} {_CONSTRAINT_MESSAGES[keyword].format(shorten(str(rule), 300))}."
        case _:
            yield f"{subject}: {shorten(error.message, 200)}."


def _explain_choice(error: ValidationError, schema: Any, subject: str) -> Iterator[str]:
    """Explain a failed `anyOf` or `oneOf`.

    If only one alternative has the value's type, as for an optional parameter, explain that alternative.
    """
    candidates = [
        errors
        for errors in getattr(error.kind, "context", ())
        if not any(it.kind.name == "type" and it.instance_path == error.instance_path for it in errors)
    ]
    if len(candidates) == 1 and candidates[0]:
        yield from (text for it in candidates[0] for text in _explain(it, schema))
    else:
        yield f"{subject} cannot be {_format_value(error.instance)}: it has to fit one of the declared forms."


def _sibling_properties(error: ValidationError, schema: Any) -> Iterable[str]:
    """Return the declared property names of the object that has an unexpected property."""
    # The path cannot be followed if the error is in a subschema with its own `$id`.
    with suppress(LookupError, TypeError):
        return list(reduce(getitem, error.schema_path[:-1], schema)["properties"])
    return ()


def _format_value(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 60)
