"""Replaces a program's types with spaces, which leaves JavaScript with the same line numbers.

This runs in a process that cannot open files, so the package must not import lazily. Keep its imports light.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from tree_sitter import Node

from hermes_tasks.codemode.typescript.classes import MODIFIERS, erase_member
from hermes_tasks.codemode.typescript.editor import SourceEditor
from hermes_tasks.codemode.typescript.enums import rewrite_enum
from hermes_tasks.codemode.typescript.errors import UnerasableError, get_line_number
from hermes_tasks.codemode.typescript.grammar import CASTS, field, parts
from hermes_tasks.codemode.typescript.modules import (
    TYPE_DECLARATIONS,
    erase_export,
    erase_import,
    erase_namespace,
)
from hermes_tasks.codemode.typescript.parsing import parse_program
from hermes_tasks.codemode.typescript.syntax_errors import MARKDOWN_FENCE_MESSAGE

__all__ = ["UnerasableError", "erase"]

_SHEBANG = re.compile(rb"\A#![^\n]*")
_MARKDOWN_FENCE = re.compile(rb"\s*```")
_BEGINS_A_STATEMENT = re.compile(rb"\{|<|(?:function|class|async)\b")

_TYPES = ("type_annotation", "asserts_annotation", "type_predicate_annotation", "type_parameters")
_SIGNATURES = ("method_signature", "abstract_method_signature", "index_signature")
_TIGHTER_THAN_CASTS = frozenset({"**", "*", "/", "%", "+", "-", "<<", ">>", ">>>"})
_LOOSER_THAN_CASTS = frozenset({"==", "!=", "===", "!==", "&", "^", "|", "&&", "||", "??"})

# A prefix that changes no value, needs no closing bracket, and forces what follows to parse as an expression.
_EXPRESSION_FOLLOWS = b" 0?0:"


def erase(source: str) -> str:
    """Return the JavaScript for `source`, which is the body of an async function in strict mode."""
    # JavaScript reads every line ending as \n, even in a template.
    text = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    code = _SHEBANG.sub(b"", text.encode(errors="surrogatepass"))
    if markdown_fence := _MARKDOWN_FENCE.match(code):  # a Markdown fence would parse as tagged templates
        raise UnerasableError(MARKDOWN_FENCE_MESSAGE, get_line_number(code, markdown_fence.end()))
    editor = SourceEditor(code)
    _Eraser(editor).walk(parse_program(editor))
    return editor.finish().decode(errors="surrogatepass")


class _Eraser:
    """Walks the syntax tree, and applies the rule in `_RULES` for each type of node.

    A rule takes a node and its parent, makes its edits, and returns the nodes that still need a visit.
    """

    def __init__(self, editor: SourceEditor) -> None:
        self.editor = editor
        self.enums_by_scope: defaultdict[int, dict[bytes, set[bytes]]] = defaultdict(dict)
        self.expression_starts: set[int] = set()
        """Offsets at which a line break or a `{` would not be read as the start of an expression."""

    def walk(self, root: Node) -> None:
        pending = [(root, root)]
        while pending:
            node, parent = pending.pop()
            kind = node.type
            rule = _RULES.get(kind)
            children = rule(self, node, parent) if rule else node.named_children
            holder = parent if kind == "export_statement" else node
            pending += [(it, holder) for it in reversed(children) if it.child_count]

    def blank(self, node: Node, parent: Node) -> list[Node]:
        if parent.type == "parenthesized_expression":  # the grammar allows Flow's casts
            raise self.editor.error_at(
                node, "Unexpected `:`. Follow parameters with `=>`, or cast with `as`."
            )
        self.editor.blank(node)
        return []

    def drop(self, node: Node, _: Node) -> list[Node]:
        self.editor.drop(node)
        return []

    def decorator(self, node: Node, _: Node) -> list[Node]:
        raise self.editor.error_at(node, "Decorators are not supported. Call the wrapping function yourself.")

    def enum(self, node: Node, scope: Node) -> list[Node]:
        return rewrite_enum(self.editor, node, self.enums_by_scope[scope.id])

    def strip_markers(self, node: Node, _: Node) -> list[Node]:
        """Erase the `?`, `!` and modifiers among a node's direct children."""
        kept = []
        for it in node.children:
            if it.type in ("?", "!", "abstract") or it.type in MODIFIERS:
                self.editor.blank(it)
            else:
                kept.append(it)
        return kept

    def parameters(self, node: Node, _: Node) -> list[Node]:
        """Erase a `this` parameter."""
        children = parts(node)
        first = children[1].child_by_field_name("pattern")
        if first is None or first.type != "this":
            return children
        last = children[2] if children[2].type == "," else children[1]
        self.editor.replace(children[1].start_byte, last.end_byte)
        return children[2:]

    def cast(self, node: Node, _: Node) -> list[Node]:
        operand, keyword, *_type = parts(node)
        self.editor.replace(keyword.start_byte, node.end_byte)
        return [operand]

    def binary(self, node: Node, _: Node) -> list[Node]:
        """Add the parentheses that a cast implied: `a + b as T * c` means `(a + b) * c`."""
        operand = cast = field(node, "left")
        if cast.type in CASTS and field(node, "operator").type in _TIGHTER_THAN_CASTS:
            while operand.type in CASTS or operand.type == "non_null_expression":
                operand = operand.children[0]
            operator = operand.child_by_field_name("operator")
            if operator and operator.type not in _LOOSER_THAN_CASTS:
                lead = _EXPRESSION_FOLLOWS if cast.start_byte in self.expression_starts else b""
                self.editor.insert(cast.start_byte, lead + b"(")
                self.editor.insert(cast.end_byte, b")")
        return node.named_children

    def assertion(self, node: Node, _: Node) -> list[Node]:
        """Erase the `<T>` of `<T>x`."""
        brackets, operand = parts(node)
        is_misleading = node.start_byte in self.expression_starts and (
            self.editor.breaks_line(node.start_byte, operand.start_byte)
            or _BEGINS_A_STATEMENT.match(self.editor.code, operand.start_byte)
        )
        self.editor.blank(brackets, _EXPRESSION_FOLLOWS if is_misleading else b"")
        return [operand]

    def statement(self, node: Node, _: Node) -> list[Node]:
        children = node.named_children
        self.expression_starts.update(it.start_byte for it in children)
        return children

    def arrow(self, node: Node, _: Node) -> list[Node]:
        """Move an arrow function's parentheses outwards over types that span lines.

        JavaScript allows no line break after `async` or `return`, or before `=>`.
        """
        editor, children = self.editor, node.named_children
        self.expression_starts.add(field(node, "body").start_byte)
        parameters = node.child_by_field_name("parameters")
        if parameters is None:
            return children
        start, end = parameters.start_byte, parameters.end_byte
        generics, returned = map(node.child_by_field_name, ("type_parameters", "return_type"))
        if generics and editor.breaks_line(generics.start_byte, start):
            editor.insert(generics.start_byte, b"(")
            editor.replace(start, start + 1)
        if returned and editor.breaks_line(end, returned.end_byte):
            editor.replace(end - 1, end)
            editor.insert(returned.end_byte, b")")
        return children


