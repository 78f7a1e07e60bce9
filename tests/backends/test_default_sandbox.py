"""The sandbox that a local session gets when `terminal.confine` is unset, on a worker that is not root."""

import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from hermes_tasks.store import fleet_status
from support.machine import ROOT, missing, open_folder
from support.services import Fleet, clean_environment
from support.sessions import Tools, profile
from support.sites import on
from support.unprivileged import UID
from support.waiting import eventually

every_sandbox = on("bubblewrap", "landlock", "old-landlock")
both_sandboxes = on("bubblewrap", "landlock")
SECRET = "in-the-gateways-env-file"


def write(path, text, mode=0o666):
    """Write a file that any user may change, so that only a sandbox can protect it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def open_directory(path):
    path.mkdir(parents=True)
    path.chmod(0o777)
    return path


def succeeds(tools, command):
    return tools.terminal(command=command).value["exit_code"] == 0


def install_programs(site, folder):
    """Install programs as real installers do, each beside something private. Return the worker's PATH."""
    home, gateway = site.folder / "home", folder / "gateway"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", gateway / ".venv"], check=True)
    write(next(gateway.glob(".venv/lib/*/site-packages")) / "greeting.py", "print('from a venv')")
    write(gateway / ".venv/bin/greet", f"#!{gateway}/.venv/bin/python\nimport greeting", 0o755)
    write(home / ".local/share/tools/linked/lib/words", "by a link")
    script = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/words"'
    linked = write(home / ".local/share/tools/linked/bin/linked", script, 0o755)
    write(home / ".local/bin/secrets.env", SECRET)
    if not (home / ".local/bin/linked").exists():
        (home / ".local/bin/linked").symlink_to(linked)
    write(home / ".local/share/keyrings/login", SECRET)
    write(home / ".cargo/bin/crate", "#!/bin/sh\necho beside credentials", 0o755)
    write(home / ".cargo/credentials.toml", SECRET)
    write(gateway / "manage", "#!/bin/sh\necho in a project", 0o755)
    write(gateway / "users.db", SECRET)
    write(gateway / "_speedups.cpython-311-x86_64-linux-gnu.so", "")
    write(gateway / "copied-from-windows.yaml", SECRET, 0o777)
    write(gateway / ".venv/bin/activate", f"export OPENAI_API_KEY={SECRET}")
    conda = folder / "conda"
    write(conda / "bin/snake", '#!/bin/sh\ncat "$(dirname "$0")/../etc/conda/activate.d/gdal.sh"', 0o755)
    write(conda / "etc/conda/activate.d/gdal.sh", "with conda\n")
    write(conda / ".condarc", f"channels: [https://example.com/t/{SECRET}/private]")
    for prefix in (conda, conda / "envs/gateway"):
        write(prefix / "conda-meta/state", json.dumps({"env_vars": {"CHAT_TOKEN": SECRET}}))
        write(prefix / "etc/conda/activate.d/env_vars.sh", f"export BROKER=redis://:{SECRET}@broker")
    for number in range(600):  # more than one argument of a command can list
        write(conda / f"conda-meta/{number:0240}.json", "{}")
    return f"{site.path}:{gateway}/.venv/bin:{home}/.local/bin:{home}/.cargo/bin:{gateway}:{conda}/bin"


@pytest.fixture(scope="module")
def served(site):
    with (
        open_folder() as folder,
        closing(Fleet(folder, site)) as fleet,
        pytest.MonkeyPatch.context() as patch,
    ):
        fleet.env_file = write(folder / "gateway/.env", f"CHAT_TOKEN={SECRET}\n")
        fleet.project = open_directory(folder / "project")
        init = write(site.folder / "home/init.sh", "export FROM_INIT=yes\n")
        patch.setattr(site, "path", install_programs(site, folder))
        profiles = {
            "default": {
                "env_file": str(fleet.env_file),
                "terminal": {"shell_init_files": [f"~/{init.name}"]},
            },
            "plain": {"terminal": {"confine": False}},
            "guarded": {"approvals": {"mode": "manual"}},
            "warm": {"terminal": {"warm_pool": 1}},
            "surrounded": {"terminal": {"confine_paths": [str(folder)]}},
            "offline": {"terminal": {"confine_network": False}},
        }
        fleet.worker(profiles=profiles, env={"WORKERS_OWN": SECRET})
        fleet.gateway = fleet.client()
        fleet.open = lambda name, **options: Tools(fleet.gateway.session(name, **options))
        yield fleet


