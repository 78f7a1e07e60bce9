"""Tracks the values that a script's variables may have at one point in the script."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from hermes_tasks.policy.commands.command import HOME, MAX_VALUE_CHARS, OUR_PROCESS, UNKNOWN, extract_markers

FIELD_BREAK = "\ue004"
"""Separates the elements of an array, and the fields that an expansion is split into."""
MAX_VALUES = 16
_UNSET = "\ue005"
"""One of the values of a variable that only some branches of the script set."""

Values = tuple[str, ...]
"""A variable's possible values: several if that depends on the branch taken, and none if it is not set."""


class Variables:
    """The shell's variables, with scopes for branches, subshells and functions.

    The positional parameters are stored as an array named `@`.
    """

    def __init__(self) -> None:
        self._values: dict[str, Values] = {
            "HOME": (HOME,),
            "HERMES_HOME": (f"{HOME}/.hermes",),
            "PPID": (OUR_PROCESS,),
        }
        self._replaced: list[dict[str, Values]] = []
        self._locals: list[dict[str, Values]] = []

    def get(self, name: str) -> Values:
        return tuple(it for it in self._stored(name) if it != _UNSET)

    def may_be_unset(self, name: str) -> bool:
        return _UNSET in (self._stored(name) or [_UNSET])

    def _stored(self, name: str) -> Values:
        return self._values.get(name, ())

    def set(self, name: str, values: Iterable[str]) -> None:
        if self._replaced:
            self._replaced[-1].setdefault(name, self._stored(name))
        self._values[name] = _limit_values(values)

    def make_local(self, name: str) -> None:
        if self._locals:
            self._locals[-1].setdefault(name, self._stored(name))

    @contextmanager
    def branch(self) -> Iterator[Mapping[str, Values]]:
        """Enter code that may not run. Afterwards, a variable that it set may have its old or new values.

        Yield a mapping that fills with the old values of the variables that the code sets.
        """
        self._replaced.append({})
        yield self._replaced[-1]
        for name, old in self._replaced.pop().items():
            new, self._values[name] = self._stored(name), old
            self.set(name, [*(old or [_UNSET]), *new])

    @contextmanager
    def subshell(self) -> Iterator[None]:
        self._replaced.append({})
        yield
        self._values |= self._replaced.pop()

    @contextmanager
    def function(self) -> Iterator[None]:
        self._locals.append({})
        with self.branch():  # the function may return before an assignment
            yield
        self._values |= self._locals.pop()

    @contextmanager
    def temporarily(self, values: Mapping[str, Iterable[str]]) -> Iterator[None]:
        old = {name: self._stored(name) for name in values}
        self._values |= {name: _limit_values(it) for name, it in values.items()}
        yield
        self._values |= old


def _limit_values(values: Iterable[str]) -> Values:
    """Replace overlong values, and those beyond `MAX_VALUES`, with markers."""
    kept = tuple(
        dict.fromkeys(it if len(it) <= MAX_VALUE_CHARS else UNKNOWN + extract_markers(it) for it in values)
    )
    if len(kept) <= MAX_VALUES:
        return kept
    return tuple(dict.fromkeys([*kept[: MAX_VALUES - 1], UNKNOWN + extract_markers("".join(kept))]))
