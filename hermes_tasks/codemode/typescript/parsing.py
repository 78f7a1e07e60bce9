"""Parses a program as the TypeScript compiler would, working around the gaps in tree-sitter's grammar.

The parser gets a copy in which the constructs that it would misread are disguised. The copy keeps every
offset, so its tree also describes the original.
"""

import re

from tree_sitter import Node

from hermes_tasks.codemode.typescript.ambiguities import find_corrections
from hermes_tasks.codemode.typescript.editor import SourceEditor, blank_out
from hermes_tasks.codemode.typescript.grammar import parse
from hermes_tasks.codemode.typescript.syntax_errors import build_syntax_error

# One correction can uncover another. A fixed number of rounds keeps the time linear.
_MAX_ROUNDS = 6

# These also apply inside strings, comments and regular expressions, so none may change where such a token
# ends.
_AS_SPACES = re.compile(
    rb"""
      \xc2\xa0 | \xe1\x9a\x80 | \xe2\x80[\x80-\x8a\xaf] | \xe2\x81\x9f | \xe3\x80\x80 | \xef\xbb\xbf  # spaces
    | (?<=[<,]) \s*+ (?:in[ ]out|in|out) (?=[ ][A-Z])  # variance
    | (?<=export[ ]) type (?=[ ]\*)
    """,
    re.VERBOSE,
)
_AS_NAMES = re.compile(
    rb"""
      \0 | \xed[\xa0-\xbf][\x80-\xbf]  # a lone surrogate
    | \b import \( (?:"[\w@.:/-]*"|'[\w@.:/-]*') \) (?=\.)
    | \[ \w++:[ ]?(?:string|number|symbol) \] (?=:)  # an index signature
    | \b (?:  # words that are not keywords here
          (?:using|abstract|accessor) (?=[ ]*[-+/%<>!&|.,;:=?()\]}\n]|\[|[ ](?:of|in)[ ])
        | (?:unique|keyof|infer|asserts|readonly) (?=[ ]*[.,;:=?)\]}]|[ ](?:of|in)[ ])
        | (?:in|instanceof|any|boolean|never|number|object|string|symbol|unknown) (?=\??:)
    )
    """,
    re.VERBOSE,
)


def parse_program(editor: SourceEditor) -> Node:
    """Return the program's syntax tree.

    Types that had to be hidden from the parser are erased in `editor`.
    """
    parser_input = _AS_SPACES.sub(lambda it: blank_out(it[0]), editor.code)
    parser_input = _AS_NAMES.sub(lambda it: b"_" * len(it[0]), parser_input)
    root = parse(parser_input)
    for _ in range(_MAX_ROUNDS):
        input_editor = SourceEditor(parser_input)
        for start, end, text, is_erased in find_corrections(parser_input, root):
            input_editor.replace(start, end, text)
            if is_erased:
                editor.replace(start, end, text)
        before, parser_input = parser_input, input_editor.finish()
        if parser_input == before:
            break
        root = parse(parser_input)
    if root.has_error:
        raise build_syntax_error(editor.code, parser_input, root)
    return root
