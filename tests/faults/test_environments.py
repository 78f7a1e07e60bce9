"""A disk that is full, a lack of memory, and a guest that sends garbage."""

import subprocess

import pytest

from support.machine import need_root
from support.sessions import Tools, outcome_of, profile, run_until
from support.sites import on
from support.waiting import eventually

# A Python that runs the real guest, and corrupts its stream when "spoil" is written to it in base64.
SPOILER = """#!/usr/bin/env python3
import os, sys
code = sys.argv.index("-c") + 1
sys.argv[code] = '''
import os
write = os.write
os.write = lambda fd, data: write(fd, b"\\\\xff" * 64 if b"c3BvaW" in data else data)
''' + sys.argv[code]
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


@pytest.fixture
def small_disk(fleet):
    need_root("a mount")
    disk = fleet.folder / "state"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_on_a_full_disk_a_write_fails_clearly_and_the_old_file_is_intact(fleet, small_disk):
    fleet.worker()
    client = fleet.client()
    tools, other = Tools(client.session("s")), Tools(client.session("other"))
    try:
        tools.write_file(path="f", content="old\n")
        other.sh("export A=1")
        assert "No space left" in tools.terminal(command="head -c 2M /dev/zero > filler").value["output"]
        two_files = "*** Begin Patch\n*** Delete File: f\n*** Add File: d/g\n+new\n*** End Patch"
        for result in (
            tools.write_file(path="f", content="new\n"),
            tools.patch(path="f", old_string="old", new_string="new"),
            tools.patch(mode="patch", patch=two_files),
            Tools(client.session("new")).terminal(command="true"),
        ):
            assert (result.status, "No space left" in result.error.message) == ("error", True), result
        assert (tools.sh("ls -A; cat f").split(), other.sh("echo $A")) == (["f", "filler", "old"], "1")
        tools.sh("rm filler")
        assert Tools(client.session("new")).write_file(path="f", content="new\n").status == "ok"
        assert len(fleet.site.environments(fleet)) == 3
    finally:
        for name in ("s", "other", "new"):
            client.session(name).close()


@on("docker")
def test_a_kill_for_lack_of_memory_is_named_and_harms_nothing_else(site_fleet):
    site_fleet.worker(profiles=profile(container_memory=96))
    client = site_fleet.client()
    tools, other = Tools(client.session("s")), client.session("other")
    bystander = run_until(other, "go")
    tools.sh("export A=1; echo old > f")
    hog = "data = b'x' * 400_000_000; open('f', 'w')"
    command, program = tools.terminal(command=f'python3 -c "{hog}"'), tools.execute_code(code=hog)
    assert (command.value["exit_code"], program.status) == (137, "error")
    assert ["out of memory" in result.text for result in (command, program)] == [True, True]
    Tools(other).sh("touch go")
    assert (tools.sh("echo $A; cat f"), outcome_of(bystander)) == ("1\nold", ("ok", None))


@on("local", "docker", "ssh")
def test_a_guest_that_sends_garbage_loses_its_own_environment_and_no_other(site_fleet, sleeper):
    fleet, spoiler = site_fleet, site_fleet.folder / "python"
    spoiler.write_text(SPOILER)
    spoiler.chmod(0o755)
    fleet.worker(profiles=profile(python=str(spoiler), docker_volumes=[f"{spoiler}:{spoiler}:ro"]))
    client = fleet.client()
    tools, bystander = Tools(client.session("s")), run_until(client.session("other"), "go")
    tools.sh("echo old > f")
    tools.start(str(sleeper))
    result = tools.terminal(command="echo spoil")
    assert (result.status, result.error.code) == ("lost", "environment_lost")
    assert "sent garbage" in result.error.message
    eventually(lambda: not sleeper.count(), "its background process to be killed")
    Tools(client.session("other")).sh("touch go")
    result = tools.terminal(command="cat f")
    assert (result.value["output"], "restarted" in result.notices[0]) == ("old", True)
    assert outcome_of(bystander) == ("ok", None)
