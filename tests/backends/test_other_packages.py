from support.machine import ROOT
from support.sessions import Tools, profile
from support.sites import on


@on("confined")
def test_a_backend_is_added_through_an_entry_point(fleet, tmp_path):
    metadata = tmp_path / "plain-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plain\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[hermes_tasks.backends]\nplain = support.plain_backend:PlainBackend\n"
        "broken = no_such_module:Backend\n"
    )
    profiles = profile(backend="Plain", backend_options={"folder": str(tmp_path)})
    profiles["broken"] = {"terminal": {"backend": "broken"}}
    fleet.worker(profiles=profiles, pool={}, env={"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}"})
    session = fleet.client().session("s")
    assert Tools(session).run("print(terminal('pwd; touch made')['output'])") == "/workspace\n"
    assert (session.info()["backend"], len(list(tmp_path.glob("*/workspace/made")))) == ("plain", 1)
    session.close()
    error = Tools(fleet.client().session("s", profile="broken")).terminal(command="true").error
    assert (error.code, "no_such_module" in error.message) == ("backend_unavailable", True)
