import pytest

from hermes_tasks import HermesTasksError, ScopeError
from hermes_tasks.toolsets.names import BASIC_TOOLSETS
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until


@pytest.fixture
def parent(fleet):
    fleet.worker(profiles=profile())
    return Tools(fleet.client().session("parent"))


@on("confined", "docker", "ssh")
def test_a_child_can_start_the_environment_and_shares_files_but_not_shell_state(fleet, site, parent, sleeper):
    child = Tools(parent.session.delegate("child"))
    process = child.start(str(sleeper))
    home = child.sh("pwd; touch shared; mkdir d; cd d; export WHO=child")
    result = parent.terminal(command='pwd; ls; echo "[$WHO]"; export WHO=parent')
    assert (result.value["output"], result.notices) == (f"{home}\nd\nshared\n[]", [])
    assert child.run("import os; print(os.getcwd()[-2:], terminal('echo $WHO')['output'])") == "/d child\n"
    assert parent.process(action="poll", session_id=process).value["status"] == "not_found"
    assert len(site.environments(fleet)) == 1


@on("confined", "docker", "ssh")
def test_closing_a_child_ends_its_own_work_and_not_the_parents(fleet, site, parent, sleeper):
    child = parent.session.delegate("child")
    grandchild = child.delegate("grandchild")
    parent.sh("export A=1")
    parent.start(str(sleeper))
    own_call = parent.session.submit("terminal", {"command": "until [ -e go ]; do sleep .02; done"})
    Tools(child).sh(f"export B=1; {sleeper} &")
    Tools(grandchild).start(str(sleeper))
    call = grandchild.submit("terminal", {"command": f"echo in; {sleeper}"})
    eventually(lambda: sleeper.count() == 4)
    child.close()
    assert (call.result(TIMEOUT).status, sleeper.count()) == ("cancelled", 1)
    assert (parent.sh("touch go; echo $A"), own_call.result(TIMEOUT).status) == ("1", "ok")
    assert len(fleet.keys("session:" + "?" * 32)) == 1
    with pytest.raises(HermesTasksError, match="closed"):
        grandchild.call("terminal", {"command": "true"})
    assert Tools(parent.session.delegate("child")).sh('echo "[$B]"') == "[]"


@on("confined")
def test_a_child_has_its_parents_overrides_and_also_gets_the_restart_notice(fleet, parent, tmp_path):
    child = Tools(parent.session.delegate("child"))
    for tools in (parent, child):
        tools.sh("true")
    fleet.client().session("parent", cwd=tmp_path)
    for tools in (child, parent):
        result = tools.terminal(command="pwd")
        assert (result.value["output"], "settings" in result.notices[0]) == (str(tmp_path), True)


@on("confined")
def test_a_childs_scope_is_within_its_parents_now_and_later(fleet, parent):
    fleet.client().session("parent", toolsets=["file", "terminal"])
    child = parent.session.delegate("c", toolsets=["file", "code_execution"], additional_tools=["process"])
    names = [it["function"]["name"] for it in child.definitions()]
    assert names == [*BASIC_TOOLSETS["file"], "process"]
    assert Tools(child).execute_code(code="1").error.code == "unknown_tool"
    fleet.client().session("parent", toolsets=["terminal"])
    assert Tools(child).read_file(path="f").error.code == "unknown_tool"


@on("confined")
def test_a_childs_id_is_scoped_to_its_parent(fleet, parent):
    client = fleet.client()
    Tools(parent.session.delegate("child")).sh("touch mine; export A=1")
    for stranger in (client.session("child"), client.session("other").delegate("child")):
        assert Tools(stranger).sh('ls; echo "[$A]"') == "[]"
    assert Tools(client.session("parent").delegate("child")).sh("echo $A") == "1"


@on("confined")
def test_a_childs_process_events_are_its_own(parent):
    child = parent.session.delegate("child")
    call = child.submit("terminal", {"command": "echo bye", "background": True, "notify_on_complete": True})
    assert next(child.events(timeout=TIMEOUT)).call_id == call.id
    with pytest.raises(TimeoutError):
        next(parent.session.events(timeout=0))
    output_until(child.submit("terminal", {"command": "echo fine"}), "fine")


@on("local")
def test_delegation_has_a_depth_limit(fleet):
    session = fleet.client().session("root")
    for _ in range(16):
        session = session.delegate("child")
    with pytest.raises(ScopeError, match="16 levels"):
        session.delegate("child")
