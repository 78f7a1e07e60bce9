"""Simulates a command line, and records each rule that a command in it matches."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from hermes_tasks.policy.commands import inline, python
from hermes_tasks.policy.commands.command import (
    DOWNLOADED,
    GENERATED,
    HOME,
    INPUT,
    MANY,
    MAX_CODE_CHARS,
    ONE_PROCESS,
    OUR_PROCESS,
    SETUP_CODE,
    UNKNOWN,
    ExpandedCommand,
    TooDeepError,
    expand_home,
    is_known,
    sample_paths,
)
from hermes_tasks.policy.commands.files import (
    get_rule_paths,
    get_written_paths,
    is_project_env_file,
    parse_find,
    preserves_content,
)
from hermes_tasks.policy.commands.filesystem import SimulatedFiles
from hermes_tasks.policy.commands.interpreters import get_interpreter_input
from hermes_tasks.policy.commands.outputs import predict_output
from hermes_tasks.policy.commands.rulebook import Rulebook
from hermes_tasks.policy.commands.shell import ShellWalker
from hermes_tasks.policy.commands.table import (
    LanguageSpec,
    ProgramSpec,
    WrapperSpec,
    load_table,
    rule_matches,
)
from hermes_tasks.policy.findings import Finding

MAX_NESTING = 32
MAX_PASSES = 20
"""The budget, in multiples of the text's length, for all that is run, piped or expanded.

It keeps the time linear in the length.
"""
USES_INPUT, RUNS_INPUT = Finding("allow", rule="uses_input"), Finding("allow", rule="runs_input")
"""They report that `INPUT` became part of a command's arguments, or that it was run as code."""
_COMMAND_COST = 10
_ASSIGNMENT = re.compile(r"\w+=")
_SCRIPT = re.compile(r"^https?://|\.(py|[mc]?[jt]sx?)$")
_ANY_VERSION = re.compile(rf"(python|pypy|pip|ruby|php|gcc|g\+\+|clang)[\d.-]*[*?{UNKNOWN}]+")
_REMOVES_OR_KILLS = {"os.remove", "os.unlink", "os.kill"}


