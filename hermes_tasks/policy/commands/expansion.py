"""Expands the words of one command, once for each combination of values that its variables may have."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from hermes_tasks.policy.commands.command import HOME, UNKNOWN
from hermes_tasks.policy.commands.syntax import Parameter, Substitution, Text, Word
from hermes_tasks.policy.commands.table import load_table
from hermes_tasks.policy.commands.variables import FIELD_BREAK, MAX_VALUES, Values, Variables

_TILDE = re.compile(r"(^|(?<==))~([a-z_][\w-]*+)?(?=/|$)")
_BRACES = re.compile(r"\{([^{},]*+(?:,[^{},]*+){1,50})\}")
_MAX_BRACE_WORD_CHARS = 1000
_MAX_BRACE_RESULTS = 64
_EXPANDS = re.compile(r"[~{]")
_SPACE = re.compile(r"[ \t\n]+")

_Key = str | Substitution


class Expansion:
    """Collects the possible values of every variable and substitution in some words.

    Each substitution is simulated once, by the constructor.
    """

    def __init__(
        self,
        words: Iterable[Word],
        variables: Variables,
        substitute: Callable[[Substitution], Values],
        charge: Callable[[int], None],
    ) -> None:
        self._variables, self._substitute, self._charge = variables, substitute, charge
        self._choices: dict[_Key, Values] = {}
        for word in words:
            self._prepare(word)

    def variants(self) -> list["Variant"]:
        """Return a variant for each combination of values, or a sample if there are too many."""
        if not self._choices:
            return [Variant({}, set(), self._charge)]
        choices = {key: values for key, values in self._choices.items() if values}
        if math.prod(len(it) for it in choices.values() if it[1:]) <= MAX_VALUES:
            chosen = [dict(zip(choices, it, strict=True)) for it in product(*choices.values())]
        else:  # every value is still tried, but not every combination
            chosen = [
                {key: values[index % len(values)] for key, values in choices.items()}
                for index in range(max(map(len, choices.values())))
            ]
            chosen.append({key: UNKNOWN if values[1:] else values[0] for key, values in choices.items()})
        uncertain = {key for key, values in choices.items() if values[1:]}
        return [Variant(it, uncertain, self._charge) for it in chosen]

    def _prepare(self, word: Word) -> None:
        for part in word:
            if isinstance(part, Substitution):
                self._choices[part] = self._substitute(part)
            elif isinstance(part, Parameter):
                self._prepare(part.argument)
                name = _variable_name(part)
                self._choices[name] = tuple(
                    dict.fromkeys([*self._choices.get(name, ()), *self._values(part)])
                )
                if part.operator.endswith("="):
                    default = Variant({}, set(), self._charge).text(part.argument) or UNKNOWN
                    self._variables.set(name, [it or default for it in self._choices[name] or [""]])

    def _values(self, part: Parameter) -> Values:
        """Return a variable's possible values, including "" where the script relies on its being unset."""
        name = _variable_name(part)
        values = self._variables.get(name)
        if name == "@" or not self._variables.may_be_unset(name):
            return values
        if part.operator.endswith("+"):  # as in `git push ${force:+-f}`
            return (*(values or [UNKNOWN]), "")
        # A variable that may be "echo" or unset is a dry-run switch, as in `$run rm -r a`.
        return (*values, "") if values and (part.operator or "echo" in values) else values


