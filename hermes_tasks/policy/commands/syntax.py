"""The syntax tree of a shell script. It keeps only what decides which commands run, and their words."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

DECLARATIONS = ("declare", "export", "local", "readonly", "typeset")
"""The commands whose arguments are assignments."""


@dataclass(slots=True)
class Text:
    """A literal part of a word."""

    text: str
    is_quoted: bool


@dataclass(slots=True)
class Parameter:
    """`${name[index]<operator><argument>}`. Arithmetic, and forms such as `${#name}`, have no name."""

    name: str
    is_quoted: bool
    index: str = ""
    operator: str = ""
    argument: "Word" = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Substitution:
    """`$(body)`, `<(body)` or `>(body)`."""

    sign: str
    body: "Block"
    is_quoted: bool


Word: TypeAlias = list[Text | Parameter | Substitution]


@dataclass(slots=True)
class Assignment:
    name: str
    operator: Literal["=", "+=", "[]="]
    words: list[Word]
    is_array: bool = False


@dataclass(slots=True)
class Redirect:
    descriptor: str
    operator: str
    word: Word
    """The target, or the body of a here-document."""


@dataclass(slots=True)
class Simple:
    """A simple command: assignments, words and redirections."""

    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)
    source: str = ""
    """The assignments and words as they were written. Empty if a redirection comes before their end."""


@dataclass(slots=True)
class Block:
    """A sequence of statements. An `optional` block may not run, and a `background` one is not waited for."""

    statements: list["Statement"]
    kind: Literal["plain", "optional", "subshell", "background"] = "plain"


@dataclass(slots=True)
class Chain:
    """Statements joined by `&&` and `||`. Each is paired with the operator before it."""

    members: list[tuple[str, "Statement"]]


@dataclass(slots=True)
class Pipeline:
    stages: list["Statement"]


@dataclass(slots=True)
class Loop:
    """A loop of any kind. Only `for` and `select` have a variable."""

    body: "Statement"
    size: int
    """The length of the body's source, which is the cost of walking it again."""
    variable: str = ""
    words: list[Word] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Function:
    name: str
    body: "Statement"
    source: str
    is_alias: bool = False


@dataclass(slots=True)
class Redirected:
    """A compound command with redirections, such as `{ a; b; } > file`."""

    body: "Statement"
    redirects: list[Redirect]


@dataclass(slots=True)
class Expression:
    """Words that are expanded but not run, as in `[[ ]]`, `(( ))` and the patterns of `case`."""

    words: list[Word]


Statement: TypeAlias = Simple | Block | Chain | Pipeline | Loop | Function | Redirected | Expression