@every_sandbox
def test_what_the_plain_machine_shows_is_hidden(served, site):
    other, worker, home = served.open("other"), served.workers[0], site.folder / "home"
    other.sh("echo private | tee mine ~/mine $TMPDIR/mine")
    theirs = [it for it in served.folder.glob("state/**/mine") if it.read_text() == "private\n"]
    assert len(theirs) == 3
    private = [served.env_file, worker.config, served.folder / "gateway/users.db", *theirs]
    private += [home / it for it in (".local/bin/secrets.env", ".local/share/keyrings/login")]
    installed = [*served.folder.glob("gateway/**/*"), *served.folder.glob("conda/**/*")]
    private += [it for it in installed if it.is_file() and SECRET.encode() in it.read_bytes()]
    attempts = [f"grep -q . {path}" for path in (*private, home / ".cargo/credentials.toml")]
    attempts += [
        f"ls {served.folder}/state/guests",
        f"ls {home}/.local/share/keyrings",
    ]
    attempts += [f"cat /proc/*/environ | grep -qa {it}" for it in (SECRET, served.redis.password)]
    plain, sandboxed = served.open("s", profile="plain"), served.open("s")
    assert [it for it in attempts if not succeeds(plain, it)] == []
    assert [it for it in attempts if succeeds(sandboxed, it)] == []
    sandboxed.terminal(command=f"echo ADDED=1 >> {served.env_file}")
    assert "ADDED" not in served.env_file.read_text()
    for path in private:
        result = sandboxed.read_file(path=str(path))
        assert (result.status != "ok", result.value["content"]) == (True, ""), path
    assert "False" in sandboxed.run(f"import os; print('{SECRET}' in str(os.environ))")
    assert served.redis.password not in sandboxed.sh("cat /proc/*/cmdline; true")


@both_sandboxes
def test_no_command_line_shows_a_call_or_a_secret(served, sleeper):
    tools, private = served.open("busy"), uuid.uuid4().hex
    command = f"export KEY={private}; {sleeper}; true"
    tools.sh(f"export EARLIER={private}")
    tools.start(command)
    tools.start(command, pty=True)
    call = tools.session.submit("execute_code", {"code": f"terminal({command!r})"})
    eventually(lambda: sleeper.count() == 3)
    descendants = psutil.Process(served.workers[0].process.pid).children(recursive=True)
    lines = str([it.info for it in psutil.process_iter(["cmdline"]) if it in descendants])
    assert lines.count(sleeper.seconds) == 3
    assert [it for it in (private, SECRET, served.redis.password) if it in lines] == []
    call.cancel()
    tools.session.close()


@every_sandbox
def test_another_sessions_file_cannot_be_emptied_or_removed(served):
    victim = served.open("victim")
    path = victim.sh("echo kept > file; realpath file")
    attempts = ["os.truncate(path, 0)", "os.open(path, os.O_TRUNC)", "os.unlink(path)", "os.link(path, 'a')"]
    code = "".join(f"try:\n    {it}\nexcept OSError:\n    print('refused')\n" for it in attempts)
    assert served.open("s").run(f"import os\npath = {path!r}\n{code}") == "refused\n" * len(attempts)
    assert victim.sh("cat file") == "kept"


@every_sandbox
def test_a_sandbox_has_the_network_but_none_of_the_machines_socket_files(served):
    def reaches(profile, family, address):
        code = f"import socket; socket.socket(socket.{family}).connect({address!r})"
        return served.open("s", profile=profile).execute_code(code=code).status == "ok"

    path = str(served.folder / "daemon.sock")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(path, family=socket.AF_UNIX),
    ):
        os.chmod(path, 0o777)
        assert reaches("default", "AF_INET", tcp.getsockname())
        assert [reaches(it, "AF_UNIX", path) for it in ("plain", "default")] == [True, False]
        assert not reaches("offline", "AF_INET", tcp.getsockname())


@every_sandbox
def test_the_programs_on_the_workers_path_run(served):
    tools = served.open("s")
    expected = ["from a venv", "by a link", "beside credentials", "in a project", "with conda", "yes"]
    assert tools.sh("greet; linked; echo; crate; manage; snake; echo $FROM_INIT").splitlines() == expected
    assert not succeeds(tools, "touch $(dirname $(which greet))/planted")
    pool = "import multiprocessing; print(multiprocessing.get_context('fork').Pool(2).map(abs, [-1]))"
    assert tools.run(pool) == "[1]\n"
    assert tools.sh("tty", pty=True).startswith("/dev/pts/")


