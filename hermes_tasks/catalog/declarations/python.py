"""Renders a tool as a Python function stub."""

import json
import keyword
import re
from dataclasses import replace

from hermes_tasks.catalog.declarations.declared import ToolDeclaration
from hermes_tasks.catalog.declarations.python_types import (
    TYPING_NAMES,
    TypeRenderer,
    field_comment,
    is_identifier,
    python_literal,
    string_literal,
)
from hermes_tasks.catalog.declarations.reading import read
from hermes_tasks.catalog.declarations.shapes import Basic, Field, Record
from hermes_tasks.catalog.declarations.text import NameAllocator, printable_lines

MAX_LINE_LENGTH = 100


def render_python(tool: ToolDeclaration) -> str:
    """Return the source of a stub, with the imports and type definitions that it needs."""
    function = re.sub(r"\W", "_", tool.name, flags=re.ASCII)
    function = function if is_identifier(function) else f"tool_{function}"
    names = NameAllocator([function, *TYPING_NAMES, *keyword.kwlist])
    signature = read(tool, names.new)
    types = TypeRenderer(signature.definitions, names)
    record = types.merger.record(signature.parameters) or Record({}, Basic.UNKNOWN)
    plain = {name: it for name, it in record.fields.items() if is_identifier(name)}
    parameters = ["*"] if plain else []
    parameters += [_parameter(name, it, types) for name, it in plain.items()]
    parameters += _keyword_parameter(record, types)
    returns = types.annotation(signature.returns, "Result")
    heading = f"def {function}({', '.join(parameters)}) -> {returns}:"
    if len(heading) > MAX_LINE_LENGTH and parameters:
        heading = "\n".join([f"def {function}(", *(f"    {it}," for it in parameters), f") -> {returns}:"])
    required = ", ".join(f"{string_literal(name)}: ..." for name, it in record.fields.items() if it.required)
    call = f"# Call it as tool_call({string_literal(tool.name)}, {{{required}}})"
    stub = "\n".join([call, heading, _docstring(tool, plain)])
    definitions = types.definitions()
    imports = [f"from typing import {', '.join(sorted(types.imports))}"] if types.imports else []
    return "\n\n".join([*imports, *definitions, stub]) + "\n"


def _parameter(name: str, field: Field, types: TypeRenderer) -> str:
    text = f"{name}: {types.annotation(field.shape, name)}"
    if field.required:
        return text
    return f"{text} = {_default(field) or '...'}"


def _default(field: Field) -> str | None:
    """Return the default to show in the signature, if any. Lists and objects go in the docstring instead."""
    if field.required or field.default is None or field.default[0] in "[{":
        return None
    return python_literal(json.loads(field.default))


def _keyword_parameter(record: Record, types: TypeRenderer) -> list[str]:
    """Return `**others` if the schema allows extra keys or has keys that are not Python identifiers."""
    name = "others"
    while name in record.fields:
        name += "_"
    if non_identifiers := {key: it for key, it in record.fields.items() if not is_identifier(key)}:
        unpack = types.import_from_typing("Unpack")
        return [f"**{name}: {unpack}[{types.annotation(Record(non_identifiers), 'Others')}]"]
    if record.others is None or record.others is Basic.NEVER:
        return []
    return [f"**{name}: {types.annotation(record.others, 'Other')}"]


def _docstring(tool: ToolDeclaration, fields: dict[str, Field]) -> str:
    notes = {
        name: field_comment(replace(it, default=None) if _default(it) else it) for name, it in fields.items()
    }
    prose = printable_lines(tool.description) or printable_lines(tool.name)
    if described := [f"    {name}: {text}" for name, text in notes.items() if text]:
        prose += ["", "Args:", *described]
    text = "\n".join(f"    {line}".rstrip() for line in prose).lstrip()
    text = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    closing = "\n    " if len(prose) > 1 or text.endswith('"') else ""
    return f'    """{text}{closing}"""'
