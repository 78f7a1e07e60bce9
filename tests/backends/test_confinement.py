import shutil
import socket

from support.machine import open_folder
from support.services import Fleet
from support.sessions import Tools, profile
from support.sites import on

pytestmark = on("confined")


def reaches(tools, family, address):
    code = f"import socket; print(socket.socket(socket.{family}).connect_ex({address!r}) == 0)"
    return tools.run(code) == "True\n"


def test_a_session_sees_its_workspace_and_the_programs_and_nothing_of_the_worker(fleet):
    worker = fleet.worker(profiles=profile(confine=False))  # the pool's policy wins
    Tools(fleet.client().session("other")).sh("touch theirs /tmp/theirs ~/theirs")
    tools = Tools(fleet.client().session("s"))
    assert tools.sh("touch mine; pwd; ls . /tmp ~ | grep -v :") == "/workspace\nmine"
    for path in (fleet.folder / "state", worker.config, "/etc/shadow", f"/proc/{worker.process.pid}/environ"):
        assert tools.terminal(command=f"test -e {path}").value["exit_code"] == 1
    assert "Read-only" in tools.write_file(path="/usr/new", content="").value["error"]
    assert tools.sh("grep CapEff /proc/self/status").endswith("0" * 16)


def test_there_is_no_network_unless_it_is_switched_on(fleet):
    fleet.worker(profiles=profile() | {"online": {"terminal": {"confine_network": True}}})
    offline, online = (Tools(fleet.client().session("s", profile=name)) for name in ("default", "online"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert [reaches(it, "AF_INET", server.getsockname()) for it in (offline, online)] == [False, True]
    assert "no network" in offline.session.definitions()[0]["function"]["description"]


def test_the_workers_files_are_hidden_even_inside_a_folder_that_it_is_given(site, no_process_is_left):
    with open_folder() as folder:
        fleet = Fleet(folder, site, options=["--unixsocket", folder / "r.sock"])
        try:
            url = f"unix://hermes:{fleet.redis.password}@{folder}/r.sock"
            given = {"shown": {"terminal": {"confine_paths": [str(folder)]}}}
            worker = fleet.worker(profiles=profile(cwd=str(folder)) | given, url=url)
            (folder / "plain").write_text("seen")
            for name in ("default", "shown"):
                tools = Tools(fleet.client().session("s", profile=name))
                assert (
                    tools.sh(f"cd {folder}; cat plain; ls -A state; cat {worker.config} 2>&-; true") == "seen"
                )
                assert not reaches(tools, "AF_UNIX", str(folder / "r.sock"))
                assert tools.terminal(command=f"mv {worker.config.parent} moved").value["exit_code"] == 1
            site.write_config(worker.config, profile(cwd=str(folder)) | given)  # the same, in a new file
            assert tools.sh(f"cat {worker.config} 2>&-; true") == ""
            for name, cwd in [("root", "/"), ("others", folder / "state/workspaces")]:
                error = Tools(fleet.client().session(name, cwd=cwd)).terminal(command="true").error
                assert "worker's own files" in error.message
        finally:
            fleet.close()


def test_without_bubblewrap_nothing_runs(fleet):
    (fleet.folder / "bin").mkdir()
    (fleet.folder / "bin/bash").symlink_to(shutil.which("bash"))
    fleet.worker(profiles=profile(), env={"PATH": str(fleet.folder / "bin")})
    error = Tools(fleet.client().session("s")).terminal(command=f"> {fleet.folder}/ran").error
    assert (error.code, "bubblewrap" in error.message) == ("backend_unavailable", True)
    assert not (fleet.folder / "ran").exists()
