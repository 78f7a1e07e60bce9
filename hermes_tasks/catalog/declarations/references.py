"""Resolves the references in a JSON Schema. References to other documents are not followed."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA = frozenset({"const", "default", "enum", "example", "examples"})
_BY_NAME = frozenset({"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"})
_ROOT = "file:///"


class Target(NamedTuple):
    """The subschema that a reference points to, and a label to name its type after."""

    schema: Any
    label: str


def find_targets(root: Any) -> dict[int, Target]:
    """Map the `id()` of each subschema that holds a reference to its target. Skip dangling references."""
    schemas_by_uri: dict[str, Any] = {_ROOT: root}
    references: list[tuple[int, str, str]] = []
    pending, seen = [(root, _ROOT)], set()
    while pending:
        schema, base = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if identifier := _text(schema, "$id", "id"):
            base, anchor = _locate(base, identifier)
            schemas_by_uri.setdefault(f"{base}#{anchor}" if anchor else base, schema)
        if anchor := _text(schema, "$anchor", "$dynamicAnchor"):
            schemas_by_uri.setdefault(f"{base}#{anchor}", schema)
        if (reference := _text(schema, *_REFERENCES)) != "":
            references.append((id(schema), base, reference))
        pending += [(child, base) for child in _children(schema)]
    found = ((holder, _resolve(schemas_by_uri, base, reference)) for holder, base, reference in references)
    return {holder: target for holder, target in found if isinstance(target.schema, dict | bool)}


def _text(schema: dict[str, Any], *keywords: str) -> str:
    return next((it for it in map(schema.get, keywords) if isinstance(it, str)), "")


def _children(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif keyword not in _DATA:
            yield from value if isinstance(value, list) else [value]


def _locate(base: str, reference: str) -> tuple[str, str]:
    """Return a reference's absolute URI and its fragment."""
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address), unquote(fragment)
    except ValueError:
        return address, fragment


def _resolve(schemas_by_uri: dict[str, Any], base: str, reference: str) -> Target:
    address, fragment = _locate(base, reference)
    if fragment and not fragment.startswith("/"):
        return Target(schemas_by_uri.get(f"{address}#{fragment}"), fragment)
    steps = [it.replace("~1", "/").replace("~0", "~") for it in fragment.split("/")[1:]]
    schema = _follow(schemas_by_uri.get(address), steps)
    # Some generators put an `$id` on subschemas but still write pointers from the root.
    if schema is None and reference.startswith("#"):
        schema = _follow(schemas_by_uri[_ROOT], steps)
    return Target(schema, steps[-1] if steps else "Root")


def _follow(value: Any, steps: list[str]) -> Any:
    """Follow the steps of a JSON Pointer. Return None if they lead nowhere."""
    for step in steps:
        if isinstance(value, list) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
