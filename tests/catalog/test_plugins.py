"""Plugins: their tools, approvals, tickets and hosts."""

import psutil
import pytest

from support.catalog import code_of, names, ok, source
from support.guarding import ASKS, MARK, install, marks, new_session, requests_of
from support.machine import ROOT
from support.sessions import outcome_of
from support.waiting import TIMEOUT, eventually

TOOLBOX = ROOT / "tests/support/toolbox.py"
ALLOWED = {"tools": {"*": "allow"}, **ASKS}
PROFILES = {
    "default": {"plugins": [str(TOOLBOX)], "approvals": ALLOWED},
    "hasty": {"plugins": {"toolbox": {"path": str(TOOLBOX), "timeout": 2}}, "approvals": ALLOWED},
    "missing": {"plugins": ["nowhere"]},
}
ENV = {"WORKERS_OWN": "hidden"}
pytestmark = pytest.mark.xdist_group(__name__)


@pytest.fixture
def tools(client):
    return new_session(client)


def test_a_typed_function_is_found_described_and_called(tools):
    assert names(tools.tool_search(query="geometry")) == ["shift"]
    described = ok(tools.tool_describe(name="shift"))
    assert (described["description"], described["parameters"]["required"]) == ("Moves a point.", ["point"])
    assert described["parameters"]["properties"]["by"]["description"] == "How far."
    assert ok(tools.tool_call(name="shift", arguments={"point": {"x": 1}, "by": "2"})) == {"x": 3, "y": 0}
    assert code_of(tools.shift(point={"x": 1}, by=-1)) == "invalid_arguments"
    assert tools.fail().value == {"error": "LookupError: no such thing"}


@pytest.mark.parametrize("value", ["one\ntwo", '{"a": 1}', [1, None], 0, {"error": "as it is"}])
def test_any_value_comes_back_unchanged(tools, value):
    result = tools.same(json=value)
    assert ok(result) == value
    assert result.text == value or not isinstance(value, str)
    assert tools.run(f"print(repr(tool_call('same', {{'json': {value!r}}})))") == f"{value!r}\n"


def test_a_plugin_runs_outside_the_worker_and_learns_only_who_calls(tools, served):
    pid, profile, session, variables = ok(tools.who())
    assert pid != served.workers[0].process.pid
    assert (profile, session) == ("default", tools.session.id)
    assert not {"WORKERS_OWN", "HERMES_TASKS_BROKER_URL"} & set(variables)


def test_what_cannot_be_registered_is_left_out(tools, client):
    assert [code_of(it) for it in (tools.absent(), tools.untypable())] == ["unknown_tool"] * 2
    assert tools.sh("echo real") == "real"
    refused = eventually(lambda: source(client, "plugin-toolbox").get("refused"), "the refusals")
    assert sorted(refused) == ["terminal", "untypable"]
    assert "entry point 'nowhere'" in source(client, "plugin-nowhere", "missing")["reason"]


def test_a_ticket_allows_fifty_calls_four_at_once_with_receipts(tools):
    command = "touch in.$$; sleep .1; echo in.* | wc -w; rm in.$$"
    crowds = ok(tools.use(name="terminal", arguments={"command": command}, times=12))
    assert 1 < max(int(it["output"]) for it in crowds) <= 4
    result = tools.use(name="search_files", arguments={"pattern": "x"}, times=52)
    assert ok(result).count("limit_exceeded") == 2
    assert [(it.tool, it.status) for it in result.calls] == [("search_files", "ok")] * 50


def test_a_ticket_is_for_one_top_level_call_and_the_sessions_built_in_tools(client, tools):
    for name in ("execute_code", "tool_call", "shift"):
        assert ok(tools.use(name=name, arguments={})) == ["unknown_tool"]
    echo = {"name": "terminal", "arguments": {"command": "echo ran"}}
    assert ok(tools.use(**echo, stale=True)) == ["blocked"]
    assert tools.run(f"print(tool_call('use', {echo}))") == "['blocked']\n"
    assert ok(new_session(client, toolsets=["file", "plugin-toolbox"]).use(**echo)) == ["unknown_tool"]


def test_a_plugins_deadline_pauses_during_an_approval_and_a_hang_kills_its_host(client, tmp_path):
    tools = new_session(client, profile="hasty")
    call = tools.session.submit("use", {"name": "terminal", "arguments": MARK})
    (request,) = requests_of(call)
    with pytest.raises(TimeoutError):
        call.result(2.5)
    client.answer(request.id, "once")
    assert (outcome_of(call), marks(tools)) == (("ok", None), 1)

    pid = ok(tools.who())[0]
    assert tools.version(until=str(tmp_path / "never")).status == "timeout"
    assert ok(tools.who())[0] != pid
    eventually(lambda: not psutil.pid_exists(pid), "the host to end")


