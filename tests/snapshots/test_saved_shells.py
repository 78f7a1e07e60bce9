"""What one guest exports of its shells, and what another makes of it."""

import json
import os
from contextlib import closing

import pytest

from hermes_tasks.backends import guest_sources
from hermes_tasks.policy.paths import build_path_rules
from hermes_tasks.snapshots.records import ChunkRef, Contents, Tree
from support.guests import ROOT_KEY, Guests
from support.machine import need

FORK_KEY = "f" * 32
CHILD, OTHER_CHILD = (f"{digit * 32}.{digit * 16}" for digit in "12")


@pytest.fixture
def guests(short_path, no_process_is_left):
    need("bwrap")
    with closing(Guests(short_path)) as guests:
        yield guests


def saved_at(**paths):
    fields = {"manifest": ChunkRef(pack="", hash=""), "digest": "", "size": 1, "entries": 1}
    return Contents(**{part: Tree(path=path, **fields) for part, path in paths.items()})


def test_a_shell_comes_back_as_it_was(guests):
    old = guests.start(variables={"DROP": "me"})
    old.run("mkdir a; cd a; cd ..")
    assert old.export().shells is None
    old.run(
        r"""mkdir $'caf\xe9'; cd caf*; unset DROP; export ODD=$'a\n"b" \xff' EMPTY=; who=you
        greet() { echo "hi $who"; }; alias ll='echo long'"""
    )
    look = "pwd | od -c; env -u OLDPWD | sort | od -c | cksum; greet; ll"
    new = guests.start(variables={"DROP": "me"})
    stored = Contents(shells=old.export().shells).model_dump_json()
    assert new.load(Contents.model_validate_json(stored).shells) == []
    assert new.export().shells == old.export().shells
    assert new.run(look) == old.run(look)
    assert new.run("greet; ll; echo ${DROP-unset}").split("\n") == ["hi you", "long", "unset"]
    assert new.export().shells == old.export().shells
    assert new.ask("shell_state", return_to=None) == old.ask("shell_state", return_to=None)


def test_the_profile_and_env_are_not_stored_and_win_when_they_change(guests):
    profile = {"TOKEN": "s3cret-1", "A": "1", "B": "1", "GONE": "1", "FLAGS": "-O2", "PATH": "/bin:/usr/bin"}
    old = guests.start(variables=profile)
    script = 'export A=10 B=10 C=10 D=10 FLAGS="$FLAGS -g" PATH=/mine:$PATH AUTH_TOO=x; unset GONE'
    old.run(script, env={"C": "1", "D": "1", "KEY": "s3cret-2"})
    shells = old.export().shells
    assert not any(it in json.dumps(shells) for it in ("s3cret", "-O2", "/usr/bin"))

    new = guests.start(variables=profile | {"B": "2", "GONE": "2", "FLAGS": "-O3", "PATH": "/usr/bin:/new"})
    new.load(shells)
    found = new.run("echo $A $B $C $D $GONE $FLAGS $PATH ${KEY-none}", env={"C": "1", "D": "2"})
    assert found == "10 2 10 2 2 -O3 -g /mine:/usr/bin:/new none"


def test_an_edited_path_and_a_virtual_environment_follow_the_image(guests):
    old = guests.start(variables={"PATH": "/bin:/old:/usr/bin"})
    old.run("_OLD=$PATH; deactivate() { PATH=$_OLD; }; PATH=/first:/bin:/between:/usr/bin:/last")
    same, other = (guests.start(variables={"PATH": it}) for it in ("/bin:/old:/usr/bin", "/usr/bin:/new"))
    for guest in (same, other):
        guest.load(old.export().shells)
    assert same.run("echo $PATH") == "/first:/bin:/between:/usr/bin:/last"
    assert other.run("echo $PATH; deactivate; echo $PATH").split() == [
        "/first:/between:/usr/bin:/new:/last",
        "/usr/bin:/new",
    ]


