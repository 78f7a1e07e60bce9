import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import quickjs

from hermes_tasks.codemode.typescript.erase import UnerasableError, erase
from support.machine import ROOT, need

_, *SECTIONS = re.split(
    r"(?m)^=== (.*)\n", Path(__file__).with_name("typescript_programs.txt").read_text("utf-8")
)
PROGRAMS = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))
API = "const api = { terminal: async ({ command }) => ({ output: command, exit_code: 0 }) };"


def run(javascript):
    """Return the program's result as JSON text, so that comparisons include the order of keys."""
    context = quickjs.Context()
    context.eval(API)
    context.eval(
        '(async () => {"use strict";' + javascript + "\n})().then("
        "it => { globalThis.result = JSON.stringify(it) },"
        "it => { globalThis.failure = `${it} ${it.stack}` })"
    )
    while context.execute_pending_job():
        pass
    if failure := context.get("failure"):
        raise RuntimeError(failure)
    return context.get("result")


def result(source):
    return json.loads(run(erase(source)))


def refusal(source):
    with pytest.raises(UnerasableError) as raised:
        erase(source)
    return raised.value


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    files = {name: folder / f"{index}.ts" for index, name in enumerate(PROGRAMS)}
    for name, file in files.items():
        file.write_text(PROGRAMS[name], "utf-8")
    # As modules, they may use `await` at the top level. Only the type checker objects to `return` there.
    options = ["--noCheck", "--target", "es2022", "--module", "es2022", "--moduleDetection", "force"]
    done = subprocess.run(
        [need("tsc"), *options, *files.values()], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {
        name: re.sub(r"(?m)^export ", "", file.with_suffix(".js").read_text("utf-8"))
        for name, file in files.items()
    }


@pytest.mark.xdist_group("tsc")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_returns_what_the_compilers_output_does(name, compiled):
    expected = run(compiled[name])
    assert expected is not None
    assert run(erase(PROGRAMS[name])) == expected


@pytest.mark.xdist_group("tsc")
def test_javascript_is_left_as_it_is(compiled):
    assert {name: erase(text) for name, text in compiled.items()} == compiled


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_line_keeps_its_number(name):
    source = PROGRAMS[name]
    before, after = source.split("\n"), erase(source).split("\n")
    assert len(before) == len(after)
    if not re.search(r"\benum |constructor\([^)]*(public|private)", source):  # these add code
        for old, new in zip(before, after, strict=True):
            assert set(re.findall(r"\w+", new.replace("0?0:", ""))) <= set(re.findall(r"\w+", old))
    assert [it for it, line in enumerate(before) if line.startswith("return")] == [
        it for it, line in enumerate(after) if line.startswith("return")
    ]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=ascii)
