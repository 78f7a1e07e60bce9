import socket

from support.sessions import Tools, profile
from support.sites import on

pytestmark = on("apptainer")


def test_a_session_runs_unprivileged_and_sees_neither_the_host_nor_other_sessions(fleet):
    worker = fleet.worker(profiles=profile())
    Tools(fleet.client().session("other")).sh("touch theirs /tmp/theirs ~/theirs")
    tools = Tools(fleet.client().session("s"))
    assert tools.sh("id -u") != "0"
    assert "theirs" not in tools.sh("ls . /tmp ~")
    assert tools.terminal(command=f"test -e {worker.config}").value["exit_code"] == 1


def test_the_network_can_be_switched_off(fleet):
    fleet.worker(profiles=profile() | {"offline": {"terminal": {"container_network": False}}})
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0)"
        reached = [
            Tools(fleet.client().session("s", profile=name)).run(code) for name in ("default", "offline")
        ]
    assert reached == ["True\n", "False\n"]


def test_without_persistence_no_file_stays(fleet, site):
    fleet.worker(profiles=profile(container_persistent=False))
    session = fleet.client().session("s")
    Tools(session).sh("mkdir -p a/b; chmod 500 a")
    session.close()
    assert site.workspaces(fleet) + site.environments(fleet) == []


def test_a_missing_image_or_python_is_explained(fleet):
    fleet.worker(profiles=profile(python="python0"))
    for image, cause in [(None, "terminal.python"), ("/no/image", "/no/image")]:
        error = Tools(fleet.client().session(cause, image=image)).terminal(command="true").error
        assert (error.code, cause in error.message) == ("backend_unavailable", True)
        assert ("Python 3.8" in error.message) == (image is None)
