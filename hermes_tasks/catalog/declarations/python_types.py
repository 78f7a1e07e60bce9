"""Renders shapes as Python annotations, with the TypedDicts and aliases that they refer to."""

import json
import keyword
from collections import deque
from typing import NamedTuple

from hermes_tasks.catalog.declarations.merging import RecordMerger
from hermes_tasks.catalog.declarations.reading import Definition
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
    union,
)
from hermes_tasks.catalog.declarations.text import NameAllocator, one_line

TYPING_NAMES = ("Any", "Literal", "Never", "NotRequired", "TypeAlias", "TypedDict", "Union", "Unpack")
MAX_MERGED_LENGTH = 50_000
"""Merging repeats a shared record's fields. After this many characters, an intersection is a plain dict."""
MAX_CHAINED_MEMBERS = 20
"""Larger unions are written as `Union[...]`, because Python's compiler recurses on each `|`."""
_BASIC = {
    Basic.STRING: "str",
    Basic.NUMBER: "float",
    Basic.INTEGER: "int",
    Basic.BOOLEAN: "bool",
    Basic.NULL: "None",
}


class _PendingDefinition(NamedTuple):
    name: str
    shape: Shape
    description: str = ""


class TypeRenderer:
    """Renders the annotations of one stub, and collects the imports and definitions that they need."""

    def __init__(self, definitions: dict[str, Definition], names: NameAllocator) -> None:
        self.merger = RecordMerger(definitions)
        self.imports: set[str] = set()
        self._definitions = definitions
        self._names = names
        self._named: dict[Shape, str] = {}
        self._pending: deque[_PendingDefinition] = deque()
        self._mentions = 0
        self._merged_length = 0

    def annotation(self, shape: Shape, label: str) -> str:
        """Return the annotation for a shape. `label` suggests a name for any type that must be defined.

        An annotation that names a generated type is quoted, so that types can be defined in any order.
        """
        before = self._mentions
        text = self._type(shape, label)
        return text if self._mentions == before else string_literal(text)

    def import_from_typing(self, name: str) -> str:
        self.imports.add(name)
        return name

    def definitions(self) -> list[str]:
        """Return the source of every type that an annotation has named so far."""
        written = []
        while self._pending:
            name, shape, description = self._pending.popleft()
            comment = f"# {one_line(description)}\n" if one_line(description) else ""
            written.append(comment + self._definition(name, shape))
        return written

    def _definition(self, name: str, shape: Shape) -> str:
        is_merged = isinstance(shape, Intersection)
        if is_merged and self._merged_length > MAX_MERGED_LENGTH:
            return f"{name} = dict[str, {self.import_from_typing('Any')}]"
        record = self.merger.record(shape) if isinstance(shape, Record | Intersection) else None
        if record and record.fields:
            text = self._typed_dict(name, record)
        else:
            text = (
                f"{name}: {self.import_from_typing('TypeAlias')} = {self.annotation(record or shape, name)}"
            )
        if is_merged:
            self._merged_length += len(text)
        return text

    def _typed_dict(self, name: str, record: Record) -> str:
        is_class = all(map(is_identifier, record.fields))
        members = []
        for key, field in record.fields.items():
            text = self.annotation(field.shape, key)
            text = text if field.required else f"{self.import_from_typing('NotRequired')}[{text}]"
            member = f"{key}: {text}" if is_class else f"{string_literal(key)}: {text},"
            members.append(
                f"    {member}  # {field_comment(field)}" if field_comment(field) else f"    {member}"
            )
        if is_class:
            return "\n".join([f"class {name}({self.import_from_typing('TypedDict')}):", *members])
        return "\n".join([f'{name} = {self.import_from_typing("TypedDict")}("{name}", {{', *members, "})"])

    def _type(self, shape: Shape, label: str) -> str:
        match shape:
            case Basic():
                return _BASIC.get(shape) or self.import_from_typing(
                    "Any" if shape is Basic.UNKNOWN else "Never"
                )
            case Constant():
                return self._union((shape,), label)
            case Union(members):
                return self._union(members, label)
            case Array():
                return self._array(shape, label)
            case Record(fields, others) if not fields:
                return f"dict[str, {self._type(others or Basic.UNKNOWN, label)}]"
            case Intersection(members) if not self.merger.record(shape):
                return self._type(members[-1], label)
        return self._name(shape, label)

    def _name(self, shape: Shape, label: str) -> str:
        self._mentions += 1
        if shape not in self._named:
            if isinstance(shape, Named):
                pending = _PendingDefinition(shape.name, *self._definitions[shape.name])
            else:
                pending = _PendingDefinition(self._names.new(label), shape)
            self._named[shape] = pending.name
            self._pending.append(pending)
        return self._named[shape]

    def _union(self, members: tuple[Shape, ...], label: str) -> str:
        values = [json.loads(it.json) for it in members if isinstance(it, Constant)]
        literals = [python_literal(it) for it in values if not isinstance(it, float)]
        texts = [f"{self.import_from_typing('Literal')}[{', '.join(literals)}]"] if literals else []
        if len(literals) < len(values):
            texts.append("float")  # `Literal` cannot hold a float
        texts += [self._type(it, label) for it in members if not isinstance(it, Constant)]
        texts = list(dict.fromkeys(texts))
        if len(texts) > MAX_CHAINED_MEMBERS or any(map(self._may_be_quoted_alias, members)):
            return f"{self.import_from_typing('Union')}[{', '.join(texts)}]"
        return " | ".join(texts)

    def _may_be_quoted_alias(self, shape: Shape) -> bool:
        """Return whether the shape may be an alias for a string, which does not support `|` at run time."""
        if isinstance(shape, Named):
            defined = self._definitions[shape.name].shape
            return not (isinstance(defined, Basic) or (isinstance(defined, Record) and defined.fields))
        return isinstance(shape, Intersection)

    def _array(self, shape: Array, label: str) -> str:
        if not shape.first or shape.required < len(shape.first):
            return f"list[{self._type(union([*shape.first, shape.rest]), label)}]"
        items = [self._type(it, label) for it in shape.first]
        if shape.rest is not Basic.NEVER:
            items.append(f"*tuple[{self._type(shape.rest, label)}, ...]")
        return f"tuple[{', '.join(items)}]"


def is_identifier(name: str) -> bool:
    """Return whether `name` can be a parameter or attribute.

    Python would normalise a name that is not ASCII, and mangle one that begins with `__`.
    """
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name[:2] != "__"


def field_comment(field: Field) -> str:
    return (one_line(field.description) + (f" Default: {field.default}" if field.default else "")).strip()


def python_literal(value: object) -> str:
    return string_literal(value) if isinstance(value, str) else repr(value)


def string_literal(text: str) -> str:
    return repr(text) if '"' in text or "'" in text else f'"{repr(text)[1:-1]}"'