def test_each_child_gets_only_its_own_and_a_fork_only_the_roots(guests):
    old = guests.start()
    for session, name in ((None, "root"), (CHILD, "child"), (OTHER_CHILD, "closed")):
        old.run(f"export WHO={name}-value", session=session)
    middle = guests.start()
    middle.load(old.export().shells)
    middle.ask("close_sessions", shells=[OTHER_CHILD])
    code = {"sources": guest_sources.get_sources(), "bytecode": guest_sources.get_bytecode()}
    assert middle.ask("replace", digest="new", **code).is_replaced
    middle.attach()

    new, fork = guests.start(), guests.start(FORK_KEY)
    for guest in (new, fork):
        guest.load(middle.export().shells)
    assert "child-value" not in fork.export().state
    found = [it.run("echo $WHO", session=ref) for it in (new, fork) for ref in (None, CHILD, OTHER_CHILD)]
    assert found == ["root-value", "child-value", "", "root-value", "", ""]


def test_importing_replaces_a_live_shell_unless_told_to_keep_it(guests):
    guest = guests.start()
    guest.run("mkdir a; cd a; export A=1 C=1; f() { echo 1; }; g() { echo 1; }", env={"GIVEN": "x"})
    guest.run("export A=child", session=CHILD)
    shells = guest.export().shells
    guest.ask("close_sessions", shells=[CHILD])
    guest.run("cd /; export A=2 B=2; unset C; unset -f g; f() { echo 2; }; h() { :; }")
    guest.load(shells, keep_existing=True)
    assert guest.run("echo $A$B$C $(f)$(g) $PWD") == "221 21 /"
    assert guest.run("echo $A", session=CHILD) == "child"
    guest.load(shells)
    assert guest.run("echo $A$B $GIVEN ${PWD##*/} $(f) $(type -t h); rmdir $PWD") == "1 x a 1"
    guest.load(shells)
    guest.run("true")
    assert "/a is gone or closed" in guest.notices[0]
    guest.load(None)
    assert guest.export().shells is None


def test_a_copied_secret_stays_known_and_no_other_is_stored(guests):
    old = guests.start(variables={"ONE": "first-secret", "TWO": 'second"$secret', "THREE": "third-secret"})
    old.ask("secrets", **{"first-secret": "ONE", 'second"$secret': "TWO", "third-secret": "THREE"})
    old.run('export COPY="Bearer $ONE"; kept=$TWO; show() { echo $kept; }')
    shells = old.export().shells
    assert "third" not in shells["state"]
    for _ in range(2):
        guest = guests.start()
        guest.load(shells)
        assert guest.connection.secrets == {"first-secret": "ONE", 'second"$secret': "TWO"}
        shells = guest.export().shells
    guest.attach()
    assert "first-secret" in guest.connection.secrets


def test_what_is_too_large_is_named_and_the_rest_is_kept(guests):
    old = guests.start()
    old.run("for n in 1 2 3 4; do export BIG$n=$(printf %0120000d 0); done; export SMALL=1")
    for number in range(70):
        old.run("cd /", session=f"{number:032}.{number:016}")
    assert len(json.loads(old.export().state)["shells"]) == 64
    new = guests.start()
    new.load(old.export().shells)
    assert new.run("echo $SMALL ${#BIG3} ${#BIG4}") == "1 120000 0"
    assert new.notices == [
        "BIG4 could not be brought back: a save keeps 384 KiB of variables, functions and aliases."
    ]


def test_a_state_that_makes_no_sense_is_refused_and_the_shell_works(guests):
    guest = guests.start()
    bad_shells = [
        [],
        {"cwd": "relative"},
        {"cwd": "/a\0b"},
        {"variables": {"A=B": {"value": "1", "configured": None}}},
        {"variables": {"A": {"value": "\ud800", "configured": None}}},
        {"variables": {"A": {"value": 1, "configured": None}}},
        {"variables": {"A": {"folders": [None], "initial": 1}}},
        {"variables": {"A": {}}},
        {"definitions": [[9, "f", ""]]},
        {"definitions": [[0, "f"]]},
        {"too_large": [1]},
    ]
    states = ["{", "[]", "[" * 100_000, '{"secrets": {"a": 1}}', '{"paths": {"home": 1}}', 7, "x" * 2**21]
    for state in (*states, *(json.dumps({"shells": {"root": it}}) for it in bad_shells)):
        assert "could not be read" in guest.load({"state": state})[0], state
        assert guest.export().shells is None
    assert guest.run("echo fine") == "fine"