def test_the_engine_reports_the_line_that_was_written(ending):
    lines = [
        "\ufeff#!/usr/bin/env node",
        "enum A {",
        "  B = 1 }",
        "type C = 'é\u2028';",
        "class D { constructor(",
        "  private e: C) {} }",
        "const f = (): {",
        "} => { throw new Error('here') }",
        "f()",
    ]
    with pytest.raises(RuntimeError, match=r"(?s)here.*<input>:8:.*<input>:9:"):
        run(erase(ending.join(lines)))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("const a: string = `x\r\ny`\r\nreturn a", "x\ny"),
        ("const a: string = 'x\u2028y\u2029'\nreturn a", "x\u2028y\u2029"),
        ("const a: number = 1\u2028const b = a as number\u2029return b", 1),
        ("const\u00a0a:\u3000string = '\u00a0'\u00a0\nreturn a", "\u00a0"),
    ],
    ids=ascii,
)
def test_unusual_spaces_and_line_endings_mean_what_they_do_in_javascript(source, expected):
    assert result(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "",
        "// nothing",
        "return f(a < b, c > (d))",
        "return a < b > (c)",
        "return [i < 0, j > -1]",
        "return a < b > `c`",
        "return a ? (b) : c => d",
        "a\n!b",
        "type\nA = 1",
        "class A { get\nb() {} static\nc }",
        "return '\0\ud800'",
    ],
    ids=ascii,
)
def test_javascript_that_resembles_typescript_is_left_as_it_is(source):
    assert erase(source) == source


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('import fs from "fs"', "global `api`"),
        ('import { type A, b } from "a"', "global `api`"),
        ('import * as a from "a"', "global `api`"),
        ('import "a"', "global `api`"),
        ('import a = require("a")', "global `api`"),
        ('export * from "a"', "global `api`"),
        ('export { a } from "a"', "global `api`"),
        ("import A = B.C", "`const A =`"),
        ("export default async function main() {}", "`return` the result"),
        ("export default 1", "`return` the result"),
        ("export = 1", "`return` the result"),
        ("namespace A { export const b = 1 }", "plain object"),
        ("module A { namespace B { enum C {} } }", "plain object"),
        ("@sealed class A {}", "wrapping function"),
        ("@sealed export class A {}", "wrapping function"),
        ("class A { @logged b() {} }", "wrapping function"),
        ("class A { @observed b = 1 }", "wrapping function"),
        ("class A { constructor(@inject b) {} }", "wrapping function"),
        ("class A { accessor b = 1 }", "getter"),
        ("class A { static accessor b = 1 }", "getter"),
        ("class A { constructor(private { b }: B) {} }", "Assign the fields"),
        ("class A extends B { constructor(private c) { if (c) super(1); else super(2) } }", "`super(...)`"),
        ("enum A { [b] }", "identifier or a string"),
        ('return <div className="a">{b}</div>', "JSX"),
        ("return <br />", "JSX"),
        ("```ts\nconst a: string = `b`\n```", "Markdown fence"),
        ("```\nreturn 1\n```", "Markdown fence"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(source, advice):
    error = refusal(f"\n\n{source}\n")
    assert advice in error.message
    assert error.line == 3


def test_a_markdown_fence_is_found_after_prose():
    error = refusal("Here is the code:\n\n```typescript\nreturn 1\n```")
    assert (error.line, "Markdown fence" in error.message) == (3, True)


def test_only_a_syntax_error_might_still_be_javascript():
    assert refusal("return 1 1").may_be_javascript
    assert not refusal("```js\nreturn 1\n```").may_be_javascript
    assert not refusal("export default 1").may_be_javascript


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("const a = {\n  b: 'é',\n  c: 2\n  d: 3,\n}", 4, "Unexpected `d`."),
        ("let a: number = 1\r\n\r\nconst = 3", 3, "Unexpected `=`."),
        ("interface A {\n  b: ;\n}", 2, "Unexpected `;`."),
        ("function f() {\n  g(1,\n    2;\n}", 3, "Unexpected `;`: the `(` on line 2 is still open."),
        ("f(1)\n}\ng()", 2, "Unexpected `}`."),
        (
            "if (a) {\n  if (b) {\n}\nc()\n\n",
            4,
            "Unexpected end of the code: the `{` on line 1 is never closed.",
        ),
        ("a()\nreturn 1 +", 2, "Unexpected end of the code."),
        ("a()\nconst b = 'c\nd()", 2, "This string does not end on its line."),
        ("a()\nconst b = `c\nd()", 2, "This template is never closed."),
        ("a()\n/* b\nc d", 2, "This comment is never closed."),
        ("a()\nb.map((c: number) > c)", 2, "Unexpected `:`."),
        ("f('a' 'b')", 1, "Unexpected `'`."),
        ("f('a', ;", 1, "Unexpected `;`"),
    ],
)
def test_a_syntax_error_names_its_line_and_cause(source, line, message):
    error = refusal(source)
    assert (error.line, error.message[: len(message)]) == (line, message)


@pytest.mark.parametrize(
    ("opening", "closing"), [("(", " as T)"), ("[", "!]"), ("f<T>(", ")"), ("(a: T) => ", "")]
)
def test_deep_nesting_overflows_nothing(opening, closing):
    erased = erase("return " + opening * 10_000 + "1" + closing * 10_000)
    plain = re.sub(r" as T|!|<T>|: T", "", "return " + opening * 10_000 + "1" + closing * 10_000)
    assert erased.replace(" ", "") == plain.replace(" ", "")


def test_erasing_opens_no_file_and_loads_nothing_heavy():
    script = """
import contextlib, sys
before = set(sys.modules)
from hermes_tasks.codemode.typescript.erase import UnerasableError, erase
loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
sys.addaudithook(lambda event, details: event in ("open", "import") and print(event, details[0]))
for source in ("enum A { é }", "return <a />", "let a = (1", "f<T>`a`"):
    with contextlib.suppress(UnerasableError):
        erase(source)
print(*sorted(loaded))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert done.stdout == "hermes_tasks tree_sitter tree_sitter_typescript\n"
