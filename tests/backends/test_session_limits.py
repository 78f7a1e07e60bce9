"""A session's limits on memory and processes: by rlimits for an ordinary user, and by a cgroup for root.

Each hog is bounded by its own construction, so a limit that fails costs the machine little.
"""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from hermes_tasks.backends import cgroups
from support.machine import missing, open_folder
from support.services import Fleet
from support.sessions import outcome_of, run_until, session_opener
from support.sites import on
from support.waiting import TIMEOUT, eventually, output_until

everywhere = on("bubblewrap", "landlock", "confined", "docker")
by_rlimits = on("bubblewrap", "landlock")
by_cgroup = on("confined", "docker")
MEMORY, PROCESSES = 128, 32
# It keeps its memory for long enough that polling is sure to see it.
HOG = "import time; data = b'x' * ({} << 20); time.sleep(20)"
FORKS = """
import os, time
for _ in range({}):
    os.fork() or time.sleep(60) or os._exit(0)
"""
# A fork shares its parent's pages. Until its exec, a child of vfork shares all of the parent's memory.
SHORT_LIVED_CHILDREN = """
import os, subprocess, time
data, end = b'x' * (90 << 20), time.monotonic() + 3
while time.monotonic() < end:
    for pid in [os.fork() or os._exit(0) for _ in range(3)]:
        os.waitpid(pid, 0)
    subprocess.run(['true'])
"""


@pytest.fixture(scope="module")
def served(site):
    if (
        site.pool == "local"
        and len({it for parent in cgroups.find_writable() for it in parent.controllers}) < 2
    ):
        missing("A writable cgroup")
    with open_folder() as folder, closing(Fleet(folder, site)) as fleet:
        small = {"container_memory": MEMORY, "max_processes": PROCESSES}
        fleet.worker(profiles={"default": {}, "small": {"terminal": small}})
        fleet.gateway = fleet.client()
        yield fleet
    site.clear()


@pytest.fixture
def open_session(served, request):
    yield from session_opener(served.gateway, request.node.originalname, "small")


def notices_of(result):
    return " ".join(result.notices)


@everywhere
def test_a_process_past_the_memory_limit_fails_alone_and_the_result_says_why(open_session):
    tools, other = open_session(), open_session()
    bystander = run_until(other.session, "go")
    tools.sh("export A=1")
    job = tools.start("sleep 600")
    command = tools.terminal(command=f'python3 -c "{HOG.format(300)}"')
    program = tools.execute_code(code=HOG.format(1000))
    assert (command.value["exit_code"], program.status) == (137, "error")
    for result in (command, program):
        assert "out of memory" in notices_of(result), result
        assert f"{MEMORY} MiB (terminal.container_memory)" in notices_of(result)
    after = tools.terminal(command="""echo $A; python3 -c "b'x' * (64 << 20)" """)
    assert (after.value["output"], after.value["exit_code"], after.notices) == ("1", 0, [])
    assert tools.process(action="poll", session_id=job).value["status"] == "running"
    other.sh("touch go")
    assert outcome_of(bystander) == ("ok", None)


@everywhere
def test_the_memory_of_all_processes_is_added_up(open_session):
    tools = open_session()
    hog = f'python3 -c "{HOG.format(50)}"'
    job = tools.start(f"for i in 1 2 3; do {hog} & done; wait -n; code=$?; kill $(jobs -p); exit $code")
    ended = tools.process(action="wait", session_id=job, timeout=TIMEOUT).value
    assert (ended["exit_code"], "the session ran out of memory" in ended["output"]) == (137, True), ended


@everywhere
def test_memory_that_processes_share_counts_once(open_session):
    open_session().run(f"data = b'x' * (60 << 20){FORKS.format(4)}time.sleep(.6)")


@on("bubblewrap")
def test_a_large_process_is_not_killed_for_children_that_come_and_go(open_session):
    result = open_session().execute_code(code=SHORT_LIVED_CHILDREN)
    assert (result.status, result.notices) == ("ok", [])


@everywhere
def test_a_kill_of_the_sessions_own_is_not_blamed_on_the_limit(open_session):
    result = open_session().terminal(command="sh -c 'kill -9 $$'")
    assert ("SIGKILL" in notices_of(result), "container_memory" in notices_of(result)) == (True, False)


