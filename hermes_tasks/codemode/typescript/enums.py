"""Rewrites an enum, on the same lines, as statements that build the object that the compiler would build."""

import re

from tree_sitter import Node

from hermes_tasks.codemode.typescript.editor import SourceEditor
from hermes_tasks.codemode.typescript.grammar import field, parts

_NAME = re.compile(rb"[A-Za-z_$\x80-\xff][\w$\x80-\xff]*")
_RESERVED = frozenset(
    b"""arguments await break case catch class const continue debugger default delete do else enum eval export
    extends false finally for function if implements import in instanceof interface let new null package
    private protected public return static super switch this throw true try typeof var void while with
    yield""".split()
)
# The members are constants in an inner block, where they can refer to each other and shadow the enum's name.
_OPENING = (
    b"{const $$enum=%b;let $$last=-1;const $$member=(name,value)=>"
    b'{$$enum[name]=value;if(typeof value!=="string")$$enum[value]=name;return $$last=value};{'
)


def rewrite_enum(editor: SourceEditor, node: Node, earlier: dict[bytes, set[bytes]]) -> list[Node]:
    """Rewrite an enum, and return its initializers, which still need a visit.

    `earlier` has the members of the enums already seen in this scope, because enums with the same name merge.
    """
    name, body = editor.text(field(node, "name")), field(node, "body")
    members = [it for it in parts(body) if it.is_named]
    if name in earlier:
        own = {_get_variable_name(editor, it.child_by_field_name("name") or it) for it in members}
        inherited = earlier[name].intersection(_NAME.findall(editor.text(body))) - own
        opening = b";" + _OPENING % name + b"const{%b}=$$enum;" % b",".join(sorted(inherited))
    else:
        opening = b"let %b={};" % name + _OPENING % name
    editor.replace(node.start_byte, body.start_byte + 1, opening)
    editor.replace(body.end_byte - 1, body.end_byte, b"}}")
    for it in body.children:
        if it.type == ",":
            editor.blank(it)
    variables = earlier.setdefault(name, set())
    return [value for it in members if (value := _rewrite_member(editor, it, variables))]


def _rewrite_member(editor: SourceEditor, member: Node, variables: set[bytes]) -> Node | None:
    name = member.child_by_field_name("name") or member
    if name.type not in ("property_identifier", "string"):
        raise editor.error_at(name, "Name an enum's member with an identifier or a string.")
    key = editor.text(name) if name.type == "string" else b'"%b"' % editor.text(name)
    call = b"$$member(%b," % key.replace(b"\\\n", b"")
    if variable := _get_variable_name(editor, name):
        variables.add(variable)
        call = b"const %b=%b" % (variable, call)
    value = member.child_by_field_name("value")
    if value is None:
        editor.blank(member, call + b"$$last+1);")
    else:
        editor.replace(member.start_byte, value.start_byte, call)
        editor.insert(member.end_byte, b");")
    return value


def _get_variable_name(editor: SourceEditor, name: Node) -> bytes | None:
    """Return the name of the constant for a member, or None if its name is not a valid variable name."""
    text = editor.text(name)
    if name.type == "string":
        text = text[1:-1] if text.isascii() else b""
    return text if _NAME.fullmatch(text) and text not in _RESERVED else None