@both_sandboxes
def test_the_guard_and_a_sessions_cwd_work_in_a_sandbox(served):
    asked = []
    guarded = served.open("s", profile="guarded", on_approval=lambda it: asked.append(it) or "deny")
    guarded.sh("mkdir kept")
    assert (guarded.terminal(command="rm -rf kept").status, len(asked)) == ("denied", 1)
    tools = served.open("borrower", cwd=served.project)
    assert tools.sh("echo made > new; pwd") == str(served.project)
    assert (served.project / "new").read_text() == "made\n"
    assert not succeeds(tools, f"cat {served.env_file}")
    assert tools.read_file(path=write(served.project / ".env", "A=1").name).status == "denied"


@both_sandboxes
def test_the_home_folder_lasts_as_long_as_the_workspace(served, site):
    before = set(site.workspaces(served))
    tools = served.open("homely")
    assert tools.write_file(path="~/.bashrc", content="mine").value["bytes_written"] == 4
    tmp = tools.sh("echo $TMPDIR")
    tools.write_file(path=f"{tmp}/scratch", content="passing")
    assert tools.sh("cat $TMPDIR/scratch") == "passing"
    assert not succeeds(tools, "mkdir /elsewhere")  # or the folder would be lost silently
    tools.session.close()
    again = served.open("homely")
    assert again.sh("cat ~/.bashrc; cat $TMPDIR/scratch 2>&-; true") == "mine"
    again.session.delete()
    assert set(site.workspaces(served)) <= before
    if site.name == "bubblewrap":
        assert tmp == "/var/tmp"  # a mount point inside the sandbox
    else:
        assert not os.path.lexists(tmp)  # a symlink on the machine, which is removed with the environment


@both_sandboxes
def test_a_warm_sandbox_has_the_paths_of_a_later_one(served):
    def guest_ids():
        return {path.name for path in served.folder.glob("state/guests/*/*")}

    store = served.gateway._context.store
    eventually(lambda: fleet_status.status(store)["workers"][0]["warm"], "the warm pool to fill")
    ready, tools = guest_ids(), served.open("warmed", profile="warm")
    paths = tools.sh("echo a > file; echo b > ~/file; pwd -P; echo ~")
    adopted = {it.name for it in served.folder.glob("state/guests/*/*") if it.name in ready}
    tools.session.close()
    assert adopted - guest_ids()  # the environment that has ended was there before its session
    assert served.open("warmed", profile="warm").sh("pwd -P; echo ~; cat file ~/file") == f"{paths}\na\nb"


@both_sandboxes
def test_the_workers_own_files_inside_a_cwd_are_hidden_or_the_call_says_why_not(served, site):
    result = served.open("beside", cwd=served.env_file.parent).terminal(command="cat .env; ls manage")
    if site.name == "bubblewrap":
        assert (SECRET in result.text, "redacted" in result.text) == (False, False)
        assert result.value["output"].endswith("manage")
    else:
        assert result.error.code == "backend_unavailable"
        assert f"cannot hide the worker's own {served.env_file}" in result.error.message


@both_sandboxes
def test_a_state_folder_inside_a_folder_that_is_shown_is_usable_and_hidden(served):
    theirs = served.open("other").sh("echo private > theirs; realpath theirs")
    tools = served.open("s", profile="surrounded")
    assert tools.sh(f"echo mine > file; cat file {served.folder}/gateway/users.db") == f"mine\n{SECRET}"
    assert not succeeds(tools, f"cat {theirs}")


@both_sandboxes
def test_a_program_that_is_uninstalled_stops_no_later_sandbox(served, site):
    program = write(served.folder / "passing/bin/passing", "#!/bin/sh\necho here", 0o755)
    (site.programs / "passing").symlink_to(program)
    assert served.open("before").sh("passing") == "here"
    shutil.rmtree(served.folder / "passing")
    assert served.open("after").sh("echo works") == "works"


@both_sandboxes
def test_an_application_keeps_a_library_that_is_named_like_a_secret(served, site):
    folder = served.folder / "application"
    write(folder / "libtokenizer.so.1", "\x7fELF", 0o644)
    write(folder / "token", SECRET)
    program = write(folder / "app", f"#!/bin/sh\ncd {folder}; cat libtokenizer.so.1 token 2>&-; true", 0o755)
    (site.programs / "app").symlink_to(program)
    assert served.open("applied").sh("app | tail -c +2") == "ELF"


def doctor(site, folder, terminal):
    config = write(folder / "config.yaml", yaml.safe_dump({"profiles": {"default": {"terminal": terminal}}}))
    argv = [
        *site.command(folder / "state"),
        "doctor",
        "--json",
        "--config",
        config,
        "--state-dir",
        folder / "state",
    ]
    done = subprocess.run(argv, capture_output=True, env=clean_environment(), timeout=60, check=False)
    checks = json.loads(done.stdout)["checks"]
    return " ".join(
        f"{it['status']}: {it['message']} {it['fix']}" for it in checks if "backend" in it["check"]
    )


