"""Converts a tool's JSON Schemas to shapes. Any draft is accepted, and malformed parts become unknown."""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeVar

from hermes_tasks.catalog.declarations.declared import ToolDeclaration
from hermes_tasks.catalog.declarations.references import find_targets
from hermes_tasks.catalog.declarations.shapes import (
    Array,
    Basic,
    Constant,
    Field,
    Intersection,
    Named,
    Record,
    Shape,
    Union,
    intersection,
    operands,
    union,
)
from hermes_tasks.catalog.declarations.text import escape_unprintable

MAX_DEPTH = 20
_BASIC = {it.value: it for it in Basic if it not in (Basic.UNKNOWN, Basic.NEVER)}
_IMPLIED_BY = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems"},
}
_KindT = TypeVar("_KindT")


class Definition(NamedTuple):
    """A named type, made from the target of a `$ref`."""

    shape: Shape
    description: str


class Signature(NamedTuple):
    """A tool's types. `definitions` has the type for each `Named` shape in them."""

    parameters: Shape
    returns: Shape
    definitions: dict[str, Definition]


def read(tool: ToolDeclaration, new_name: Callable[[str], str]) -> Signature:
    """Convert a tool's schemas. `new_name` turns a label into a unique type name.

    The target of a reference is defined only once, so the shapes are never larger than the schemas.
    """
    definitions: dict[str, Definition] = {}
    parameters = _SchemaReader(tool.parameters, new_name).read(definitions)
    returns = _SchemaReader(tool.returns, new_name).read(definitions)
    return Signature(parameters, returns, _break_cycles(definitions))


class _SchemaReader:
    """Converts one schema. Subschemas are identified by `id()`, because dicts are not hashable."""

    def __init__(self, root: Any, new_name: Callable[[str], str]) -> None:
        self._root = root
        self._new_name = new_name
        self._targets = find_targets(root)
        self._labels = {id(it.schema): it.label for it in self._targets.values()}
        self._names: dict[int, Named] = {}
        self._undefined: deque[tuple[str, dict[str, Any]]] = deque()

    def read(self, definitions: dict[str, Definition]) -> Shape:
        shape = self._shape(self._root, 0)
        while self._undefined:
            name, schema = self._undefined.popleft()
            definitions[name] = Definition(self._inline(schema, 1), _get(schema, "description", str))
        return shape

    def _shape(self, schema: Any, depth: int) -> Shape:
        if not isinstance(schema, dict):
            return Basic.NEVER if schema is False else Basic.UNKNOWN
        if id(schema) not in self._labels:
            return self._inline(schema, depth + 1) if depth < MAX_DEPTH else Basic.UNKNOWN
        if id(schema) not in self._names:
            named = self._names[id(schema)] = Named(self._new_name(self._labels[id(schema)]))
            self._undefined.append((named.name, schema))
        return self._names[id(schema)]

    def _inline(self, schema: dict[str, Any], depth: int) -> Shape:
        if "const" in schema:
            shape = _constant(schema["const"], depth)
        elif values := _get(schema, "enum", list):
            shape = union(_constant(it, depth) for it in values)
        else:
            shape = self._combined(schema, depth)
        return union([shape, Basic.NULL]) if schema.get("nullable") is True else shape

    def _combined(self, schema: dict[str, Any], depth: int) -> Shape:
        parts = [self._shape(it, depth) for it in _get(schema, "allOf", list)]
        if target := self._targets.get(id(schema)):
            parts.insert(0, self._shape(target.schema, depth))
        for keyword in ("anyOf", "oneOf"):
            if members := _get(schema, keyword, list):
                parts.append(union(self._shape(it, depth) for it in members))
        others = intersection(parts)
        implied = [kind for kind, keywords in _IMPLIED_BY.items() if not keywords.isdisjoint(schema)]
        # A bare `type` adds nothing to what the combined schemas say.
        if not implied and others is not Basic.UNKNOWN:
            return others
        listed = _get(schema, "type", list) or [schema.get("type")]
        kinds = dict.fromkeys([it for it in listed if isinstance(it, str)] or implied or ["any"])
        return intersection([others, union(self._of_kind(kind, schema, depth) for kind in kinds)])

    def _of_kind(self, kind: str, schema: dict[str, Any], depth: int) -> Shape:
        if kind == "object":
            return self._record(schema, depth)
        return self._array(schema, depth) if kind == "array" else _BASIC.get(kind, Basic.UNKNOWN)

    def _record(self, schema: dict[str, Any], depth: int) -> Record:
        required = dict.fromkeys(it for it in _get(schema, "required", list) if isinstance(it, str))
        fields = {
            str(name): self._field(it, name in required, depth)
            for name, it in _get(schema, "properties", dict).items()
        }
        fields |= {name: Field(Basic.UNKNOWN, True) for name in required if name not in fields}
        others = list(_get(schema, "patternProperties", dict).values())
        others += [schema[it] for it in ("additionalProperties", "unevaluatedProperties") if it in schema][:1]
        return Record(fields, union(self._shape(it, depth) for it in others) if others else None)

    def _field(self, schema: Any, required: bool, depth: int) -> Field:
        notes = schema if isinstance(schema, dict) else {}
        default = _json(notes["default"]) if "default" in notes else None
        return Field(self._shape(schema, depth), required, _get(notes, "description", str), default)

    def _array(self, schema: dict[str, Any], depth: int) -> Array:
        first, rest = _get(schema, "prefixItems", list), schema.get("items", schema.get("unevaluatedItems"))
        # Drafts before 2020-12 write a tuple as a list under `items`.
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems", schema.get("unevaluatedItems"))
        if first and 0 < _get(schema, "maxItems", int) <= len(first):
            rest = False
        required = max(0, min(_get(schema, "minItems", int), len(first)))
        return Array(self._shape(rest, depth), tuple(self._shape(it, depth) for it in first), required)


