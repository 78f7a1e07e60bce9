"""Renders tools as a TypeScript declaration of the global `api` object that `run_code` programs use."""

import json
import re
from collections.abc import Sequence
from functools import cache, partial

from hermes_tasks.catalog.declarations.declared import ToolDeclaration
from hermes_tasks.catalog.declarations.reading import Signature, read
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
)
from hermes_tasks.catalog.declarations.text import (
    NameAllocator,
    escape_unprintable,
    one_line,
    printable_lines,
)

_IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")


def render_typescript(tools: Sequence[ToolDeclaration]) -> str:
    names = NameAllocator()
    aliases: list[str] = []
    groups: dict[str, list[tuple[ToolDeclaration, Signature]]] = {}
    for tool in tools:
        # A name made of two labels contains `_`, so it cannot clash with a global such as `Node`.
        signature = read(tool, partial(names.new, tool.path[-1]))
        groups.setdefault(tool.path[0], []).append((tool, signature))
        for name, it in signature.definitions.items():
            aliases += [*_comment(printable_lines(it.description)), f"type {name} = {_type(it.shape)};"]
    members = [line for name, group in groups.items() for line in _group(name, group)]
    return "\n".join([f"declare const api: {_block(members)};", *aliases, ""])


def _group(name: str, group: list[tuple[ToolDeclaration, Signature]]) -> list[str]:
    if all(len(tool.path) == 1 for tool, _ in group):
        return [line for tool, signature in group for line in _method(_key(name), tool, signature)]
    # A tool that has the name of a namespace becomes its call signature.
    methods = [_method("".join(map(_key, tool.path[1:])), tool, signature) for tool, signature in group]
    return [f"{_key(name)}: {_block([line for method in methods for line in method])};"]


def _method(key: str, tool: ToolDeclaration, signature: Signature) -> list[str]:
    shape = signature.parameters
    is_empty = isinstance(shape, Record) and not shape.fields and shape.others in (None, Basic.NEVER)
    name = "args" if _needs_argument(signature) else "args?"
    argument = f"{name}: {'{}' if is_empty else _type(shape)}"
    return [
        *_comment(printable_lines(tool.description)),
        f"{key}({argument}): Promise<{_type(signature.returns)}>;",
    ]


def _needs_argument(signature: Signature) -> bool:
    @cache
    def needs(shape: Shape) -> bool:
        match shape:
            case Named(name):
                return needs(signature.definitions[name].shape)
            case Union(members):
                return all(map(needs, members))
            case Intersection(members):
                return any(map(needs, members))
            case Record(fields):
                return any(it.required for it in fields.values())
        return shape is not Basic.UNKNOWN

    return needs(signature.parameters)


def _type(shape: Shape) -> str:
    match shape:
        case Basic():
            return "number" if shape is Basic.INTEGER else shape.value
        case Constant(text) | Named(text):
            return text
        case Union(members):
            return " | ".join(dict.fromkeys(map(_type, members)))
        case Intersection(members):
            return " & ".join(map(_operand, members))
        case Array():
            return _array(shape)
        case Record():
            return _record(shape)


def _operand(shape: Shape) -> str:
    """Render a shape, in parentheses if it needs them next to `&`, `[]` or `?`."""
    is_negative = isinstance(shape, Constant) and shape.json.startswith("-")
    return f"({_type(shape)})" if is_negative or isinstance(shape, Union | Intersection) else _type(shape)


def _array(shape: Array) -> str:
    items = [_type(it) for it in shape.first[: shape.required]]
    items += [f"{_operand(it)}?" for it in shape.first[shape.required :]]
    if shape.rest is Basic.NEVER:
        return f"[{', '.join(items)}]"
    rest = f"{_operand(shape.rest)}[]"
    return f"[{', '.join(items)}, ...{rest}]" if items else rest


def _record(shape: Record) -> str:
    if not shape.fields:
        return f"{{ [key: string]: {_type(shape.others or Basic.UNKNOWN)} }}"
    members = [line for name, field in shape.fields.items() for line in _field(name, field)]
    if shape.others not in (None, Basic.NEVER):  # an index signature must admit every named field too
        members.append("[key: string]: unknown;")
    if len(members) < 5 and not any("\n" in it or it.startswith("/") for it in members):
        return f"{{ {' '.join(members).removesuffix(';')} }}"
    return _block(members)


def _field(name: str, field: Field) -> list[str]:
    note = one_line(field.description) + (f" @default {field.default}" if field.default else "")
    declaration = f"{_key(name)}{'' if field.required else '?'}: {_type(field.shape)};"
    return [*_comment([note.strip()] if note else []), declaration]


def _key(name: str) -> str:
    # An unquoted `new` would declare a constructor.
    is_plain = _IDENTIFIER.fullmatch(name) and name != "new"
    return name if is_plain else escape_unprintable(json.dumps(name, ensure_ascii=False))


def _block(members: list[str]) -> str:
    return "\n".join(["{", *members]).replace("\n", "\n  ") + "\n}"


def _comment(prose: list[str]) -> list[str]:
    # The compiler obeys directives such as `@ts-expect-error` in comments, so they are escaped.
    text = "\n * ".join(prose).replace("*/", "*\\/").replace("@ts-", "\\@ts-")
    return [f"/** {text} */"] if prose else []
