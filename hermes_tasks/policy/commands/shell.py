"""Walks a shell script in execution order, and passes each command in it to the analysis."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import dropwhile
from typing import Protocol

from hermes_tasks.policy.commands import syntax
from hermes_tasks.policy.commands.builtins import run_builtin
from hermes_tasks.policy.commands.command import MANY, UNKNOWN, extract_markers, sample_paths
from hermes_tasks.policy.commands.expansion import Expansion, Variant
from hermes_tasks.policy.commands.filesystem import SimulatedFiles
from hermes_tasks.policy.commands.parsing import parse
from hermes_tasks.policy.commands.variables import FIELD_BREAK, Values, Variables

_MAX_REPEATED_CHARS = 100_000
"""How many characters of loops and functions may be walked again with other values.

Beyond this limit, loop variables and function arguments are treated as unknown.
"""
_MAX_CALL_DEPTH = 8
_MAX_DEFINITIONS = 4
_TESTS_SOMETHING = re.compile(r"\b(if|case|for|read|test|return)\b|\[|\(\(")


class Simulator(Protocol):
    """What the walker needs from `CommandAnalysis`, which cannot be imported here without a cycle."""

    files: SimulatedFiles

    def execute(self, words: list[str], stdin: str, source: str) -> str:
        """Check a command, and return its predicted output."""

    def charge(self, characters: int) -> None:
        """Account for work. Raise if the budget has run out or the call has been cancelled."""

    def assume_later_call(self) -> AbstractContextManager[None]:
        """Simulate a call from a later command: the directory is unknown, and unknown names are tolerated."""

    def write(self, path: str, text: str, *, appends: bool = False) -> None: ...

    def report(self, rule: str) -> None:
        """Record a rule that the script matches by its structure alone, as a fork bomb does."""


class ShellWalker:
    """An abstract interpreter for bash.

    It takes every branch, tracks the values that each variable may have, and passes predicted output along
    pipes. Most methods take a statement's standard input and return its predicted output.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.variables = Variables()
        self._simulator = simulator
        self._functions: dict[str, list[syntax.Function]] = {}
        """The latest definitions of each name. Which one is in effect may depend on the branch taken."""
        self._defined: dict[syntax.Function, None] = {}
        """The functions that the current script defines, as an ordered set."""
        self._calls: dict[syntax.Function, int] = {}
        """Each running function, with the number of forks around its call. This detects fork bombs."""
        self._unchecked: dict[syntax.Function, bool] = {}
        """Functions still to be walked: False if never called, True if a call to one was not followed."""
        self._repetition_left = _MAX_REPEATED_CHARS
        self._forks = self._loops = 0

    def run(
        self, script: str, stdin: str = "", parameters: Sequence[str] = (), *, may_be_prose: bool = False
    ) -> str:
        """Parse and walk a script, and return its output.

        `parameters` starts with `$0`. With `may_be_prose`, a syntax error is not reported.
        """
        self._simulator.charge(len(script))
        parsed = parse(script, lambda: self._simulator.charge(0))
        outer = self._defined, self._unchecked
        self._defined, self._unchecked = {}, {}
        given = {"0": parameters[:1], "@": [FIELD_BREAK.join(parameters[1:])]} if parameters else {}
        with self.variables.temporarily(given):
            output = self._statement(parsed.body, stdin)
        if parsed.has_error:
            if not may_be_prose:
                self._simulator.report("unparsed")
            # An unclosed quote may hide commands. Check each piece too, so that a syntax error cannot turn a
            # blocked command into one that can be approved.
            for piece in dict.fromkeys(re.split(r"[\n;]|&&|\|\|", script)):
                self._statement(parse(piece).body, "")
        self._check_remaining_functions(stdin)
        self._defined, self._unchecked = outer
        return output

    def _check_remaining_functions(self, stdin: str) -> None:
        """Walk each function with unknown arguments, because it stays defined for later commands."""
        checked = set()
        while self._unchecked:
            function, is_called = self._unchecked.popitem()
            if (function, is_called) not in checked:
                checked.add((function, is_called))
                self._walk_alone(function, (UNKNOWN,) if is_called else (), stdin)
        # These were checked with their actual arguments, but a default such as `${1:--f}` may not have been
        # used.
        with self._simulator.assume_later_call():
            for function in [it for it in self._defined if (it, False) not in checked]:
                self._walk_alone(function, (), stdin)

    def _walk_alone(self, function: syntax.Function, arguments: Values, stdin: str) -> None:
        # Also try an alias with no arguments: given one, a command such as `sh` would not read its input.
        with self._subshell():
            self._walk_function(function, (*arguments, "") if function.is_alias else arguments, stdin)

    def _statement(self, node: syntax.Statement, stdin: str) -> str:
        match node:
            case syntax.Simple():
                return self._simple(node, stdin)
            case syntax.Block():
                with self._scope_of(node):
                    return _join_outputs([self._statement(it, stdin) for it in node.statements])
            case syntax.Chain():
                return _join_outputs(self._chain(node, stdin))
            case syntax.Pipeline():
                with self._forked():
                    for stage in node.stages:
                        with self.variables.branch():  # only some shells keep the last stage's variables
                            stdin = self._statement(stage, stdin)
                return stdin
            case syntax.Loop():
                return self._loop(node, stdin)
            case syntax.Redirected():
                return self._redirected(node, stdin)
            case syntax.Function():
                self._define(node)
            case syntax.Expression():
                self._expand(node.words, stdin)
        return ""

    def _scope_of(self, block: syntax.Block) -> AbstractContextManager[object]:
        match block.kind:
            case "optional":
                return self.variables.branch()
            case "subshell":
                return self._subshell()
            case "background":
                return self._in_background()
        return nullcontext()

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        with self._simulator.files.restoring_cwd(), self.variables.subshell():
            yield

    @contextmanager
    def _forked(self) -> Iterator[None]:
        self._forks += 1
        yield
        self._forks -= 1

    @contextmanager
    def _in_background(self) -> Iterator[None]:
        with self._forked(), self._subshell():
            yield

    def _chain(self, chain: syntax.Chain, stdin: str) -> list[str]:
        """Walk a list of `&&` and `||`, and return the output of each alternative between two `||`."""
        parts: list[list[syntax.Statement]] = [[]]
        for operator, statement in chain.members[1:]:
            if operator == "||":  # in `a || b && c`, c may run although b did not
                parts.append([syntax.Block([statement], "optional")])
            else:
                parts[-1].append(statement)
        first = self._statement(chain.members[0][1], stdin)
        outputs = [self._statement(syntax.Block(it, "optional"), stdin) for it in parts]
        return [_join_outputs([first, outputs[0]]), *outputs[1:]]

    def _can_repeat(self, characters: int) -> bool:
        """Take `characters` from the budget for repeated walking, and return whether they fitted."""
        if characters > self._repetition_left:
            return False
        self._repetition_left -= characters
        return True

    def _loop(self, loop: syntax.Loop, stdin: str) -> str:
        words = [it for variant in self._expand(loop.words, stdin) for it in variant.fields(loop.words)]
        values = list(dict.fromkeys(MANY if MANY in it or it == "*" else it for it in words)) or [UNKNOWN]
        if not self._can_repeat(loop.size * (len(values) - 1)):
            # Walk an inner loop only once, or the iterations of nested loops would multiply.
            values = [*([] if self._loops else sample_paths(values)), MANY if MANY in values else UNKNOWN]
        self._loops += 1
        with self.variables.branch() as replaced:
            outputs = [self._iteration(loop, value, stdin) for value in values]
            # Walk once more, because a later iteration sees what an earlier one assigned.
            if replaced.keys() - {loop.variable} and self._can_repeat(loop.size):
                outputs.append(self._iteration(loop, values[-1], stdin))
        self._loops -= 1
        return _join_outputs(dict.fromkeys(outputs))

    def _iteration(self, loop: syntax.Loop, value: str, stdin: str) -> str:
        with self.variables.branch():  # the loop may end after any iteration
            if loop.variable:
                self.variables.set(loop.variable, [value])
            return self._statement(loop.body, stdin)

    def _define(self, function: syntax.Function) -> None:
        earlier = [it for it in self._functions.get(function.name, []) if it is not function]
        self._functions[function.name] = [*earlier, function][-_MAX_DEFINITIONS:]
        self._defined[function] = None
        self._unchecked.setdefault(function, False)

    def _call(self, function: syntax.Function, arguments: list[str], stdin: str) -> str:
        if function in self._calls and function.is_alias:
            return UNKNOWN
        self._simulator.charge(len(function.source) // 100)
        if self._forks > self._calls.get(function, self._forks) and not _TESTS_SOMETHING.search(
            function.source
        ):
            self._simulator.report("fork_bomb")
        is_too_deep = function in self._calls or len(self._calls) >= _MAX_CALL_DEPTH
        if is_too_deep or not self._can_repeat(len(function.source)):
            self._unchecked[function] = True
            return UNKNOWN
        if not self._unchecked.get(function):
            self._unchecked.pop(function, None)
        return self._walk_function(function, (FIELD_BREAK.join(arguments),), stdin)

    def _walk_function(self, function: syntax.Function, arguments: Values, stdin: str) -> str:
        self._calls[function] = self._forks
        with self.variables.temporarily({"@": arguments}), self.variables.function():
            output = self._statement(function.body, stdin)
        self._calls.pop(function, None)
        return output

    def _expand(self, words: Iterable[syntax.Word], stdin: str) -> list[Variant]:
        return Expansion(
            words, self.variables, lambda it: self._substitute(it, stdin), self._simulator.charge
        ).variants()

    def _substitute(self, substitution: syntax.Substitution, stdin: str) -> Values:
        """Return the possible values of `$(...)`, or a path for `<(...)` and `>(...)`."""
        with self._subshell():
            match substitution.body.statements:
                case [syntax.Chain() as chain] if substitution.sign == "$":
                    outputs = list(filter(None, self._chain(chain, stdin))) or [""]
                case _:
                    outputs = [self._statement(substitution.body, stdin)]
        if substitution.sign != "$":
            return (self._simulator.files.pipe(outputs[0]),)
        return tuple(dict.fromkeys(it.rstrip("\n") for it in outputs))

    def _redirected(self, node: syntax.Redirected, stdin: str) -> str:
        variants = self._expand(_redirect_words(node.redirects), stdin)
        stdin = _join_outputs(dict.fromkeys(self._input(node.redirects, it, stdin) for it in variants))
        output = self._statement(node.body, stdin)
        return _merge_alternatives([self._output(node.redirects, it, output) for it in variants])

    def _input(self, redirects: list[syntax.Redirect], variant: Variant, stdin: str) -> str:
        """Return a command's standard input after its redirections."""
        inputs = []
        for redirect in redirects:
            if redirect.operator.startswith("<") and redirect.operator != "<&":
                text = variant.text(redirect.word)
                inputs.append(text if "<<" in redirect.operator else self._simulator.files.read(text))
        # Any descriptor may be read, as in `bash /dev/fd/3 3<<EOF`.
        return _join_outputs(inputs) if inputs else stdin

    def _output(self, redirects: list[syntax.Redirect], variant: Variant, output: str) -> str:
        """Apply a command's output redirections, and return the output that may still be passed on."""
        passed_on = output
        for redirect in redirects:
            if reader := _output_substitution(redirect):
                self._substitute(reader, output)
            elif ">" in redirect.operator:
                path = variant.text(redirect.word)
                if redirect.operator != ">&" or not re.fullmatch(r"\d*-?", path):
                    self._simulator.write(path, output, appends=">>" in redirect.operator)
                if path == "/dev/null" and redirect.descriptor in ("", "1"):
                    passed_on = ""
        return passed_on

    def _simple(self, command: syntax.Simple, stdin: str) -> str:
        variants = self._expand([*command.words, *_redirect_words(command.redirects)], stdin)
        commands = [it.command(command.words) for it in variants]
        name = commands[0][0] if commands[0] else ""
        if name in ("local", "declare", "typeset") and "-g" not in commands[0]:
            for variable in (*commands[0][1:], *(it.name for it in command.assignments)):
                self.variables.make_local(variable)
        is_kept = not (name and command.assignments) or name in syntax.DECLARATIONS
        names = [it.name for it in command.assignments]
        scope: AbstractContextManager[None] = nullcontext()
        if not is_kept:  # as in `A=b command`, where the assignment ends with the command
            scope = self.variables.temporarily({it: self.variables.get(it) for it in names})
        with scope:
            for assignment in command.assignments:
                self._assign(assignment, stdin)
                if is_kept and "-n" in commands[0]:  # a nameref: each name now changes with the other
                    for variable in (assignment.name, *self.variables.get(assignment.name)):
                        self.variables.set(variable, [UNKNOWN])
            outputs = []
            for variant, words in zip(variants, commands, strict=True):
                given = self._input(command.redirects, variant, stdin)
                with self.variables.branch() if variants[1:] else nullcontext():
                    if words:
                        output = self._execute(words, given, command.source)
                    else:  # it may be `$(<file)`, which outputs the file
                        output = given if given != stdin else ""
                outputs.append(self._output(command.redirects, variant, output))
        return _merge_alternatives(outputs)

    def _execute(self, words: list[str], stdin: str, source: str) -> str:
        builtin = _strip_prefixes(words, "builtin", "command")
        run_builtin(builtin, stdin, self.variables, is_in_loop=bool(self._loops))
        match builtin:
            case ["alias", *definitions]:
                for name, _, text in (it.partition("=") for it in definitions if "=" in it):
                    self._define(syntax.Function(name, parse(f'{text} "$@"').body, text, is_alias=True))
            case ["export", "-f", *names]:  # for a program such as `parallel`, whose calls are not followed
                self._unchecked |= {it: True for name in names for it in self._functions.get(name, [])}
        output = self._simulator.execute(words, stdin, source)
        name, *arguments = _strip_prefixes(words, "time", "-p", "coproc") or words
        if functions := self._functions.get(name):
            outputs = [self._call(it, arguments, stdin) for it in functions]
            # Keep the output of the program with that name too, since the definition may not have run.
            return _join_outputs([*outputs, output if output != UNKNOWN else ""])
        return output

    def _assign(self, assignment: syntax.Assignment, stdin: str) -> None:
        name, words = assignment.name, assignment.words
        values = [
            FIELD_BREAK.join(it.fields(words)) if assignment.is_array else it.text(words[-1])
            for it in self._expand(words, stdin)
        ]
        if assignment.operator == "[]=":
            values = [UNKNOWN + extract_markers("".join(values))]
        elif assignment.operator == "+=":
            between = FIELD_BREAK if assignment.is_array else ""
            values = [old + between + it for old in self.variables.get(name) or [UNKNOWN] for it in values]
        self.variables.set(name, values)


def _strip_prefixes(words: list[str], *prefixes: str) -> list[str]:
    return list(dropwhile(prefixes.__contains__, words))


def _join_outputs(outputs: Iterable[str]) -> str:
    return "\n".join(filter(None, outputs))


def _merge_alternatives(outputs: list[str]) -> str:
    """Merge possible outputs. If they differ, start with `UNKNOWN`, so that none is taken as certain."""
    return outputs[0] if len(set(outputs)) == 1 else _join_outputs([UNKNOWN, *outputs])


def _output_substitution(redirect: syntax.Redirect) -> syntax.Substitution | None:
    """Return the substitution in `> >(command)`, or None for any other redirection."""
    match redirect.word:
        case [syntax.Substitution(sign=">") as reader] if ">" in redirect.operator:
            return reader
    return None


def _redirect_words(redirects: list[syntax.Redirect]) -> list[syntax.Word]:
    return [it.word for it in redirects if not _output_substitution(it)]