def _get(schema: dict[str, Any], keyword: str, kind: type[_KindT]) -> _KindT:
    """Return a keyword's value, or an empty `kind` if the value is missing or has another type."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _json(value: Any) -> str | None:
    try:
        return escape_unprintable(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def _constant(value: Any, depth: int) -> Shape:
    if value is None:
        return Basic.NULL
    if depth > MAX_DEPTH:
        return Basic.UNKNOWN
    if isinstance(value, list):
        return Array(Basic.NEVER, tuple(_constant(it, depth + 1) for it in value), len(value))
    if isinstance(value, dict):
        fields = {str(name): Field(_constant(it, depth + 1), True) for name, it in value.items()}
        return Record(fields, Basic.NEVER)
    return Constant(text) if (text := _json(value)) else Basic.UNKNOWN


def _break_cycles(definitions: dict[str, Definition]) -> dict[str, Definition]:
    """Replace circular definitions such as `A = A | B`, and overlong chains of aliases, with unknown."""
    uses = {
        name: [it.name for it in operands(definition.shape) if isinstance(it, Named)]
        for name, definition in definitions.items()
    }
    sorter = TopologicalSorter(uses)
    # The sorter still yields every name that does not depend on a cycle.
    with suppress(CycleError):
        sorter.prepare()
    heights: dict[str, int] = {}
    while ready := sorter.get_ready():
        for name in ready:
            heights[name] = _height(definitions[name].shape, heights)
        sorter.done(*ready)
    return {
        name: it if heights.get(name, MAX_DEPTH + 1) <= MAX_DEPTH else it._replace(shape=Basic.UNKNOWN)
        for name, it in definitions.items()
    }


def _height(shape: Shape, heights: dict[str, int]) -> int:
    if isinstance(shape, Union | Intersection):
        return 1 + max(_height(it, heights) for it in shape.members)
    return 1 + heights[shape.name] if isinstance(shape, Named) else 0
