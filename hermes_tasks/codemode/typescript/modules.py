"""Erases imports, exports and namespaces. A program may use only those that have no effect at run time."""

from tree_sitter import Node

from hermes_tasks.codemode.typescript.editor import SourceEditor
from hermes_tasks.codemode.typescript.grammar import named_parts, parts

TYPE_DECLARATIONS = frozenset(
    {"interface_declaration", "type_alias_declaration", "ambient_declaration", "function_signature"}
)
_WRAPPERS = frozenset({"statement_block", "expression_statement", "export_statement"})

_IMPORT = "There are no modules to import. Use the global `api` and JavaScript's built-in objects."
_DEFAULT = "A program exports nothing. Write its statements at the top level, and `return` the result."
_NAMESPACE = "A namespace can hold only types. Move its values to the top level, or into a plain object."


def erase_import(editor: SourceEditor, node: Node) -> list[Node]:
    if node.type == "import_alias":
        raise editor.error_at(node, "`import A = B.C` is not supported. Write `const A =` or `type A =`.")
    if not _names_only_types(node):
        raise editor.error_at(node, _IMPORT)
    editor.drop(node)
    return []


def erase_export(editor: SourceEditor, node: Node) -> list[Node]:
    children = parts(node)
    declaration = node.child_by_field_name("declaration")
    if declaration and declaration.type in TYPE_DECLARATIONS:
        editor.drop(node)
        return []
    if any(it.type in ("default", "=") for it in children):
        raise editor.error_at(node, _DEFAULT)
    if declaration:
        editor.drop(children[0])
        return [it for it in children if it.is_named]
    is_star_of_types = editor.text(node).startswith(b"export type *")
    if node.child_by_field_name("source") and not is_star_of_types and not _names_only_types(node):
        raise editor.error_at(node, _IMPORT)
    editor.drop(node)
    return []


def erase_namespace(editor: SourceEditor, node: Node) -> list[Node]:
    pending = [node]
    while pending:
        it = pending.pop()
        if it.type in ("internal_module", "module"):
            pending += named_parts(it)[1:]
        elif it.type in _WRAPPERS:
            pending += named_parts(it)
        elif it.type not in TYPE_DECLARATIONS and it.type != "empty_statement":
            raise editor.error_at(node, _NAMESPACE)
    editor.drop(node)
    return []


def _names_only_types(statement: Node) -> bool:
    clause = parts(statement)[1]
    if clause.type == "import_clause":
        clause = parts(clause)[0]
    if clause.type in ("named_imports", "export_clause"):
        return all(parts(it)[0].type == "type" for it in named_parts(clause))
    return clause.type == "type"
