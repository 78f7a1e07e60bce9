"""Shapes: the language-neutral types that are rendered as TypeScript or Python.

Composite shapes compare by identity, so hashing one takes constant time however large it is.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

MAX_INTERSECTED_UNIONS = 3
"""Further unions are dropped from an intersection, because a type checker expands their product."""


class Basic(Enum):
    UNKNOWN = "unknown"
    NEVER = "never"
    STRING = "string"
    NUMBER = "number"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    NULL = "null"


@dataclass(frozen=True)
class Constant:
    """A literal type, from `const` or `enum`."""

    json: str
    """A string, number or boolean, kept as JSON because `True == 1` in Python."""


@dataclass(frozen=True)
class Named:
    """A reference to a `Definition`."""

    name: str


@dataclass(frozen=True, eq=False)
class Array:
    """A list or tuple. `first` has the types of the leading items, and `rest` the type of all later ones."""

    rest: "Shape"
    first: tuple["Shape", ...] = ()
    required: int = 0
    """How many of the items in `first` must be present."""


@dataclass(frozen=True, eq=False)
class Field:
    """One property of a `Record`."""

    shape: "Shape"
    required: bool
    description: str = ""
    default: str | None = None
    """The default value, as JSON."""


@dataclass(frozen=True, eq=False)
class Record:
    """An object with named fields."""

    fields: dict[str, Field]
    others: "Shape | None" = None
    """The type of any other keys, or None if the schema does not say."""


@dataclass(frozen=True, eq=False)
class Union:
    members: tuple["Shape", ...]


@dataclass(frozen=True, eq=False)
class Intersection:
    members: tuple["Shape", ...]


Shape: TypeAlias = Basic | Constant | Named | Array | Record | Union | Intersection


def union(shapes: Iterable[Shape]) -> Shape:
    flat = (member for it in shapes for member in (it.members if isinstance(it, Union) else [it]))
    members = tuple(dict.fromkeys(it for it in flat if it is not Basic.NEVER))
    if Basic.UNKNOWN in members:
        return Basic.UNKNOWN
    return Union(members) if len(members) > 1 else next(iter(members), Basic.NEVER)


def intersection(shapes: Iterable[Shape]) -> Shape:
    flat = [member for it in shapes for member in (it.members if isinstance(it, Intersection) else [it])]
    dropped = {Basic.UNKNOWN, *[it for it in flat if isinstance(it, Union)][MAX_INTERSECTED_UNIONS:]}
    members = tuple(dict.fromkeys(it for it in flat if it not in dropped))
    if Basic.NEVER in members:
        return Basic.NEVER
    return Intersection(members) if len(members) > 1 else next(iter(members), Basic.UNKNOWN)


def operands(shape: Shape) -> Iterator[Shape]:
    """Yield the members of nested unions and intersections."""
    if isinstance(shape, Union | Intersection):
        for member in shape.members:
            yield from operands(member)
    else:
        yield shape