def test_a_cancel_stops_a_tool_that_ignores_it_and_other_calls_finish(tools, tmp_path):
    pid = ok(tools.who())[0]
    deaf, other = (
        tools.session.submit("version", {"marker": str(tmp_path / it), "until": str(tmp_path / f"{it}.end")})
        for it in ("deaf", "other")
    )
    eventually(lambda: len(list(tmp_path.iterdir())) == 2, "both to start")
    deaf.cancel()
    assert outcome_of(deaf) == ("cancelled", "cancelled")
    (tmp_path / "other.end").touch()
    assert outcome_of(other) == ("ok", None)
    eventually(lambda: not psutil.pid_exists(pid), "the host to end")


def test_a_crash_fails_the_call_and_the_host_is_restarted(tools):
    assert tools.fail(hard=True).error.details == {"started": True}
    assert ok(tools.version()) == 1


def test_a_plugin_comes_from_an_entry_point_and_only_to_a_profile_that_names_it(fleet, tmp_path):
    (tmp_path / "packaged.py").write_text(TOOLBOX.read_text())
    env = install(tmp_path, "hermes_tasks.plugins", box="packaged")
    fleet.worker(profiles={"default": {"plugins": ["box"], "approvals": ALLOWED}, "other": {}}, env=env)
    assert ok(new_session(fleet.client()).version()) == 1
    assert code_of(new_session(fleet.client(), profile="other").version()) == "unknown_tool"


def test_an_approval_holds_only_for_the_same_plugin_tool_and_arguments(fleet, tmp_path):
    file, client = tmp_path / "box.py", fleet.client()

    def write(version):
        file.write_text(TOOLBOX.read_text().replace("VERSION = 1", f"VERSION = {version}"))

    def configure(plugins, **approvals):
        fleet.site.write_config(worker.config, {"default": {"plugins": plugins, "approvals": approvals}})

    def answered(arguments, meanwhile=lambda: None):
        call = tools.session.submit("version", arguments)
        (request,) = requests_of(call)
        meanwhile()
        client.answer(request.id, "always")
        return call

    write(1)
    worker = fleet.worker(profiles={"default": {"plugins": {"box": str(file)}}})
    tools = new_session(client)
    assert ok(answered({}).result(TIMEOUT)) == ok(tools.version()) == 1
    assert ok(answered({"marker": ""}).result(TIMEOUT)) == 1
    write(2)
    assert ok(answered({}).result(TIMEOUT)) == 2
    configure({"another": str(file)})
    assert ok(answered({}).result(TIMEOUT)) == 2

    ran = tmp_path / "ran"
    for meanwhile in (
        lambda: write(3),
        lambda: configure({"another": {"path": str(file), "enabled": False}}),
    ):
        assert outcome_of(answered({"marker": str(ran)}, meanwhile)) == ("error", "tool_unavailable")
    assert not ran.exists()

    configure({"box": str(file)}, tools={"version": "allow", "shift": "propose"})
    (proposal,) = tools.shift(point={"x": 1}).proposals
    call = tools.session.submit("version", {"marker": str(ran), "until": str(tmp_path / "end")})
    eventually(ran.exists, "it to start")
    write(4)
    (tmp_path / "end").touch()
    assert call.result(TIMEOUT).value["error"].startswith("The tool was changed or disabled while it ran")
    assert outcome_of(client.apply(proposal.id)) == ("error", "tool_unavailable")


def test_plugins_load_in_common_layouts_and_a_slow_one_delays_no_other(fleet, tmp_path):
    head = "from hermes_tasks.plugin import tool\n"
    proxy = "class Proxy:\n  def __getattr__(self, name): raise RuntimeError\nrequest = Proxy()\n"
    files = {
        "slow.py": "import time; time.sleep(600)",
        "email.py": f"{head}import email.utils, helper\n{proxy}@tool\ndef beside(): return helper.NUMBER",
        "helper.py": "NUMBER = 1",
        "kit/__init__.py": "NUMBER = 2; from . import more",
        "kit/more.py": f"{head}import kit\n@tool\ndef inside(): return kit.NUMBER",
        "typo.py": "\ndef broken(:",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    plugins = [str(tmp_path / it) for it in ("slow.py", "email.py", "kit", "typo.py")]
    fleet.worker(profiles={"default": {"plugins": plugins, "approvals": ALLOWED}})
    client = fleet.client()
    eventually(
        lambda: all(source(client, f"plugin-{it}").get("tools") for it in ("email", "kit")), "the tools"
    )
    tools = new_session(client)
    assert (ok(tools.beside()), ok(tools.inside()), source(client, "plugin-slow")["state"]) == (
        1,
        2,
        "starting",
    )
    assert "typo.py, line 2" in eventually(lambda: source(client, "plugin-typo")["reason"], "the reason")
