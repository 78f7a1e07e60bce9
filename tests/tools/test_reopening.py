import pytest

from support.coming_back import HOME, SET_UP_HOME, SET_UP_SHELL, SHELL, SHOW_HOME, SHOW_SHELL


@pytest.mark.own_environment
def test_a_reopened_session_is_as_it_was_left(open_session, request):
    has_home = request.node.callspec.params["site"] not in ("local", "ssh")
    tools = open_session("reopened", profile="lasting")
    tools.sh(f"{SET_UP_SHELL}\n{SET_UP_HOME}" if has_home else SET_UP_SHELL)
    tools.session.close()
    tools = open_session("reopened", profile="lasting")
    result = tools.terminal(command=SHOW_SHELL)
    assert (result.value["output"], result.value["exit_code"], result.notices) == (SHELL, 0, [])
    assert not has_home or tools.sh(SHOW_HOME) == HOME
    tools.session.delete()