@every_sandbox
def test_doctor_says_what_is_enforced(site, short_path):
    report = doctor(site, short_path, {})
    assert f"The sandbox is enforced: {site.name} hides" in report
    how = "(by an rlimit and polling)"
    assert f"5,120 MiB of memory {how}, 1,024 processes {how} and 51,200 MiB of disk" in report
    assert ("Landlock is weaker" in report, "apparmor_parser" in report) == (site.name == "Landlock",) * 2
    assert ("can send signals" in report) == (site.version < 6)


@on("landlock")
def test_with_no_way_to_make_a_sandbox_nothing_runs(site, site_fleet, monkeypatch):
    monkeypatch.setattr(site, "entry", ["-c", WITHOUT_LANDLOCK + "import hermes_tasks.__main__"])
    shared = open_directory(site_fleet.folder / "shared")
    site_fleet.worker(profiles=profile() | {"strict": {"terminal": {"confine": True}}})
    tools = Tools(site_fleet.client().session("s", cwd=shared))
    error = tools.terminal(command="touch ran").error
    assert (error.code, list(shared.iterdir())) == ("backend_unavailable", [])
    assert all(it in error.message for it in ("no Landlock", "install bubblewrap", "terminal.confine: false"))


@on("landlock")
def test_the_strict_sandbox_never_falls_back_on_landlock(site_fleet):
    site_fleet.worker(profiles=profile(confine=True))
    error = Tools(site_fleet.client().session("s")).terminal(command="true").error
    assert (error.code, "bwrap" in error.message) == ("backend_unavailable", True)


# The kernel itself then answers that it has no landlock_create_ruleset.
WITHOUT_LANDLOCK = """
import ctypes, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
libc = ctypes.CDLL(None)
program = struct.pack("HP", 4, ctypes.addressof(code))
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0
"""
EMBEDDED = """
import sys
from hermes_tasks import Client
with Client.embedded() as client:
    print(client.session("s").call("terminal", {"command": sys.argv[1]}).value["output"])
"""


@both_sandboxes
def test_an_embedded_client_is_sandboxed_and_a_persons_own_command_is_not(site, short_path, monkeypatch):
    def output(*arguments):
        argv = [*site.command(short_path / "state"), *arguments]
        return subprocess.run(
            argv, capture_output=True, text=True, env=clean_environment(), timeout=60, check=True
        ).stdout

    command = f"cat {write(short_path / 'notes', 'readable')} 2>&- || echo hidden"
    arguments = json.dumps({"command": f"cd {short_path}; {command}"})
    assert output("call", "terminal", arguments).strip() == "readable"
    monkeypatch.setattr(site, "entry", ["-c", EMBEDDED])
    assert output(command).strip() == "hidden"


@both_sandboxes
def test_root_runs_a_users_programs_and_shows_no_server_in_usr_local(site, short_path):
    if os.getuid() != 0:
        missing("root")
    home, local = short_path / "alice", short_path / "local"
    write(home / "bin/hers", "#!/bin/sh\necho hers", 0o755)
    os.chown(home, UID, UID)
    home.chmod(0o750)
    write(local / "share/words", "shared\n")
    write(local / "redis/redis.conf", f"requirepass {SECRET}")
    python = Path(sys.executable).resolve()
    if python.is_relative_to("/usr/local"):
        pytest.skip("The test would cover its own Python.")
    mounting = ["unshare", "--mount", "sh", "-c", f'mount --bind {local} /usr/local && exec "$@"', "sh"]
    command = "hers; cat /usr/local/share/words /usr/local/redis/redis.conf 2>&-"
    env = clean_environment() | {"PATH": f"{site.path}:{home}/bin"}
    argv = [*mounting, sys.executable, "-c", EMBEDDED, command]
    done = subprocess.run(argv, capture_output=True, text=True, env=env, timeout=60, check=True)
    assert done.stdout.split() == ["hers", "shared"]


@on("landlock")
@pytest.mark.parametrize("has_landlock", [True, False])
def test_the_demo_runs_without_bubblewrap(site, short_path, monkeypatch, has_landlock):
    shutil.copytree(ROOT / "examples/demo", short_path / "demo")
    start = f"import runpy; runpy.run_path('{short_path}/demo/run.py')"
    monkeypatch.setattr(site, "entry", ["-c", start if has_landlock else WITHOUT_LANDLOCK + start])
    argv = site.command(short_path / "state")
    done = subprocess.run(
        argv, capture_output=True, text=True, env=clean_environment(), timeout=60, check=False
    )
    assert ("cannot make a sandbox" in done.stdout) != has_landlock
    assert (done.returncode, "Finished: ok" in done.stdout) == (0, True), done.stderr
