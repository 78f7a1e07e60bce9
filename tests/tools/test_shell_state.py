"""Functions, aliases and the variables that they need carry over from one command to the next."""

import pytest

from support.waiting import eventually, output_until


def test_a_virtual_environment_can_be_deactivated_later(tools):
    path = tools.sh("echo $PATH; python3 -m venv --without-pip env && . env/bin/activate")
    assert tools.sh("command -v python").endswith("/env/bin/python")
    assert tools.sh("deactivate") == ""
    assert tools.sh('echo "$PATH[$VIRTUAL_ENV]"; declare -F deactivate; true') == f"{path}[]"


@pytest.mark.parametrize(
    ("define", "use", "output"),
    [
        ("f() { echo \"[$1]\"; }; alias g='f \"it'\\''s\"'; exit", "g", "[it's]"),
        ("f() { cat <<END\n}\ng () \n$1\nEND\n}; a-b.c() { f x; }", "a-b.c", "}\ng () \nx"),
        ("f() { echo child; }; export -f f", "bash -c f", "child"),
        ("shopt -s extglob\nf() { case $1 in +([0-9])) echo number;; esac; }", "f 12", "number"),
        ("shopt -s extglob\nf() { echo @(a); }\nshopt -u extglob", "type -t f; shopt -p extglob; true",
         "function\nshopt -u extglob"),
        ("shopt -s extglob nullglob; set -eu; f() { :; }", "false; shopt -p extglob; echo no* $X",
         "shopt -u extglob\nno*"),
        ("v=$'a\\n\"$(x)\\\\'; other=1; f() { echo \"$v\"; }", 'f; echo "[$other]"', 'a\n"$(x)\\\n[]'),
        ("a=(\"it's\" $'$(x)\\n'); declare -A m=(['k ]']=v) e; "
         "f() { e[z]=1; echo ${a[@]} ${!m[@]} ${!e[@]}; }",
         "f", "it's $(x) k ] z"),
        ("readonly C=1; f() { echo $C; }; readonly -f f", "f; readonly C=2; f() { echo $C$C; }; f", "1\n22"),
        ("IFS=:; f() { local IFS=,; }", "v='a b'; set -- $v; echo $#", "2"),
        ("f() { echo one; }; alias echo='echo two'", "f", "one"),
        ("read() { :; }; eval() { :; }; exec() { :; }; declare() { :; }; exit() { :; }",
         "type -t read", "function"),
        ("trap 'f() { :; }' EXIT; g() { :; }", "declare -F g tra''p; true", "g"),
    ],
)  # fmt: skip
def test_definitions_work_in_later_commands(tools, define, use, output):
    tools.sh(define)
    tools.sh(":")
    assert tools.sh(use) == output


def test_changes_and_removals_carry_over_and_reach_background_commands(tools):
    tools.sh("n=0; count() { echo $((++n)); }; gone() { :; }; alias a=count b=count")
    tools.sh("a; unset -f gone; unalias b")
    job = tools.start("a; type -t gone b")
    eventually(lambda: tools.process(action="poll", session_id=job).value["status"] == "exited")
    assert tools.process(action="log", session_id=job).value["output"] == "2"


def test_concurrent_commands_keep_each_others_functions(tools):
    command = "echo in; until [ -e go ]; do sleep .02; done; slow() { echo 1; }"
    call = tools.session.submit("terminal", {"command": command})
    output_until(call, "in")
    tools.sh("quick() { echo 2; }; touch go")
    call.result(30)
    assert tools.sh("slow; quick") == "1\n2"


@pytest.mark.few_sites
def test_a_definition_that_is_too_large_is_dropped_with_a_notice(tools):
    result = tools.terminal(command="big=$(printf '%03000000d' 0); f() { echo ${#big}; }")
    assert "big could not be kept" in result.notices[0]
    assert tools.sh("f") == "0"


@pytest.mark.few_sites
def test_a_function_that_posix_mode_refuses_does_not_end_the_session(tools):
    tools.sh("a-b() { :; }; z() { echo kept; }; export POSIXLY_CORRECT=1")
    assert tools.sh("z; printenv POSIXLY_CORRECT") == "kept\n1"
