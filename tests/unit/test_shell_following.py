"""These commands are judged or checked by `bash -n`, and never run. Their decisions are model-labelled."""

import subprocess
from itertools import product
from pathlib import Path

import pytest

from hermes_tasks.config.profiles import Profile
from hermes_tasks.policy.commands.guard import Guard, GuardContext
from hermes_tasks.policy.commands.parsing import parse
from hermes_tasks.policy.findings import most_severe

GUARD = Guard(Profile())
# One command a line, with ⏎ for its own line ends, under a heading that gives the decision.
COMMANDS = {
    decision: [it.replace("⏎", "\n") for it in lines]
    for section in ("\n" + Path(__file__).with_name("guard_commands.txt").read_text("utf-8")).split("\n## ")[
        1:
    ]
    for decision, *lines in [section.splitlines()]
}
CONSTRUCTS = [
    *(
        f"a {start}{tail}\nit's (\n{end}"
        for start, end in [("<<E", "E"), ("<<-'E F'", "\tE F"), ("3<<\\E <<G", "E\nG")]
        for tail in [" 2>&1 | b", " >c && d", " &", "; e", " # c", " | b | c >d"]
    ),
    "for i do a; done",
    "for ((;;)) { a; }",
    "if a; then (b) fi",
    "case a in (b|c) d;;& esac",
    "[[ a =~ ^(b|c d)$ && ( e < f ) ]]",
    "[ a -a \\( b \\) ]",
    "((a); b)",
    "a $((b << 2)) $[1] ${c:$d:1} ${e/\\}/'}'} $'\\'' \"$\" `f \\`g\\`` @(h|i)",
    "a[1 + 2]=b c+=(d # e\n f) {g}>h 3<>i",
    "function a-b { c; } >d",
    "! time -p { a; }",
    "coproc a { b; }",
    "a $(b <<E\nc\nE\n) # )",
]
CONTEXTS = ["{}\n", 'x "$( {}\n)"', "f() {{ {}\n}}", "case x in y) {}\n;; esac", "x <( {}\n) | y"]


def decision_on(command, guard=GUARD, cwd=""):
    return most_severe(guard.shell(command, GuardContext(lambda: cwd))).decision


@pytest.mark.parametrize("decision", ["allow", "ask", "block"])
def test_everyday_commands_and_their_dangerous_look_alikes(decision):
    assert COMMANDS[decision]
    assert [it for it in COMMANDS[decision] if decision_on(it) != decision] == []


@pytest.mark.parametrize("context", CONTEXTS)
def test_what_bash_accepts_is_parsed_and_hides_no_later_command(context):
    scripts = [context.format(it) for it in CONSTRUCTS]
    subprocess.run(["bash", "-O", "extglob", "-n"], input="\n".join(scripts), text=True, check=True)
    assert [it for it in scripts if parse(it).has_error] == []
    hiding = [context.format(f"{it}\n\\reboot") for it in CONSTRUCTS]
    assert [it for it in hiding if decision_on(it) != "block"] == []


@pytest.mark.parametrize(
    "broken",
    ["a 'b", 'a "$(b"', "if a; then b", "a; fi", "a | | b", "a &&", "case a in b", "a >", "a )", "{ a"],
)
def test_what_bash_rejects_is_asked_about_and_still_blocked(broken):
    assert subprocess.run(["bash", "-n"], input=broken, text=True, capture_output=True).returncode
    assert (decision_on(broken), decision_on(f"{broken}\nreboot")) == ("ask", "block")


@pytest.mark.parametrize(
    ("command", "decision"),
    [
        ('d=; [ -f a ] && d=$(mktemp -d); [ -n "$d" ] && rm -rf "$d"/*', "ask"),
        ('rm -rf "${BUILD:-}/lib"', "ask"),
        ("d=/; d=build; rm -rf $d", "ask"),
        ("c=rm; true || c=ls && $c -r x", "ask"),
        ('walk() { ls "$1" && walk "$1/x"; }; walk . | head', "allow"),
        ("alias ls='ls -l | less'; ls", "allow"),
        ("cat <<E\n" + "$(a) " * 2000 + "\nE", "allow"),
        ("for a in " + " ".join(map(str, range(50_000))) + " /usr; do rm -rf $a; done", "block"),
        ("for a in 1 2 3 4 5 6 7 8 9; do " * 12 + "reboot; " + "done; " * 12, "block"),
    ],
    ids=lambda it: it[:40],
)
def test_following_values_neither_invents_nor_loses_a_block(command, decision):
    assert decision_on(command) == decision


@pytest.mark.parametrize(
    ("cwd", "decision"),
    [("/srv/app", "allow"), ("/home/me", "ask"), ("/home/me/.hermes", "ask"), ("/root/.aws", "ask")],
)
def test_only_a_projects_env_file_can_be_added_to(cwd, decision):
    assert decision_on("echo A=1 >> .env", cwd=cwd) == decision


def test_the_operators_rules_see_through_what_is_followed():
    guard = Guard(Profile(approvals={"mode": "off", "deny": "deploy.sh*"}))
    forms = ["for c in ls {}; do $c; done", "${{C:-{}}}", "python -c 'import os; os.system(\"{}\")'"]
    for form, (name, decision) in product(forms, [("./deploy.sh", "block"), ("./build.sh", "allow")]):
        assert decision_on(form.format(name), guard) == decision
    assert decision_on("for c in ./*.sh; do $c; done", guard) == "ask"
    assert decision_on('run() { "$@"; }; run ls', guard) == "ask"


def test_an_allowlisted_name_does_not_cover_a_function_of_that_name():
    guard = Guard(Profile(command_allowlist=["make", "rm -r build"]))
    assert decision_on("make() { rm -r src; }; make", guard) == "ask"
    assert decision_on("clean() { rm -r build; }; clean", guard) == "allow"


@pytest.mark.parametrize(
    ("command", "rules"),
    [
        ("rm -r a", {"recursive_delete"}),
        ("python -c 'import shutil; shutil.rmtree(\"a\")'", {"inline_code", "recursive_delete"}),
        ("$TOOL a", {"unresolved:713b3715323ebc52d5bec4715f9ff6c4"}),
    ],
)
def test_the_rules_that_stored_grants_name_stay_the_same(command, rules):
    assert {it.rule for it in GUARD.shell(command)} == rules
