import pytest

from support.terminals import PseudoTerminal
from support.waiting import eventually


@pytest.mark.own_environment
def test_a_shell_is_a_real_terminal_with_the_agents_state_and_changes_none_of_it(
    shared_fleet, tools, sleeper
):
    tools.sh("mkdir sub; cd sub; export STAGE='a b'; greet() { echo hello $1; }; alias hi='greet you'")
    exported = "env -u TERM -u SHLVL -u OLDPWD -u _ -u PROMPT_COMMAND | sort"
    before = tools.sh(f"{exported}; id; type hi greet")
    with PseudoTerminal(shared_fleet, tools.session.id) as terminal:
        terminal.prompt()
        assert terminal.run(f"{exported}; id; type hi greet") == before
        assert terminal.run("hi; stty size; echo é > note") == "hello you\n30 100"

        terminal.type("bash -c 'trap \"stty size; exit\" WINCH; echo set$?; while sleep .05; do :; done'\r")
        terminal.expect("set0")
        terminal.resize(50, 132)
        terminal.expect("50 132")
        terminal.prompt()

        terminal.type(f"{sleeper}\r")
        eventually(sleeper.count, "the command to start")
        terminal.type("\x1a")
        terminal.expect("Stopped")
        terminal.type("yes\r")
        terminal.expect("(y\n){1000}")
        terminal.type("\x03")
        terminal.prompt()
        assert terminal.run("bg >/dev/null; cd ..; export STAGE=mine; unset -f greet") == ""

        terminal.type("exit 42\r")
        assert (terminal.wait(), sleeper.count()) == (42, 0)
    assert (tools.sh(f"{exported}; id; type hi greet"), tools.sh("cat note")) == (before, "é")
