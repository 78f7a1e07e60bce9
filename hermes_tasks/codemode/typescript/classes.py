"""Erases the TypeScript syntax in class members, and expands parameter properties into assignments."""

from tree_sitter import Node

from hermes_tasks.codemode.typescript.editor import SourceEditor
from hermes_tasks.codemode.typescript.grammar import field, named_parts, parts
from hermes_tasks.codemode.typescript.syntax_errors import ACCESSOR_MESSAGE

MODIFIERS = frozenset({"accessibility_modifier", "override_modifier", "readonly"})
_MARKS = frozenset({"?", "!", "type_annotation"})
_NESTED_SUPER = "With parameter properties, write `super(...)` as a statement at the top of the constructor."


def erase_member(editor: SourceEditor, member: Node, body: Node) -> list[Node]:
    """Erase the types of a field or a method, and return its child nodes that still need a visit."""
    children = parts(member)
    kinds = [it.type for it in children]
    name = field(member, "name")
    # `parsing.py` disguises an index signature as a name.
    is_index_signature = name.type == "property_identifier" and editor.text(name).startswith(b"[")
    if "declare" in kinds or "abstract" in kinds or is_index_signature:
        editor.drop(member)
        return []
    if "accessor" in kinds:
        raise editor.error_at(member, ACCESSOR_MESSAGE)
    # Without these semicolons, `private [key]` would index the line above, and `get: T` would begin a getter.
    if kinds[0] in MODIFIERS and body.type == "class_body":
        editor.insert(member.start_byte, b";")
    if kinds[-1] in _MARKS:
        editor.insert(member.end_byte, b";")
    if "formal_parameters" in kinds and editor.text(name).strip(b"'\"") == b"constructor":
        _expand_parameter_properties(editor, member, body)
    for it in children:
        if it.type in MODIFIERS or it.type in _MARKS:
            editor.blank(it)
    return [it for it in children if it.type not in MODIFIERS and it.type not in _MARKS]


def _expand_parameter_properties(editor: SourceEditor, constructor: Node, body: Node) -> None:
    names = []
    for parameter in named_parts(field(constructor, "parameters")):
        if any(it.type in MODIFIERS for it in parameter.children):
            pattern = field(parameter, "pattern")
            if pattern.type != "identifier":
                raise editor.error_at(
                    pattern, "A parameter property needs a plain name. Assign the fields in the constructor."
                )
            names.append(editor.text(pattern))
    if names:
        block = field(constructor, "body")
        call = _find_super_call(block)
        if call is None and _calls_super(block):
            raise editor.error_at(constructor, _NESTED_SUPER)
        assignments = b"".join(b";this.%b=%b;" % (it, it) for it in names)
        editor.insert(body.start_byte + 1, b"".join(it + b";" for it in names))
        editor.insert(call.end_byte if call else block.start_byte + 1, assignments)


def _find_super_call(block: Node) -> Node | None:
    """Return the statement that calls `super`. Like the compiler, search the top level and `try` blocks."""
    pending = named_parts(block)
    while pending:
        statement = pending.pop()
        if statement.type == "try_statement":
            pending += named_parts(field(statement, "body"))
        elif statement.type == "expression_statement":
            call = named_parts(statement)[0]
            if call.type == "call_expression" and field(call, "function").type == "super":
                return statement
    return None


def _calls_super(block: Node) -> bool:
    pending = [block]
    while pending:
        node = pending.pop()
        if node.type == "call_expression" and field(node, "function").type == "super":
            return True
        if node.type != "class_body":
            pending += node.named_children
    return False
