"""Loads `programs.yaml` and `rules.yaml`. The comments in those files explain the fields of these models."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Annotated, Literal

import yaml
from pydantic import BeforeValidator

from hermes_tasks.config.fields import Section
from hermes_tasks.config.security import CommandRule, Pattern
from hermes_tasks.policy.commands.command import ExpandedCommand
from hermes_tasks.policy.paths import CREDENTIALS, START_UP, SYSTEM

Words = Annotated[frozenset[str], BeforeValidator(str.split)]
_MAX_HOOK_CHARS = 300
# Strings, quoted names and comments. `/*! */` is not a comment, because MySQL runs its content.
_SQL_NOISE = re.compile(r"""(?s)'[^']*'|("[^"]*")|(?:(?<=\s)--|^--\s)[^\n]*|/\*(?!!)(?:(?!/\*|\*/).)*+\*/""")


def rule_matches(rule: CommandRule, command: ExpandedCommand) -> bool:
    """Return whether the command meets the rule's conditions, apart from `programs` and `path`."""
    return (
        all(any(map(wanted.fullmatch, command.flags)) for wanted in rule.flags)
        and not (rule.unless and any(map(rule.unless.fullmatch, command.flags)))
        and (rule.operands is None or bool(rule.operands.search(" ".join(command.operands))))
        and (rule.arguments is None or bool(rule.arguments.search(" ".join(command.arguments))))
        and _matches_any(rule.statement, _sql_statements(command))
    )


class WrapperSpec(Section):
    """How a program such as `sudo` or `xargs` runs another command."""

    after: Pattern | None = None
    operands: int = 0
    operand_options: Words = frozenset()
    interpreter: str | None = None
    as_script: bool = False
    keys: Pattern | None = None
    is_remote: bool = False
    adds_names: bool = False
    opens_shell: bool = False
    unless: Words = frozenset()


class ProgramSpec(Section):
    """A program's options, and what it runs, writes and prints."""

    valued: Words = frozenset()
    wraps: WrapperSpec | None = None
    language: str | None = None
    code: Words = frozenset()
    only_checks: Words = frozenset()
    writes: Literal["operands", "first", "last", "moves", "of"] | None = None
    writes_unless: Words = frozenset()
    writes_with: Words = frozenset()
    writes_to: Words = frozenset()
    keeps_content: bool = False
    downloads: bool = False
    lists: Pattern | None = None
    finds_one: Pattern | None = None
    decodes: Pattern | None = None


class LanguageSpec(Section):
    """The patterns that find risky calls in a language's inline code."""

    acts: Pattern
    data: Pattern | None = None
    writes: Pattern | None = None
    runs: Pattern | None = None
    imports: Pattern | None = None
    hides: Pattern | None = None


class ProgramTable(Section):
    """The content of `programs.yaml`, and the built-in rules."""

    programs: dict[str, ProgramSpec]
    hooks: dict[str, Pattern]
    variables: dict[str, str]
    languages: dict[str, LanguageSpec]

    def program(self, name: str) -> ProgramSpec:
        """Return a program's entry, or an empty one. A name such as `python3.12` finds `python`."""
        return self._by_name.get(name) or self._by_name.get(name.rstrip("0123456789.")) or _ORDINARY

    def is_hook(self, command: ExpandedCommand) -> bool:
        """Return whether the command only prints shell setup code, as `pyenv init -` does."""
        if not (hook := self._hooks_by_name.get(command.program)):
            return False
        return len(words := " ".join(command.arguments)) <= _MAX_HOOK_CHARS and bool(hook.fullmatch(words))

    @cached_property
    def rules(self) -> dict[str, CommandRule]:
        parts, rules = _read("rules").split("\n---\n")
        paths = {"system": SYSTEM, "credentials": CREDENTIALS, "start_up": START_UP}
        for name, pattern in (_load(parts) | paths).items():
            rules = rules.replace(f"{{{name}}}", pattern)
        return {name: CommandRule(**it) for name, it in _load(rules).items()}

    @cached_property
    def _by_name(self) -> dict[str, ProgramSpec]:
        return {name: program for names, program in self.programs.items() for name in names.split()}

    @cached_property
    def _hooks_by_name(self) -> dict[str, Pattern]:
        return {name: hook for names, hook in self.hooks.items() for name in names.split()}


_ORDINARY = ProgramSpec.model_construct()
_load = partial(yaml.load, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@cache
def load_table() -> ProgramTable:
    return ProgramTable(**_load(_read("programs")))


def _read(name: str) -> str:
    return (files(__package__) / f"{name}.yaml").read_text(encoding="utf-8")


def _matches_any(pattern: Pattern | None, texts: Iterable[str]) -> bool:
    return pattern is None or any(map(pattern.search, texts))


def _sql_statements(command: ExpandedCommand) -> Iterator[str]:
    for text in (*command.arguments, command.stdin):
        yield from _SQL_NOISE.sub(lambda it: " name " if it[1] else " ", text).split(";")
