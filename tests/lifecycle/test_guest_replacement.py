"""Workers that run a changed copy of the guest's code replace the guests of live sessions."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from support.changed_code import changed_site, is_fixed
from support.sessions import Tools, profile, run_until
from support.sites import on
from support.waiting import TIMEOUT, eventually

REPLACED = "was replaced with the worker's version"
LIST_DESCRIPTORS = "print(terminal('ls /proc/self/fd')['output'])"


def is_told(result):
    assert result.status == "ok", result
    return [REPLACED in it for it in result.notices] == [True]


@on("bubblewrap", "docker", in_full=["ssh"])
def test_an_idle_guest_is_replaced_and_nothing_is_lost(fleet, site, sleeper):
    profiles = profile(container_persistent=False)
    old = fleet.worker("w", profiles=profiles)
    tools = Tools(fleet.client().session("s"))
    child = Tools(tools.session.delegate("child"))
    scratch = tools.sh("mktemp")
    tools.sh(f"echo outside > {scratch}; mkdir sub; cd sub; export STAGE=é; greet() {{ echo hi; }}")
    tools.write_file(path="seen", content="inside\n")
    child.sh("export STAGE=child")
    ended = tools.start("echo its log")
    tools.process(action="wait", session_id=ended)
    tools.sh("echo changed >> seen")
    descriptors = tools.run(LIST_DESCRIPTORS)
    environments = site.environments(fleet)
    assert old.stop() == 0

    new = fleet.worker("w", site=changed_site(fleet), profiles=profiles)
    first = tools.terminal(command=f"cat {scratch} seen; rm {scratch}; greet; echo $STAGE ${{PWD##*/}}")
    assert first.value["output"].split() == ["outside", "inside", "changed", "hi", "é", "sub"]
    assert is_told(first)
    assert is_fixed(tools.session)
    assert site.environments(fleet) == environments
    assert tools.terminal(command="true").notices == []
    assert is_fixed(child.session)  # a call whose notices nobody sees
    assert is_told(child.search_files(pattern="inside"))
    assert child.sh("echo $STAGE") == "child"
    assert tools.process(action="log", session_id=ended).value["output"] == "its log"
    assert "changed" in str(tools.write_file(path="seen", content="again\n"))
    assert tools.run(LIST_DESCRIPTORS) == descriptors

    tools.start(str(sleeper))
    tools.session.close()
    eventually(lambda: not (sleeper.count() or site.environments(fleet)), "the environment to end")
    assert not re.search("WARNING|ERROR", new.log)


@on("local")
def test_a_guest_is_replaced_only_after_its_jobs_and_even_if_calls_always_overlap(fleet, sleeper):
    startup = fleet.folder / "startup.sh"
    startup.write_text(f"{sleeper} > /dev/null 2>&1 &\nexport AGENT=$!\n")
    profiles = profile(shell_init_files=[str(startup)])
    old = fleet.worker("w", profiles=profiles)
    background, leftover, busy = (Tools(fleet.client().session(it)) for it in ("a", "b", "c"))
    process = background.start("sleep 600")
    pid = leftover.sh("setsid sleep 600 > /dev/null 2>&1 & echo $!")
    blocker = busy.start("sleep 600")
    assert old.stop() == 0
    fleet.worker("w", site=changed_site(fleet), profiles=profiles)

    assert not is_fixed(background.session)
    assert background.process(action="poll", session_id=process).value["status"] == "running"
    background.process(action="kill", session_id=process)
    eventually(lambda: is_fixed(background.session), "the replacement after the background process")
    background.sh("kill -0 $AGENT")
    background.session.close()
    eventually(lambda: sleeper.count() == 2, "what the start-up file left to end with its environment")

    assert not is_fixed(leftover.session)
    leftover.sh(f"kill {pid}")
    eventually(lambda: is_fixed(leftover.session), "the replacement after the leftover")

    # Each of these calls ends only when the next has started, or after half a second.
    told = threading.Event()

    def call_until_told():
        while not told.is_set():
            command = "echo >> starts; n=$(wc -l < starts); for _ in {1..25}; do sleep .02; "
            if is_told(busy.terminal(command=command + "(($(wc -l < starts) > n)) && break; done")):
                told.set()

    long_call = run_until(busy.session, "go", "echo whole")
    busy.process(action="kill", session_id=blocker)
    assert not is_fixed(busy.session)
    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(call_until_told) for _ in range(3)]
        try:
            busy.sh("until [ -e starts ]; do sleep .05; done; touch go")
            assert long_call.result(TIMEOUT).value["output"] == "in\nwhole"
            assert told.wait(TIMEOUT)
        finally:
            told.set()
    assert [it.result() for it in callers] == [None] * 3
    assert is_fixed(busy.session)


@on("local")
def test_code_that_cannot_start_leaves_the_guest_as_it_is(fleet):
    old = fleet.worker("w")
    tools = Tools(fleet.client().session("s"))
    tools.sh("export STAGE=kept")
    assert old.stop() == 0
    new = fleet.worker("w", site=changed_site(fleet, "\ndel EnvironmentHandlers.exit\n"))
    for _ in range(2):
        result = tools.terminal(command="echo $STAGE")
        assert (result.value["output"], result.notices) == ("kept", [])
    assert new.log.count("The new code does not start") == 1
