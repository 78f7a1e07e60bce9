"""Follows a command line through whatever runs other commands, and notes each rule that it breaks."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile

from hermes_tasks.policy.commands import inline, python
from hermes_tasks.policy.commands.command import (
    DOWNLOADED,
    GENERATED,
    HOME,
    LONGEST_VALUE,
    MANY,
    MOST_CODE,
    ONE_PROCESS,
    OUR_PROCESS,
    SETTINGS,
    UNKNOWN,
    Command,
    TooDeepError,
    is_known,
    located,
    marks_in,
    samples,
    with_home,
)
from hermes_tasks.policy.commands.files import (
    is_project_env_file,
    keeps_settings,
    paths_of,
    search_of,
    written_by,
)
from hermes_tasks.policy.commands.interpreters import given_to
from hermes_tasks.policy.commands.outputs import output_of
from hermes_tasks.policy.commands.rulebook import Rulebook
from hermes_tasks.policy.commands.shell import Shell
from hermes_tasks.policy.commands.table import Language, Program, Wrapper, applies, built_in
from hermes_tasks.policy.findings import Finding

MOST_NESTING = 32
MOST_PASSES = 20
"""Over the text, counting all that is run, piped or expanded again. It keeps the time linear."""
_COST_OF_A_COMMAND = 10
_ASSIGNMENT = re.compile(r"\w+=")
_OUR_PID_FILE = re.compile(r"(hermes|gateway|celery).{0,100}\.pid$")
_SCRIPT = re.compile(r"^https?://|\.(py|[mc]?[jt]sx?)$")
_SCRIPT_SUFFIX = re.compile(r"\.(sh|bash|bats|py|rb|pl|js|t)$")
_TEST_PATH = re.compile(r"(?!/|.*\.\.)(?=.*/).*(test|spec|bench|example)")
_SYSTEM_FOLDER = re.compile(r"/(etc|(usr/(local/)?)?s?bin)/")
_ANY_VERSION = re.compile(rf"(python|pypy|pip|ruby|php|gcc|g\+\+|clang)[\d.-]*[*?{UNKNOWN}]+")
_LONGEST_GLOB = 300
_REMOVES_OR_KILLS = {"os.remove", "os.unlink", "os.kill"}


class Trial:
    """A dry run of one command line. The only files it knows are those that the line writes or downloads."""

    def __init__(
        self,
        rulebook: Rulebook,
        size: int,
        cwd: str,
        check: Callable[[], None],
        before_parsing: Callable[[str], None],
    ) -> None:
        self.findings: Counter[Finding] = Counter()
        self.depends_on_cwd = False
        self.shell = Shell(self)
        self._rulebook = rulebook
        self._table = built_in()
        self._budget = MOST_PASSES * min(max(size, 50_000), 2 * MOST_CODE)
        self._check = check
        self._before_parsing = before_parsing
        self._files: dict[str, str] = {}
        self._running: list[str] = []
        self._cwd = self._earlier_cwd = cwd
        self._depth = self._remote_depth = 0
        self._is_allowlisted = self._is_later_call = False

    def note(self, rule: str) -> None:
        if rule != "unresolved" or not self._is_later_call or self._rulebook.has_operators_rules:
            self._record(self._rulebook.finding(rule))

    def give_up(self) -> None:
        self._is_allowlisted, self._remote_depth = False, 0
        self.note("too_deep")

    def spend(self, characters: int) -> None:
        self._check()
        self._budget -= characters
        if self._budget < 0:
            raise TooDeepError

    @contextmanager
    def subshell(self) -> Iterator[None]:
        cwd = self._cwd
        yield
        self._cwd = cwd

    @contextmanager
    def later_call(self) -> Iterator[None]:
        outer = self._cwd, self._is_later_call
        self._cwd, self._is_later_call = UNKNOWN, True
        yield
        self._cwd, self._is_later_call = outer

    def run_python(self, code: str, stdin: str = "", *, may_spawn: bool = True) -> None:
        if len(code) > MOST_CODE:
            raise TooDeepError
        self.spend(len(code))
        found = python.survey(
            re.sub(f"[{UNKNOWN}{MANY}{OUR_PROCESS}]", python.UNKNOWN_NAME, code), self._before_parsing
        )
        reaches_out = self._table.languages["python"].acts.fullmatch
        for _ in filter(reaches_out, found.names):
            self.note("inline_code")
        for name, text in found.calls:
            if name == "shutil.rmtree":
                self.execute(["rm", "-r", "--", with_home(text)], "")
            elif reaches_out(name):
                self.execute(["sh", "-c", text.replace(python.UNKNOWN_NAME, UNKNOWN)], "")
        for path in found.written:
            self.write(with_home(path), GENERATED)
        removes_or_kills = _REMOVES_OR_KILLS.intersection(found.names)
        for spawn in found.spawns:
            with self.subshell():
                self._change_directory(spawn.cwd)
                output = self.execute(spawn.words, stdin if spawn.stdin is None else spawn.stdin)
            may_list = MANY in output or spawn.words[0] == "sh"  # a shell's output is not followed
            if not may_spawn or (removes_or_kills and may_list):
                self.note("inline_code")
        # Editing a script with Python and then running it is like running any other script.
        self._files |= {located(with_home(it), self._cwd): UNKNOWN for it in found.written}
        for inner in found.evaluated:
            if is_known(inner):
                self.run_python(inner, may_spawn=may_spawn)
            else:
                self._run_code("python", stdin if inner == UNKNOWN else inner, "", [])

    def read(self, path: str) -> str:
        if path.startswith(("http://", "https://")):
            return DOWNLOADED
        return self._files.get(located(path, self._cwd)) or (
            OUR_PROCESS if _OUR_PID_FILE.search(path) else ""
        )

    def write(self, path: str, text: str, *, keeps_content: bool = False, appends: bool = False) -> None:
        flags, place = ["--keeps-content"] * keeps_content, located(path, self._cwd)
        if (appends or keeps_content) and not self._remote_depth and is_project_env_file(path, self._cwd):
            flags.append("--project-env")
            self.depends_on_cwd = True
        self._apply_rules(Command(">", [*flags, "--", path], cwd=self._cwd))
        if appends and (earlier := self._files.get(place, UNKNOWN)) not in (UNKNOWN, text):
            text = f"{earlier}\n{text}" if len(earlier) <= LONGEST_VALUE else marks_in(earlier) + text
        if place != "/dev/null":
            self._files[place] = text

    def pipe(self, text: str) -> str:
        path = f"/dev/fd/{63 + len(self._files)}"
        self._files[path] = text
        return path

    def execute(self, words: list[str], stdin: str, source: str = "") -> str:
        # Input that is only passed on costs little.
        self.spend(_COST_OF_A_COMMAND + len(stdin) // 50 + sum(map(len, words)))
        if self._depth >= MOST_NESTING:
            raise TooDeepError
        if not words:
            return ""
        if self._rulebook.denies:
            self._record(self._rulebook.denial([source, *self._spellings(words)]))
        if self._depth:
            return self._run(words, stdin)
        self._is_allowlisted = self._rulebook.allows([source, " ".join(words)])
        output = self._run(words, stdin)
        self._is_allowlisted = False
        return output

    def _spellings(self, words: list[str]) -> Iterator[str]:
        name = _name_of(words[0])
        yield " ".join(words)
        yield " ".join([name, *words[1:]])
        if rest := Command(name, words[1:], valued=self._table.program(name).valued).after_options():
            yield " ".join([name, *rest])
        # It may be a wrapper that the table lacks.
        if "--" in words[:-1] and {"exec", "run"}.intersection(words[: (end := words.index("--"))]):
            yield " ".join([_name_of(words[end + 1]), *words[end + 2 :]])

    def _run(self, words: list[str], stdin: str) -> str:
        if words[0] == SETTINGS.strip():  # as in `$(poetry env activate)`
            return self._run(words[1:], stdin) if words[1:] else ""
        name = _name_of(words[0])
        if not self._rulebook.has_operators_rules and (versioned := _ANY_VERSION.fullmatch(name)):
            name = versioned[1]
        if DOWNLOADED in words[0]:
            self.note("downloaded_code")
        elif not is_known(name) or re.search(r"[*?]|\[[^[]", name):
            if not self._is_project_script(words[0]):
                self.note("unresolved")
            name = "sh" if len(words) == 1 else name  # as in `$SHELL`, which then reads the input
        elif words[0].endswith((f"/init.d/{name}", f"/rc.d/{name}")):
            name, words = "service", ["service", name, *words[1:]]
        program = self._table.program(name)
        command = Command(name, words[1:], stdin, self._cwd, program.valued)
        if program.language == "sql":
            scripts = [self.read(path) for path in command.values_of(*program.code)]
            command = replace(command, stdin=";".join([stdin, *scripts]))
        self._apply_rules(command)
        self._depth += 1
        output = self._effects(command, program)
        if "/" in words[0] and re.match(r"(?!#!)|#!.{0,200}sh\b", script := self.read(words[0])):
            self._run_script("sh", script, words)
        self._depth -= 1
        appends = keeps_settings(command)
        for path, origin in written_by(command, program):
            content = output if origin is None else self.read(origin) or UNKNOWN
            self.write(path, content, keeps_content=program.keeps_content, appends=appends)
        return output

    def _is_project_script(self, word: str) -> bool:
        """Whether a name such as `tests/*.sh` or `./$name.py` is a script or test that exists already."""
        if len(word) > _LONGEST_GLOB or self._rulebook.has_operators_rules or _SYSTEM_FOLDER.match(word):
            return False
        glob = word.replace(UNKNOWN, "*")
        if any(it != UNKNOWN for it in self._written_as(glob)):
            return False
        if not _SCRIPT_SUFFIX.search(word):
            return bool(_TEST_PATH.match(word))
        # A download may be in any folder, and have any name if its address is not known.
        downloads = [posixpath.basename(path) for path, text in self._files.items() if text == DOWNLOADED]
        return not any(it == UNKNOWN or fnmatchcase(it, posixpath.basename(glob)) for it in downloads)

    def _written_as(self, glob: str) -> list[str]:
        """Returns the content of each file that the text has written and that `glob` matches."""
        if len(glob) > _LONGEST_GLOB or not re.search(r"[*?[]", glob):
            return []
        self.spend(sum(map(len, self._files)) // 10 + len(self._files))
        glob = located(glob, self._cwd)
        return [text for path, text in self._files.items() if fnmatchcase(path, glob)]

    def _run_script(self, interpreter: str, text: str, parameters: list[str]) -> None:
        # A script may call itself.
        if text not in ("", UNKNOWN, *self._running):
            self._running.append(text)
            self._run_code(interpreter, text, "", parameters)
            self._running.pop()

    def _effects(self, command: Command, program: Program) -> str:
        if program.language not in (None, "sql"):
            self._interpret(command, program)
        if self._table.is_hook(command) and DOWNLOADED not in command.stdin:
            return UNKNOWN if self._remote_depth else SETTINGS
        if program.wraps and (output := self._unwrap(command, program.wraps)) is not None:
            return output
        if program.downloads:
            for url in command.operands:
                self._files[located(posixpath.basename(url), self._cwd)] = DOWNLOADED
            return DOWNLOADED
        match command.program:
            case "cd" | "pushd":
                self._change_directory(next(iter(command.operands), HOME))
            case "popd":
                self._change_directory("-")
            case "trap":
                self.shell.run("".join(command.operands[:-1][:1]))
            case "find":
                names, commands = search_of(command)
                for words in commands:
                    self._for_each(names, words, "{}")
                return "\n".join(names)
        return output_of(command, program, self._read_files)

    def _read_files(self, paths: list[str]) -> str:
        texts = [self.read(path) or UNKNOWN for path in paths[:20]]
        self.spend(sum(map(len, texts)) // 10)
        return "\n".join(texts)

    def _change_directory(self, to: str) -> None:
        cwd = self._earlier_cwd if to == "-" else located(to, self._cwd)
        self._earlier_cwd, self._cwd = self._cwd, cwd if len(cwd) <= LONGEST_VALUE else UNKNOWN

    def _unwrap(self, command: Command, wrapper: Wrapper) -> str | None:
        """Returns the output of the wrapped command, or None if this use of the program runs none."""
        operands = wrapper.operands - bool(command.values_of(*wrapper.operand_options))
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
        if wrapper.interpreter and ("-" in command.operands[:2] or (words and _SCRIPT.search(words[0]))):
            words = [wrapper.interpreter, *["-"] * ("-" in command.operands[:2]), *words]
        self._remote_depth += wrapper.is_remote
        with self.shell.variables.temporarily({name: [value] for name, _, value in assignments}):
            output = self._run_wrapped(command, wrapper, words)
        self._remote_depth -= wrapper.is_remote
        return output

    def _run_wrapped(self, command: Command, wrapper: Wrapper, words: list[str]) -> str:
        if wrapper.opens_shell and not words:
            return self.shell.run(command.stdin)
        if wrapper.keys:
            text = " ".join("\n" if wrapper.keys.fullmatch(it) else it for it in words)
            return self.shell.run(text, may_be_prose=True) or UNKNOWN
        if wrapper.as_script:
            return self.shell.run(" ".join(words), command.stdin)
        if wrapper.adds_names:
            return self._with_names(command, words or ["echo"])
        return self.execute(words, command.stdin)

    def _with_names(self, xargs: Command, words: list[str]) -> str:
        self.spend(len(xargs.stdin))
        names, mark = xargs.stdin.split(), "".join(xargs.values_of("-I", "--replace")) or "{}"
        if not any(mark in it for it in words):
            is_one = xargs.stdin == ONE_PROCESS and not xargs.values_of("-a", "--arg-file")
            return self.execute([*words, *names, *[MANY] * (not is_one)], "")
        self._for_each([*samples(names), MANY], words, mark)
        return MANY

    def _for_each(self, names: list[str], words: list[str], mark: str) -> None:
        for name in names:
            self.spend(len(name) * sum(it.count(mark) for it in words))
            self.execute([it.replace(mark, name) for it in words], "")

    def _interpret(self, command: Command, program: Program) -> None:
        given = given_to(command, program)
        for code in given.code:
            self._run_code(
                command.program, code, "" if code is command.stdin else command.stdin, given.parameters
            )
        if given.script == UNKNOWN and program.language == "shell" and DOWNLOADED in command.stdin:
            self.note("downloaded_code")  # as in `curl a | sh "$@"`
        if given.script is not None:
            text = given.script if DOWNLOADED in given.script else self.read(given.script)
            for script in [text] if text else self._written_as(given.script):
                self._run_script(command.program, script, given.parameters)

    def _run_code(self, interpreter: str, code: str, stdin: str, parameters: Sequence[str]) -> None:
        language = self._table.program(interpreter).language or ""
        if DOWNLOADED in code:
            self.note("downloaded_code")
        elif code.startswith(GENERATED):
            self.note("unresolved")
        elif interpreter in ("source", "."):
            self.shell.run(code, stdin, parameters if parameters[1:] else ())
        elif language == "shell":
            with self.subshell(), self.shell.variables.subshell():
                self.shell.run(code, stdin, parameters or [interpreter])
        elif language == "python":
            self.run_python(code, stdin)
        else:
            self._scan(code, self._table.languages[language], stdin)

    def _scan(self, code: str, language: Language, stdin: str) -> None:
        self.spend(len(code))
        found = inline.survey(code, language)
        for _ in range(found.acts):
            self.note("inline_code")
        for words in found.commands:
            self.execute(words, stdin)
        for path in found.written:
            self.write(with_home(path), UNKNOWN)

    def _apply_rules(self, command: Command) -> None:
        for rule, finding in self._rulebook.rules_for(command.program[:255]):
            self.spend(len(command.stdin) if rule.statement else 0)
            if not applies(rule, command):
                continue
            paths = paths_of(command) if rule.path else []
            self.depends_on_cwd = self.depends_on_cwd or not all(it.startswith("/") for it in paths)
            if rule.path is None or any(map(rule.path.search, paths)):
                self._record(finding)

    def _record(self, finding: Finding | None) -> None:
        if finding is None:
            return
        # Another machine, or a container, may be one that a person does want to wipe or shut down.
        if self._remote_depth and finding.is_built_in:
            finding = finding._replace(decision="ask")
        if finding.decision == "block" or not self._is_allowlisted:
            self.findings[finding] += 1


def _name_of(word: str) -> str:
    """Returns a program's name without its folder, or the version in `npx rimraf@5`."""
    name = posixpath.basename(word)
    return (is_known(name) and name.partition("@")[0]) or name