class Variant:
    """Expands words with one chosen value for each variable and substitution.

    `uncertain` has the keys that could have had another value.
    """

    def __init__(self, chosen: dict[_Key, str], uncertain: set[_Key], charge: Callable[[int], None]) -> None:
        self._chosen, self._uncertain, self._charge = chosen, uncertain, charge

    def text(self, word: Word) -> str:
        """Expand a word without field splitting, as in an assignment."""
        return "".join(self._pieces(word, splits=False)).replace(FIELD_BREAK, " ")

    def fields(self, words: Iterable[Word]) -> list[str]:
        """Expand words with field splitting and brace expansion."""
        return [field for word in words for field in self._fields(word)]

    def command(self, words: list[Word]) -> list[str]:
        """Like `fields`, but replace a leading variable such as `$CC` with the program it usually names."""
        match words[:1]:
            case [[Parameter() as it] | [Text(text=""), Parameter() as it]] if (
                it.name not in self._chosen and not it.argument and it.name in load_table().variables
            ):
                return [*load_table().variables[it.name].split(), *self.fields(words[1:])]
        return self.fields(words)

    def _fields(self, word: Word) -> list[str]:
        if len(word) == 1 and isinstance(only := word[0], Text) and not _EXPANDS.search(only.text):
            return [only.text]
        text = "".join(self._pieces(word, splits=True))
        if not text:
            is_list = any(isinstance(it, Parameter) and "@" in (it.name, it.index) for it in word)
            return [""] if any(it.is_quoted for it in word) and not is_list else []
        fields = list(filter(None, text.split(FIELD_BREAK)))
        if "{" in text and any(isinstance(it, Text) and not it.is_quoted and "{" in it.text for it in word):
            return [it for field in fields for it in _expand_braces(field)]
        return fields

    def _pieces(self, word: Word, *, splits: bool) -> Iterator[str]:
        is_alone = sum(not isinstance(it, Text) or bool(it.text) for it in word) == 1
        for index, part in enumerate(word):
            if isinstance(part, Text):
                has_tilde = not (index or part.is_quoted) and "~" in part.text
                text = _TILDE.sub(_home, part.text) if has_tilde else part.text
                yield _SPACE.sub(FIELD_BREAK, text) if splits and not part.is_quoted else text
                continue
            is_split = splits and not part.is_quoted
            value: str | Word
            if isinstance(part, Substitution):
                value = self._chosen.get(part, UNKNOWN)
            else:
                value = self._parameter(part)
            if not isinstance(value, str):  # a default has quotes of its own, which decide how it is split
                value, is_split = "".join(self._pieces(value, splits=is_split)), False
            key = part if isinstance(part, Substitution) else part.name
            is_certain = key in self._chosen and key not in self._uncertain
            self._charge(len(value) // 10)
            # Treat a value that is only possibly empty as unknown. Scripts test for that before `rm -r
            # "$dir"/*`, and a false block could not be approved by anyone.
            if not (value or is_certain or is_alone):
                value = UNKNOWN
            yield _SPACE.sub(FIELD_BREAK, value) if is_split else value

    def _parameter(self, part: Parameter) -> str | Word:
        """Return a parameter's value, or the word to expand instead, as for `${name:-word}`."""
        # The value is edited, as in `${name%.txt}`.
        if part.argument and not part.operator:
            return UNKNOWN
        value = self._element(part)
        is_missing = value is None or (not value and part.operator.startswith(":"))
        match part.operator[-1:]:
            case "-" | "=" if is_missing:
                return part.argument
            case "+" if value is not None:
                return "" if is_missing else part.argument
            case "?" if is_missing:
                return UNKNOWN
        return UNKNOWN if value is None else value

    def _element(self, part: Parameter) -> str | None:
        value = self._chosen.get(_variable_name(part))
        if value is None or part.name == "@" or part.index == "@":
            return value
        if "*" in (part.name, part.index):
            return value.replace(FIELD_BREAK, " ")
        number = _number(part.name) - 1 if _is_positional(part.name) else _number(part.index or "0")
        elements = value.split(FIELD_BREAK) if value or not _is_positional(part.name) else []
        if number < len(elements):
            return elements[number]
        return UNKNOWN if UNKNOWN in value else None


def _variable_name(part: Parameter) -> str:
    return "@" if part.name == "*" or _is_positional(part.name) else part.name


def _is_positional(name: str) -> bool:
    return name.isdecimal() and _number(name) > 0


def _number(digits: str) -> int:
    return int(digits[:9])


def _home(tilde: re.Match[str]) -> str:
    return "/root" if tilde[2] == "root" else HOME


def _expand_braces(word: str) -> list[str]:
    done: list[str] = []
    pending = [word]
    while pending:
        word = pending.pop()
        has_room = len(word) <= _MAX_BRACE_WORD_CHARS and len(done) + len(pending) < _MAX_BRACE_RESULTS
        if has_room and (found := _BRACES.search(word)):
            pending += [word[: found.start()] + it + word[found.end() :] for it in found[1].split(",")[::-1]]
        else:
            done.append(word)
    return done
