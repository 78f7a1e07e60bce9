"""The tree-sitter grammars, and helpers for reading their trees.

Nothing in this package asks a node for its parent or sibling, because tree-sitter finds those by walking from
the root.
"""

from typing import NamedTuple

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

TYPESCRIPT = Language(tree_sitter_typescript.language_typescript())
TSX = Language(tree_sitter_typescript.language_tsx())

CASTS = ("as_expression", "satisfies_expression")
_ATOMS = frozenset({"string", "regex"})


class Token(NamedTuple):
    kind: str
    start: int
    end: int
    parent: Node


def parse(code: bytes, language: Language = TYPESCRIPT) -> Node:
    return Parser(language).parse(code).root_node


def parts(node: Node) -> list[Node]:
    """Return a node's children, without comments."""
    return [it for it in node.children if not it.is_extra]


def named_parts(node: Node) -> list[Node]:
    return [it for it in node.named_children if not it.is_extra]


def field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    if child is None:
        raise LookupError(f"The grammar's {node.type} has no {name}.")
    return child


def tokens(root: Node) -> list[Token]:
    """Return the tree's leaves in order, without comments."""
    found, pending = [], [(root, root)]
    while pending:
        node, parent = pending.pop()
        kind = node.type
        if node.child_count and kind not in _ATOMS:
            pending += [(it, node) for it in reversed(node.children)]
        elif kind != "comment" and node.start_byte < node.end_byte:
            found.append(Token(kind, node.start_byte, node.end_byte, parent))
    return found
