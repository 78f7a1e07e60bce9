"""Which cgroups a worker may divide. Folders stand in for the cgroup file systems of other machines."""

import os

import pytest

from hermes_tasks.backends import cgroups
from hermes_tasks.backends.cgroups import ParentCgroup

BOTH = ("memory", "pids")


def writable(folder, own, mounts):
    """Return the writable cgroups, given each mount's root, folder name, type and options."""
    (folder / "cgroup").write_text(own)
    lines = (
        f"1 0 0:1 {root} {folder / name} rw shared:1 - {kind} none {options}\n"
        for root, name, kind, options in mounts
    )
    (folder / "mountinfo").write_text("".join(lines))
    return cgroups.find_writable(folder)


def make_v2(path, pids, controllers="cpu memory pids"):
    path.mkdir(parents=True)
    (path / "cgroup.type").write_text("domain")
    (path / "cgroup.controllers").write_text(controllers)
    (path / "cgroup.procs").write_text("\n".join(map(str, pids)))
    return path


@pytest.mark.parametrize(
    ("name", "pids", "is_usable"),
    [
        ("alone.scope", [os.getpid()], True),
        ("terminal.scope", [os.getpid(), os.getppid()], False),
        ("worker.service", [os.getpid()], False),
    ],
)
def test_on_version_2_a_worker_subdivides_only_its_own_cgroup(tmp_path, name, pids, is_usable):
    path = make_v2(tmp_path / "fs" / name, pids)
    found = writable(tmp_path, f"0::/{name}\n", [("/", "fs", "cgroup2", "rw")])
    assert found == ([ParentCgroup(path, BOTH, is_v2=True)] if is_usable else [])


def test_a_service_that_starts_in_the_workers_child_gives_the_controllers_that_it_has(tmp_path):
    path = make_v2(tmp_path / "fs/worker.service", [], "pids")
    make_v2(path / cgroups.WORKER_LEAF, [os.getpid()])
    found = writable(tmp_path, f"0::/worker.service/{cgroups.WORKER_LEAF}\n", [("/", "fs", "cgroup2", "rw")])
    assert found == [ParentCgroup(path, ("pids",), is_v2=True)]


def test_on_version_1_each_controller_has_a_mount_which_may_start_below_the_top(tmp_path):
    for name in ("memory/worker", "pids", "cpu"):
        (tmp_path / name).mkdir(parents=True)
    mounts = [
        ("/box", "memory", "cgroup", "rw,memory"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/elsewhere", "pids", "cgroup", "rw,pids"),
    ]
    found = writable(tmp_path, "3:pids:/box\n2:cpu,cpuacct:/\n1:memory:/box/worker\n", mounts)
    assert found == [ParentCgroup(tmp_path / "memory/worker", ("memory",), is_v2=False)]
