import json

import pytest

from hermes_tasks import UnknownCallError
from support.guarding import audit, new_session
from support.sessions import Tools, outcome_of

PROFILES = {
    "default": {"approvals": {"tools": {"write_file": "propose"}}},
    "commands": {"approvals": {"tools": {"terminal": "propose"}}},
    "reader": {"approvals": {"read_only": ["execute_code"]}},
}
TWO = "print(write_file('a', '1')); write_file('b', '2')"


def test_a_programs_proposals_come_as_one_batch_and_are_applied_once(guarded, client):
    batches = []
    tools = new_session(client, on_proposals=lambda it: batches.append(it) or "The user will decide.")
    result = tools.execute_code(code=TWO)
    first, second = result.proposals
    assert (batches, second.arguments["path"], tools.sh("ls")) == ([[first, second]], "b", "")
    assert result.value["output"].strip() == str({"proposed": True, "id": first.id})
    assert result.value["proposals"] == "The user will decide."
    applied = guarded.client().apply(first.id)
    assert (outcome_of(applied), tools.sh("mv a moved; cat moved")) == (("ok", None), "1")
    assert (client.apply(first.id).id, tools.sh("ls")) == (applied.id, "moved")
    assert audit(guarded, "--call", applied.id)[-1]["approver"] == f"proposal:{first.id}"


def test_the_command_line_lists_proposals_safely_and_applies_each_once(guarded, client):
    tools = new_session(client, profile="commands")
    commands = ["export API_TOKEN=hunter2hunter2; echo x >> runs; cat runs # \x1b[2J", "exit 7", "echo last"]
    program = tools.session.submit("execute_code", {"code": f"for it in {commands}: terminal(it)"})
    first, second, third = ids = [it.id for it in program.result().proposals]
    new_session(client).write_file(path="of another session", content="")

    text = guarded.command("proposals", "--session", tools.session.id).stdout
    assert [line.split()[0] for line in text.splitlines() if line.startswith(program.id)] == ids
    assert "cat runs # \\x1b[2J" in text
    assert [it for it in ("\x1b", "hunter2", "another session") if it in text] == []

    applied = guarded.command("apply", first, first, second, third)
    assert (applied.returncode, applied.stdout) == (7, "x\nx\n")
    assert f"{first} has already been applied" in applied.stderr
    assert f"Not applied: {third}" in applied.stderr
    assert tools.read_file(path="runs").value["total_lines"] == 1

    (row,) = json.loads(
        guarded.command("proposals", "--json", "--call", program.id, "--tool", "term*").stdout
    )
    assert (row["id"], row["profile"], row["arguments"]["command"]) == (third, "commands", "echo last")
    tools.session.close()
    gone = guarded.command("apply", third)
    assert (gone.returncode, "There is no proposal" in gone.stderr) == (2, True)


def test_a_failed_program_proposes_nothing(client):
    batches = []
    result = new_session(client, on_proposals=batches.append).execute_code(code=f"{TWO}; 1 / 0")
    assert (result.status, result.proposals, batches) == ("error", [], [])
    with pytest.raises(UnknownCallError):
        client.apply(result.calls[0].id)


def test_a_top_level_proposal_is_a_batch_of_one_and_cannot_outlast_its_scope(client):
    batches = []
    tools = new_session(client, on_proposals=batches.append)
    result = tools.write_file(path="a", content="1")
    assert (result.status, result.value["proposed"], batches) == ("proposed", True, [result.proposals])
    client.session(tools.session.id, toolsets=["terminal"])
    assert (outcome_of(client.apply(result.value["id"])), tools.sh("ls")) == (("error", "unknown_tool"), "")


def test_plan_mode_allows_only_what_reads_and_cannot_be_left(client):
    tools = new_session(client, plan_mode=True)
    for each in (tools, Tools(client.session(tools.session.id)), Tools(tools.session.delegate("child"))):
        assert each.search_files(pattern="x").status == "ok"
        refused = [
            each.terminal(command="true"),
            each.write_file(path="a", content=""),
            each.execute_code(code="1"),
        ]
        assert [it.error.code for it in refused] == ["blocked"] * 3


def test_what_the_operator_marks_read_only_runs_in_plan_mode_and_its_calls_are_still_judged(client):
    result = new_session(client, profile="reader", plan_mode=True).execute_code(
        code=f"search_files('x'); {TWO}"
    )
    assert [it.status for it in result.calls] == ["ok", "denied", "denied"]


def test_a_child_cannot_reach_past_its_parent_even_from_a_program(client):
    parent = new_session(client, toolsets=["file", "code_execution"]).session
    child = parent.delegate("child", toolsets=["code_execution", "terminal"], additional_tools=["read_file"])
    assert [it["function"]["name"] for it in child.definitions()] == ["execute_code", "read_file"]
    assert "'terminal'" in child.call("terminal", {"command": "true"}).error.message
    result = child.call("execute_code", {"code": "terminal('true'); search_files('x'); read_file('none')"})
    assert [it.decision for it in result.calls] == ["deny", "deny", "allow"]


def test_a_proposal_is_applied_only_in_the_directory_that_it_was_made_in(client):
    tools = new_session(client)
    tools.sh(r"mkdir $'one\xe9' two; cd one*")  # a name need not be UTF-8
    (proposal,) = tools.write_file(path="f", content="1").proposals
    assert "/one" in proposal.text
    tools.sh("cd ../two")
    assert outcome_of(client.apply(proposal.id)) == ("error", "tool_unavailable")
    tools.sh("cd ../one*")
    assert outcome_of(client.apply(proposal.id)) == ("ok", None)
    assert tools.sh("cd ..; ls one*; ls two") == "f"