@everywhere
def test_a_session_at_its_process_limit_gets_a_notice_and_starves_no_other(open_session):
    tools, other = open_session(), open_session()
    bystander = run_until(other.session, "go", then="for i in $(seq 20); do sleep .1 & done; wait; echo all")
    result = tools.execute_code(code=f"{FORKS.format(3 * PROCESSES)}time.sleep(20)")
    assert result.status == "error"
    assert f"{PROCESSES} processes and threads (terminal.max_processes)" in notices_of(result), result
    tools.start(f"python3 -c '{FORKS.format(PROCESSES - 12)}print(1, flush=True); time.sleep(60)'")
    other.sh("touch go")
    assert bystander.result(TIMEOUT).value["output"] == "in\nall"
    assert tools.sh("echo still") == "still"


@on("bubblewrap", "confined", "docker")
def test_a_session_that_has_left_all_its_processes_running_can_still_run_a_command(open_session):
    tools = open_session()
    fill = f"try:{FORKS.format(3 * PROCESSES).replace(chr(10), chr(10) + ' ')}\nexcept OSError: pass"
    tools.terminal(command=f"exec python3 -c '{fill}' >/dev/null 2>&1")
    result = tools.terminal(command="echo a | cat | cat")
    assert (result.value["output"], "left by an earlier command were killed" in notices_of(result)) == (
        "a",
        True,
    )


@on("bubblewrap")
def test_a_server_that_was_left_running_is_not_killed_for_a_busy_command(open_session, sleeper):
    tools = open_session()
    tools.sh(f"setsid {sleeper} >/dev/null 2>&1 & true")
    busy = tools.session.submit(
        "execute_code", {"code": f"{FORKS.format(20)}print('in', flush=True); time.sleep(60)"}
    )
    output_until(busy, "in")
    result = tools.terminal(command="echo a")
    assert (result.value["output"], result.notices, sleeper.count()) == ("a", [], 1)


@by_rlimits
def test_programs_that_reserve_address_space_run(open_session):
    tools = open_session()
    reserve = "import mmap; mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, 0)"  # as node, Go and the JVM do
    tools.run(reserve)
    writable = """python3 -c 'import mmap; mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)'"""
    assert "ulimit -d unlimited" in notices_of(tools.terminal(command=writable))
    tools.sh(f"ulimit -d unlimited; {writable}")
    if shutil.which("node", path="/usr/local/bin:/usr/bin"):
        assert tools.sh("node -p 'new WebAssembly.Memory({initial: 1}).buffer.byteLength'") == "65536"


@on("confined")
def test_a_cgroup_has_the_default_limits_and_goes_with_its_environment(served, open_session):
    tools = open_session("default")
    tools.sh("true")
    (guest,) = served.folder.glob("state/guests/*/*")
    folders = [it.path / f"hermes-tasks-{guest.name}" for it in cgroups.find_writable()]
    names = ("memory.max", "memory.limit_in_bytes", "pids.max")
    limits = {int(file.read_text()) for it in folders for name in names for file in it.glob(name)}
    assert limits == {5120 << 20, 1024}
    tools.session.close()
    eventually(lambda: not any(it.exists() for it in folders), "the cgroup to go")


@by_cgroup
@pytest.mark.parametrize("cause", ["memory", "signal"])
def test_an_environment_that_ran_out_of_memory_says_so(site, open_session, sleeper, cause):
    tools = open_session()
    hog = f'python3 -c "{HOG.format(300)}"'
    if site.pool == "local":  # Docker can tell the two apart only by a few seconds between them
        tools.terminal(command=hog)  # an earlier kill of a command must not be taken for the guest's
    call = tools.session.submit("terminal", {"command": f"{sleeper}; {hog}"})
    (sleeping,) = eventually(sleeper.processes, "the command to start")
    shell, subreaper, guest = sleeping.parents()[:3]
    if cause == "memory":
        # The guest is spared while there is any other process. This makes the kernel choose it first.
        for process, score in ((shell, 0), (subreaper, 0), (guest, 1000)):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text(str(score))
        sleeping.kill()
    else:
        guest.kill()
    result = call.result(TIMEOUT)
    assert (result.status, "ran out of memory" in result.error.message) == ("lost", cause == "memory"), result
    assert ("ran out of memory" in notices_of(tools.terminal(command="true"))) == (cause == "memory")
