"""The operator's hooks, and smart approvals with a stand-in for the model."""

from support.guarding import ASKS, MARK, audit, install, new_session
from support.waiting import TIMEOUT
from support.web import http_server


def recording(asked):
    return lambda request: asked.append(request.reasons) or "deny"


def test_hooks_decide_by_arguments_and_one_that_fails_denies(fleet, tmp_path):
    profiles = {"default": {"approvals": {"tools": {"write_file": "ask"}}}}
    fleet.worker(profiles=profiles, env=install(tmp_path, "hermes_tasks.hooks", names="support.hooks"))
    tools = new_session(fleet.client(), on_approval=lambda _: "deny")
    results = [
        tools.write_file(path=it, content="confidential") for it in ("allow", "other", "raise", "nonsense")
    ]
    assert [it.error and it.error.code for it in results] == [None, "approval_denied", "blocked", "blocked"]
    assert (tools.sh("ls"), tools.read_file(path="ask").error.code) == ("allow", "approval_denied")
    withheld = tools.read_file(path="allow")
    assert (withheld.error.code, "confidential" in withheld.text) == ("blocked", False)
    call = tools.session.submit("execute_code", {"code": "print(read_file('who')['error'])"})
    assert f"default {tools.session.id} {call.id}.1 {call.id}." in call.result(TIMEOUT).value["output"]

    large = ("[...Array(9e4).keys()]", "[...Array(9e4).keys(), 'confidential']", "Array(4e5).fill(0)")
    results = [tools.run_code(code=f"return {it}") for it in large]
    assert [it.error and it.error.code for it in results] == [None, "blocked", "limit_exceeded"]


def test_a_worker_does_not_start_without_its_hook(fleet, tmp_path):
    worker = fleet.start_worker(env=install(tmp_path, "hermes_tasks.hooks", gone="no_such_module"))
    assert (worker.process.wait(TIMEOUT), "The hook 'gone'" in worker.log) == (2, True)


def test_smart_mode_leaves_to_a_person_all_that_the_model_does_not_settle(fleet):
    def saying(word):
        return {"choices": [{"message": {"role": "assistant", "content": word}}]}

    replies = iter(
        [saying("APPROVE"), saying("Deny."), saying("ESCALATE"), saying("I cannot APPROVE"), (500, {}, b"")]
    )
    with http_server(lambda _: next(replies)) as server:
        model = {"base_url": f"{server.url}/v1", "model": "judge", "api_key": "the-key"}
        fleet.worker(
            profiles={"default": {"approvals": ASKS | {"mode": "smart"}, "auxiliary": {"approval": model}}}
        )
        asked = []
        tools = new_session(fleet.client(), on_approval=recording(asked))
        code = "import subprocess; subprocess.run(['true'] * 1)"
        outcomes = [(tools.execute_code(code=code).status, len(asked)) for _ in range(5)]
        assert outcomes == [("ok", 0), ("denied", 0), ("denied", 1), ("denied", 2), ("denied", 3)]
        # Only a person can approve a call that matches the operator's own rule.
        assert (tools.terminal(**MARK).status, len(asked), len(server.seen)) == ("denied", 4, 5)
    first = server.seen[0]
    assert (first.path, first.headers["Authorization"]) == ("/v1/chat/completions", "Bearer the-key")
    assert code in first.json["messages"][-1]["content"]
    assert [it["approver"] for it in audit(fleet, "--status", "ok")] == ["model:judge"]