_RULES: dict[str, Callable[[_Eraser, Node, Node], list[Node]]] = {
    **dict.fromkeys((*_TYPES, "type_arguments", "implements_clause"), _Eraser.blank),
    **dict.fromkeys((*TYPE_DECLARATIONS, *_SIGNATURES), _Eraser.drop),
    **dict.fromkeys(CASTS, _Eraser.cast),
    **dict.fromkeys(
        ("required_parameter", "optional_parameter", "variable_declarator"), _Eraser.strip_markers
    ),
    **dict.fromkeys(("non_null_expression", "abstract_class_declaration"), _Eraser.strip_markers),
    **dict.fromkeys(("expression_statement", "return_statement"), _Eraser.statement),
    **dict.fromkeys(("throw_statement", "yield_expression"), _Eraser.statement),
    **dict.fromkeys(
        ("public_field_definition", "method_definition"),
        lambda eraser, node, body: erase_member(eraser.editor, node, body),
    ),
    **dict.fromkeys(
        ("import_statement", "import_alias"), lambda eraser, node, _: erase_import(eraser.editor, node)
    ),
    **dict.fromkeys(
        ("internal_module", "module"), lambda eraser, node, _: erase_namespace(eraser.editor, node)
    ),
    "export_statement": lambda eraser, node, _: erase_export(eraser.editor, node),
    "arrow_function": _Eraser.arrow,
    "binary_expression": _Eraser.binary,
    "decorator": _Eraser.decorator,
    "enum_declaration": _Eraser.enum,
    "formal_parameters": _Eraser.parameters,
    "type_assertion": _Eraser.assertion,
}
