"""Transformations that apply to a JSON Schema and to all of its subschemas."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

MAX_SHOWN_BOUND = 32
"""The largest length or count that a model is shown as a schema keyword.

llama.cpp, and so LM Studio, compiles all tools into one grammar, which fails at 2,000 repetitions. Nested
bounds can multiply, so this is under the square root of 2,000.
"""

_Schema = dict[str, Any]
_DATA_KEYWORDS = ("const", "default", "enum", "example", "examples")
_SCHEMA_MAP_KEYWORDS = (
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
    "patternProperties",
    "properties",
)
_BOUNDS = {
    "minLength": "At least {} characters.",
    "maxLength": "At most {} characters.",
    "minItems": "At least {} items.",
    "maxItems": "At most {} items.",
    "minContains": "At least {} matching items.",
    "maxContains": "At most {} matching items.",
    "minProperties": "At least {} keys.",
    "maxProperties": "At most {} keys.",
}
_REPETITION = re.compile(r"\{([0-9]{0,18})(?:,([0-9]{0,18}))?\}")


def without_large_bounds(schema: _Schema, *, describe_bounds: bool) -> _Schema:
    """Return a copy of the schema without the bounds that are over `MAX_SHOWN_BOUND`.

    With `describe_bounds`, each removed bound is stated in the description instead.
    """
    # Removing a bound from a negation or a condition could forbid arguments that are valid.
    return _rewrite(
        schema, partial(_drop_large_bounds, describe_bounds=describe_bounds), (*_DATA_KEYWORDS, "not", "if")
    )


def without_unset_keywords(schema: _Schema) -> _Schema:
    """Return a copy without the keywords that a server's JSON encoder wrote although they had no value."""
    return _rewrite(schema, _drop_unset_keywords, _DATA_KEYWORDS)


def _rewrite(schema: _Schema, step: Callable[[_Schema], _Schema], skipped: tuple[str, ...]) -> _Schema:
    """Apply `step` to the schema and to each subschema, except under the `skipped` keywords."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(it) for it in value]
        return _rewrite(value, step, skipped) if isinstance(value, dict) else value

    rewritten = step(schema)
    for keyword, value in rewritten.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            rewritten[keyword] = {name: visit(it) for name, it in value.items()}
        elif keyword not in skipped:
            rewritten[keyword] = visit(value)
    return rewritten


def _drop_large_bounds(schema: _Schema, *, describe_bounds: bool) -> _Schema:
    large = {
        keyword: sentence.format(schema[keyword])
        for keyword, sentence in _BOUNDS.items()
        if isinstance(schema.get(keyword), int | float) and schema[keyword] > MAX_SHOWN_BOUND
    }
    if isinstance(pattern := schema.get("pattern"), str) and _has_large_repetition(pattern):
        large["pattern"] = f"Must match the regular expression {pattern}"
    kept = {keyword: value for keyword, value in schema.items() if keyword not in large}
    if large and describe_bounds:
        kept["description"] = " ".join([str(schema.get("description", "")), *large.values()]).strip()
    return kept


def _has_large_repetition(pattern: str) -> bool:
    return any(int(it or 0) > MAX_SHOWN_BOUND for pair in _REPETITION.findall(pattern) for it in pair)


def _drop_unset_keywords(schema: _Schema) -> _Schema:
    """Drop null and empty keywords. Go encodes an empty list or map as null, and PHP an empty map as []."""
    return {
        keyword: value
        for keyword, value in schema.items()
        if (value is not None or keyword in ("const", "default"))
        and not (value == [] and keyword in _SCHEMA_MAP_KEYWORDS)
    }