def test_exporting_is_no_activity_and_reports_jobs_and_the_home(guests):
    guest = guests.start(confine=True)
    idle = guest.ask("activity").idle_seconds
    exported = guest.export()
    assert guest.ask("activity").idle_seconds > idle
    assert (exported.home, exported.is_home_empty, exported.is_busy) == ("ephemeral", True, False)
    guest.run("touch ~/file; export A=hidden")
    options = {"pty": False, "workdir": None, "notify_on_complete": False, "watch_patterns": []}
    guest.ask("background", command="sleep 60", call_id="call", **options)
    exported = guest.export()
    assert (exported.is_home_empty, exported.is_busy) == (False, True)
    assert "hidden" not in repr(exported)
    assert guests.start().export().home == "persistent"
    assert guests.start(confine=False).export().home == "none"
    assert guests.start(confine=True, variables={"HOME": "/workspace/home"}).export().home == "none"


def test_paths_follow_the_folders_and_every_earlier_one_leads_there(guests, short_path):
    first = guests.start(confine=True)
    first.run("mkdir src; cd src; export A=-I$PWD:~/bin B=/workspace2:/x/workspace; f() { echo /workspace; }")
    shells, paths = first.export().shells, ["/workspace", "/srv/old-worker/state"]
    for key, state in ((ROOT_KEY, "state"), (FORK_KEY, "state"), (FORK_KEY, "other")):
        guest = guests.start(key, state=state)
        workspace = short_path / state / "workspaces/hermes" / key
        (workspace / "src").mkdir(exist_ok=True)
        assert guest.load(shells, trees=saved_at(workspace=paths[-1])) == []
        assert guest.run("pwd; echo $A $B; f").split("\n") == [
            f"{workspace}/src",
            f"-I{workspace}/src:/home/session/bin /workspace2:/x/workspace",
            str(workspace),
        ]
        assert guest.run(f"realpath {' '.join(paths)} | uniq") == str(workspace)
        assert "Read-only" in guest.run("touch /srv/file")
        rules = build_path_rules(guest.backend.terminal, [short_path / state])
        (workspace / ".env").write_text("own")
        for path in paths:
            guest.ask("load", paths=[[f"{path}/.env", None]], limit=100, path_rules=rules)
        shells = guest.export().shells
        paths.append(str(workspace))


def test_an_earlier_path_makes_no_link_outside_the_sandbox(guests, short_path):
    project = short_path / "project"
    project.mkdir()
    guest = guests.start(cwd=str(project))
    wanted = [f"{project}/link", "/etc/link", "/srv/../../escape", "relative", "/srv/home", "/srv/home/inner"]
    guest.load({"state": json.dumps({"earlier_paths": {"home": wanted}})})
    assert guest.run("readlink /srv/home; ls -A ~; test -e /etc/link && echo found") == "/home/session"
    assert not os.listdir(project)
    guest.backend.link_folders(guest.id, {"/out": str(project), "/out/link": "/workspace"})
    assert not os.listdir(project)


def test_without_a_sandbox_the_session_is_told_of_the_old_path(guests):
    source, fork = guests.start(confine=False), guests.start(FORK_KEY, confine=False)
    old, new = (it.run("touch file; pwd") for it in (source, fork))
    (notice,) = fork.load(None, trees=saved_at(workspace=old))
    assert f"is now at {new}, and was at {old}." in notice
    assert "still uses and changes the files there" in notice
    shells = fork.export().shells
    assert guests.start(FORK_KEY, confine=False).load(shells) == []
    fork.run(f"mkdir -p .venv/bin; echo VIRTUAL_ENV={old}/.venv > .venv/bin/activate")
    assert guests.start(FORK_KEY, confine=False).load(shells) == [notice]
    assert "no longer works" in source.load(None, trees=saved_at(workspace="/gone/away"))[0]


def test_restored_start_up_files_are_read_and_their_output_is_not_the_sessions(guests, short_path):
    script = short_path / "init.sh"
    script.write_text("echo $TOKEN > ~/.netrc; [ -f /workspace/extra ] && . /workspace/extra")
    terminal = {"confine": True, "confine_paths": [str(script)], "shell_init_files": [str(script)]}
    guest = guests.start(variables={"TOKEN": "t"}, **terminal)
    assert guest.export().is_home_empty
    (short_path / "state/workspaces/hermes" / ROOT_KEY / "extra").write_text("export EXTRA=read")
    guest.load(None, has_new_files=True)
    assert guest.run("echo $EXTRA; cat ~/.netrc") == "read\nt"
    assert (guest.export().is_home_empty, guest.export().shells) == (True, None)
    guest.run("echo more >> ~/.netrc")
    assert not guest.export().is_home_empty
