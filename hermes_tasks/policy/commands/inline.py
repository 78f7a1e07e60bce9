"""Analyses inline code in languages other than Python, with the patterns in `programs.yaml`."""

import re
from typing import NamedTuple

from hermes_tasks.policy.commands.table import LanguageSpec

_STRING = re.compile(r"""(["'`])(.*?)\1""")


class InlineAnalysis(NamedTuple):
    """What `analyze` found in a piece of inline code."""

    commands: list[list[str]]
    """The commands that the code starts and that are written out in full."""
    acts: int
    """How many times the code starts any other process or deletes a directory tree."""
    written: list[str]


def analyze(code: str, language: LanguageSpec) -> InlineAnalysis:
    written = [it["path"] for it in language.writes.finditer(code)] if language.writes else []
    can_run = not language.imports or language.imports.search(code)
    calls = list(language.runs.finditer(code)) if language.runs and can_run else []
    rest = language.runs.sub(" ", code) if language.runs else code
    rest = language.imports.sub(" ", rest) if language.imports else rest
    is_all_seen = calls and not written and not (language.hides and language.hides.search(rest))
    rest = rest if is_all_seen else code
    acts = language.acts.findall(language.data.sub('""', rest) if language.data else rest)
    commands = [[text for _, text in _STRING.findall(it["words"])] for it in calls]
    return InlineAnalysis([it if it[1:] else ["sh", "-c", *it] for it in commands], len(acts), written)