class CommandAnalysis:
    """A dry run of one command line. Nothing is executed, and no real file is read.

    `walker` handles the shell syntax and calls `execute` for each simple command. This class applies the
    rules to that command and follows whatever it runs in turn (`sudo`, `xargs`, `sh -c`, `python -c`), which
    may lead back to the walker.
    """

    def __init__(
        self,
        rulebook: Rulebook,
        size: int,
        cwd: str,
        checkpoint: Callable[[], None],
        before_parsing: Callable[[str], None],
    ) -> None:
        self.findings: Counter[Finding] = Counter()
        self.depends_on_cwd = False
        """Whether a rule's outcome might differ if the session's directory were known."""
        self.files = SimulatedFiles(cwd, self.charge)
        self.walker = ShellWalker(self)
        self._rulebook = rulebook
        self._table = load_table()
        self._budget = MAX_PASSES * min(max(size, 50_000), 2 * MAX_CODE_CHARS)
        self._checkpoint = checkpoint
        self._before_parsing = before_parsing
        self._running: list[str] = []
        """The scripts that are being followed."""
        self._depth = self._remote_depth = 0
        self._is_allowlisted = self._is_later_call = False

    def report(self, rule: str) -> None:
        """Record a match of a built-in rule that has no pattern, such as `fork_bomb` or `unresolved`."""
        if rule != "unresolved" or not self._is_later_call or self._rulebook.has_operator_rules:
            self._record(self._rulebook.finding(rule))

    def report_too_deep(self) -> None:
        """Record that the analysis was abandoned, whichever command it had reached."""
        self._is_allowlisted, self._remote_depth = False, 0
        self.report("too_deep")

    def charge(self, characters: int) -> None:
        """Take work from the budget, and raise `TooDeepError` if it has run out."""
        self._checkpoint()
        self._budget -= characters
        if self._budget < 0:
            raise TooDeepError

    @contextmanager
    def assume_later_call(self) -> Iterator[None]:
        outer = self.files.cwd, self._is_later_call
        self.files.cwd, self._is_later_call = UNKNOWN, True
        yield
        self.files.cwd, self._is_later_call = outer

    def run_python(self, code: str, stdin: str = "", *, may_spawn: bool = True) -> None:
        """Analyse Python code, and follow the commands that it starts and the files that it writes."""
        if len(code) > MAX_CODE_CHARS:
            raise TooDeepError
        self.charge(len(code))
        found = python.analyze(
            re.sub(f"[{UNKNOWN}{MANY}{OUR_PROCESS}]", python.UNKNOWN_NAME, code), self._before_parsing
        )
        is_risky = self._table.languages["python"].acts.fullmatch
        for _ in filter(is_risky, found.names):
            self.report("inline_code")
        for name, text in found.calls:
            if name == "shutil.rmtree":
                self.execute(["rm", "-r", "--", expand_home(text)], "")
            elif is_risky(name):
                self.execute(["sh", "-c", text.replace(python.UNKNOWN_NAME, UNKNOWN)], "")
        for path in found.written:
            self.write(expand_home(path), GENERATED)
        removes_or_kills = _REMOVES_OR_KILLS.intersection(found.names)
        for spawn in found.spawns:
            with self.files.restoring_cwd():
                self.files.change_directory(spawn.cwd)
                output = self.execute(spawn.words, stdin if spawn.stdin is None else spawn.stdin)
            # Code that deletes or kills may be acting on the files or processes that the command lists.
            may_list = MANY in output or spawn.words[0] == "sh"  # a shell might list anything
            if not may_spawn or (removes_or_kills and may_list):
                self.report("inline_code")
        # Editing a script with Python and then running it is like running any other script.
        for path in found.written:
            self.files.mark(expand_home(path), UNKNOWN)
        for inner in found.evaluated:
            if is_known(inner):
                self.run_python(inner, may_spawn=may_spawn)
            else:
                self._run_code("python", stdin if inner == UNKNOWN else inner, "", [])

    def write(self, path: str, text: str, *, keeps_content: bool = False, appends: bool = False) -> None:
        """Apply the rules for writing to `path`, and remember the content."""
        if INPUT in path:
            self.findings[USES_INPUT] += 1
        cwd = self.files.cwd
        flags = ["--keeps-content"] if keeps_content else []
        if (appends or keeps_content) and not self._remote_depth and is_project_env_file(path, cwd):
            flags.append("--project-env")
            self.depends_on_cwd = True
        self._apply_rules(ExpandedCommand(">", [*flags, "--", path], cwd=cwd))
        self.files.write(path, text, appends=appends)

    def execute(self, words: list[str], stdin: str, source: str = "") -> str:
        """Check a simple command and all that it runs, and return its predicted output.

        `source` is the command as it was written, for the allowlist and the deny list.
        """
        # Input is usually just passed on, so it is charged at a low rate.
        self.charge(_COMMAND_COST + len(stdin) // 50 + sum(map(len, words)))
        if self._depth >= MAX_NESTING:
            raise TooDeepError
        if not words:
            return ""
        if INPUT in "".join(words):
            self.findings[RUNS_INPUT if INPUT in words[0] else USES_INPUT] += 1
        if self._rulebook.has_deny_list:
            self._record(self._rulebook.check_deny_list([source, *self._spellings(words)]))
        if self._depth:  # a wrapped command is allowlisted if its wrapper is
            return self._run(words, stdin)
        self._is_allowlisted = self._rulebook.is_command_allowlisted([source, " ".join(words)])
        output = self._run(words, stdin)
        self._is_allowlisted = False
        return output

    def _spellings(self, words: list[str]) -> Iterator[str]:
        """Yield the forms of a command that the deny list is matched against."""
        name = _program_name(words[0])
        yield " ".join(words)
        yield " ".join([name, *words[1:]])
        if rest := ExpandedCommand(name, words[1:], valued=self._table.program(name).valued).after_options():
            yield " ".join([name, *rest])
        # `tool exec -- command` may be a wrapper that `programs.yaml` does not list.
        if "--" in words[:-1] and {"exec", "run"}.intersection(words[: (end := words.index("--"))]):
            yield " ".join([_program_name(words[end + 1]), *words[end + 2 :]])

    def _run(self, words: list[str], stdin: str) -> str:
        if words[0] == SETUP_CODE.strip():  # as in `$(poetry env activate)`
            return self._run(words[1:], stdin) if words[1:] else ""
        name = _program_name(words[0])
        if not self._rulebook.has_operator_rules and (versioned := _ANY_VERSION.fullmatch(name)):
            name = versioned[1]
        if DOWNLOADED in words[0]:
            self.report("downloaded_code")
        elif not is_known(name) or re.search(r"[*?]|\[[^[]", name):
            if self._rulebook.has_operator_rules or not self.files.is_project_script(words[0]):
                self.report("unresolved")
            name = "sh" if len(words) == 1 else name  # as in `$SHELL`, which then reads the input
        elif words[0].endswith((f"/init.d/{name}", f"/rc.d/{name}")):
            name, words = "service", ["service", name, *words[1:]]
        program = self._table.program(name)
        command = ExpandedCommand(name, words[1:], stdin, self.files.cwd, program.valued)
        if program.language == "sql":
            scripts = [self.files.read(path) for path in command.option_values(*program.code)]
            command = replace(command, stdin=";".join([stdin, *scripts]))
        self._apply_rules(command)
        self._depth += 1
        output = self._simulate(command, program)
        if "/" in words[0] and re.match(r"(?!#!)|#!.{0,200}sh\b", script := self.files.read(words[0])):
            self._run_script("sh", script, words)
        self._depth -= 1
        appends = preserves_content(command)
        for path, origin in get_written_paths(command, program):
            content = output if origin is None else self.files.read(origin) or UNKNOWN
            self.write(path, content, keeps_content=program.keeps_content, appends=appends)
        return output

    def _run_script(self, interpreter: str, text: str, parameters: list[str]) -> None:
        # Skip a script that is already being followed, since a script may call itself.
        if text not in ("", UNKNOWN, *self._running):
            self._running.append(text)
            self._run_code(interpreter, text, "", parameters)
            self._running.pop()

    def _simulate(self, command: ExpandedCommand, program: ProgramSpec) -> str:
        """Follow what a command runs, apply its effect on the simulated files, and return its output."""
        if program.language not in (None, "sql"):
            self._interpret(command, program)
        if self._table.is_hook(command) and DOWNLOADED not in command.stdin:
            return UNKNOWN if self._remote_depth else SETUP_CODE
        if program.wraps and (output := self._unwrap(command, program.wraps)) is not None:
            return output
        if program.downloads:
            for url in command.operands:
                self.files.mark(posixpath.basename(url), DOWNLOADED)
            return DOWNLOADED
        match command.program:
            case "cd" | "pushd":
                self.files.change_directory(next(iter(command.operands), HOME))
            case "popd":
                self.files.change_directory("-")
            case "trap":
                self.walker.run("".join(command.operands[:-1][:1]))
            case "find":
                names, commands = parse_find(command)
                for words in commands:
                    self._run_for_each(names, words, "{}")
                return "\n".join(names)
        return predict_output(command, program, self.files.concatenate)

    def _unwrap(self, command: ExpandedCommand, wrapper: WrapperSpec) -> str | None:
        """Follow the command that a wrapper runs and return its output, or None if the wrapper runs none."""
        operands = wrapper.operands - bool(command.option_values(*wrapper.operand_options))
        if wrapper.after:
            if not (subcommand := wrapper.after.match(" ".join([*command.operands[:3], ""]))):
                return None
            operands += len(subcommand[0].split())
        words = command.after_options(operands)
        if wrapper.unless.intersection(command.arguments[: len(command.arguments) - len(words)]):
            return " ".join(words)
        is_script = wrapper.as_script or wrapper.keys
        assignments = [] if is_script else [it.partition("=") for it in takewhile(_ASSIGNMENT.match, words)]
        words = words[len(assignments) :]
        if wrapper.interpreter and "-" in command.operands[:2]:
            words = [wrapper.interpreter, "-", *words]
        elif wrapper.interpreter and words and _SCRIPT.search(words[0]):
            words = [wrapper.interpreter, *words]
        self._remote_depth += wrapper.is_remote
        with self.walker.variables.temporarily({name: [value] for name, _, value in assignments}):
            output = self._run_wrapped(command, wrapper, words)
        self._remote_depth -= wrapper.is_remote
        return output

    def _run_wrapped(self, command: ExpandedCommand, wrapper: WrapperSpec, words: list[str]) -> str:
        if wrapper.opens_shell and not words:
            return self.walker.run(command.stdin)
        if wrapper.keys:
            text = " ".join("\n" if wrapper.keys.fullmatch(it) else it for it in words)
            return self.walker.run(text, may_be_prose=True) or UNKNOWN
        if wrapper.as_script:
            return self.walker.run(" ".join(words), command.stdin)
        if wrapper.adds_names:
            return self._run_xargs(command, words or ["echo"])
        return self.execute(words, command.stdin)

    def _run_xargs(self, xargs: ExpandedCommand, words: list[str]) -> str:
        self.charge(len(xargs.stdin))
        names, placeholder = xargs.stdin.split(), "".join(xargs.option_values("-I", "--replace")) or "{}"
        if not any(placeholder in it for it in words):
            is_one = xargs.stdin == ONE_PROCESS and not xargs.option_values("-a", "--arg-file")
            more = [] if is_one else [MANY]
            return self.execute([*words, *names, *more], "")
        self._run_for_each([*sample_paths(names), MANY], words, placeholder)
        return MANY

    def _run_for_each(self, names: list[str], words: list[str], placeholder: str) -> None:
        for name in names:
            self.charge(len(name) * sum(it.count(placeholder) for it in words))
            self.execute([it.replace(placeholder, name) for it in words], "")

    def _interpret(self, command: ExpandedCommand, program: ProgramSpec) -> None:
        """Follow the inline code or the script that an interpreter is given."""
        pieces, script, parameters = get_interpreter_input(command, program)
        for code in pieces:
            stdin = "" if code is command.stdin else command.stdin
            self._run_code(command.program, code, stdin, parameters)
        if script == UNKNOWN and program.language == "shell" and DOWNLOADED in command.stdin:
            self.report("downloaded_code")  # as in `curl a | sh "$@"`
        if script is not None:
            text = script if DOWNLOADED in script else self.files.read(script)
            for content in [text] if text else self.files.read_matching(script):
                self._run_script(command.program, content, parameters)

    def _run_code(self, interpreter: str, code: str, stdin: str, parameters: Sequence[str]) -> None:
        language = self._table.program(interpreter).language or ""
        if INPUT in code:
            self.findings[RUNS_INPUT] += 1
        if DOWNLOADED in code:
            self.report("downloaded_code")
        elif code.startswith(GENERATED):
            self.report("unresolved")
        elif interpreter in ("source", "."):
            self.walker.run(code, stdin, parameters if parameters[1:] else ())
        elif language == "shell":
            with self.files.restoring_cwd(), self.walker.variables.subshell():
                self.walker.run(code, stdin, parameters or [interpreter])
        elif language == "python":
            self.run_python(code, stdin)
        else:
            self._run_inline_code(code, self._table.languages[language], stdin)

    def _run_inline_code(self, code: str, language: LanguageSpec, stdin: str) -> None:
        self.charge(len(code))
        found = inline.analyze(code, language)
        for _ in range(found.acts):
            self.report("inline_code")
        for words in found.commands:
            self.execute(words, stdin)
        for path in found.written:
            self.write(expand_home(path), UNKNOWN)

    def _apply_rules(self, command: ExpandedCommand) -> None:
        for rule, finding in self._rulebook.rules_for(command.program[:255]):
            self.charge(len(command.stdin) if rule.statement else 0)
            if rule.statement and INPUT in command.stdin:
                self.findings[RUNS_INPUT] += 1
            if not rule_matches(rule, command):
                continue
            paths = get_rule_paths(command) if rule.path else []
            self.depends_on_cwd = self.depends_on_cwd or not all(it.startswith("/") for it in paths)
            if rule.path is None or any(map(rule.path.search, paths)):
                self._record(finding)

    def _record(self, finding: Finding | None) -> None:
        if finding is None:
            return
        # A person may really want to wipe or shut down another machine or a container, so only ask.
        if self._remote_depth and finding.is_built_in:
            finding = finding._replace(decision="ask")
        if finding.decision == "block" or not self._is_allowlisted:
            self.findings[finding] += 1


def _program_name(word: str) -> str:
    """Return a program's name without its folder, and without a version as in `npx rimraf@5`."""
    name = posixpath.basename(word)
    if not is_known(name):
        return name
    return name.partition("@")[0] or name
