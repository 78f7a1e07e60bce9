"""`write_file` warns of a file that changed since it was read, even across workers and environments."""

import os
import signal

from hermes_tasks.store.seen_files import MAX_BYTES
from support.sessions import Tools, profile
from support.sites import on
from support.waiting import eventually

STORED = "session:*:seen_files"


def warns(tools, path):
    result = tools.write_file(path=path, content="mine\n")
    assert result.status == "ok", result
    return "_warning" in result.value


def expire(fleet):
    eventually(lambda: not fleet.keys("environment:*"), "the environment to expire")


def test_the_next_worker_still_warns_of_a_change_since_the_read(fleet):
    first = fleet.worker()
    tools = Tools(fleet.client().session("s"))
    tools.sh("echo one > plan")
    tools.read_file(path="plan")
    tools.sh("echo two >> plan")
    assert first.stop() == 0
    fleet.worker()
    assert "_warning" in tools.write_file(path="plan", content="one\nthree\n").value


@on("local", "docker")
def test_the_warning_outlasts_idle_environments(site_fleet, site):
    fleet = site_fleet
    fleet.worker(profiles=profile(lifetime_seconds=2))
    fleet.beat()
    tools = Tools(fleet.client().session("s"))
    child, closed = (Tools(tools.session.delegate(it)) for it in ("child", "closed"))
    tools.sh("seq 300000 | tee large large-same; echo 1 | tee plan same")
    tools.sh("echo 1 > $'\\xff'; ln -s $'\\xff' odd")
    for path in ("plan", "same", "large", "large-same", "odd"):
        tools.read_file(path=path)
    child.read_file(path="same")
    closed.read_file(path="same")
    # A new container has the image's version of this file again, which must not cause a warning.
    in_image = ["/etc/issue"] if site.pool == "docker" else []
    assert not any(warns(tools, it) for it in in_image)
    expire(fleet)
    (stored,) = fleet.keys(STORED)
    closed.session.close()
    assert (fleet.redis.admin.hlen(stored), fleet.redis.admin.ttl(stored) > 0) == (2, True)

    tools.sh("echo 2 | tee -a plan large odd")
    expire(fleet)
    assert [warns(tools, it) for it in ("plan", "large", "odd", "plan")] == [True, True, True, False]
    assert not any(warns(tools, it) for it in ("same", "large-same", *in_image))
    assert (warns(child, "plan"), warns(child, "same")) == (False, True)
    expire(fleet)
    assert fleet.keys(STORED)
    (tools.session.close if site.pool == "docker" else tools.session.delete)()
    assert fleet.keys(STORED) == []


def test_the_warning_outlasts_new_settings_but_not_other_files_or_a_loss(fleet, tmp_path):
    worker = fleet.worker(profiles=profile())
    tools, path = Tools(fleet.client().session("s")), tmp_path / "plan"

    def change_and_write():
        path.write_text("theirs\n")
        return warns(tools, str(path))

    assert not change_and_write()
    assert worker.stop() == 0
    worker = fleet.worker(profiles=profile(timeout=101))
    assert change_and_write()

    (pid,) = fleet.folder.glob("state/guests/*/*/pid")
    os.kill(int(pid.read_text()), signal.SIGKILL)
    expire(fleet)
    assert not warns(tools, str(path))

    fleet.site.write_config(worker.config, profile(cwd=str(tmp_path)))
    assert not change_and_write()


def test_only_the_newest_versions_are_stored(fleet):
    fleet.worker(profiles=profile(lifetime_seconds=2))
    fleet.beat()
    tools = Tools(fleet.client().session("s"))
    paths = [f"{'a' * 200}/" * 15 + str(number) for number in range(100)]
    tools.patch(mode="patch", patch="".join(f"*** Add File: {it}\n+1\n" for it in paths))
    expire(fleet)
    (stored,) = fleet.keys(STORED)
    assert MAX_BYTES - 4000 < len(*fleet.redis.admin.hvals(stored)) <= MAX_BYTES
    tools.sh(f"echo 2 | tee {paths[0]} {paths[-1]}")
    assert (warns(tools, paths[0]), warns(tools, paths[-1])) == (False, True)
