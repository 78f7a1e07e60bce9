import pytest

pytestmark = pytest.mark.own_environment
LISTING = "find . -mindepth 1 -printf '%y %m %n %T@ %p %l\\n' | LC_ALL=C sort; cat src/*"


def test_a_snapshot_is_compared_restored_and_forked(open_session):
    tools = open_session()
    tools.sh(
        "mkdir src empty; echo one > src/a; echo two > $'src/\\xff'; chmod 751 src/a; ln src/a hard; "
        "mkfifo pipe; truncate -s 1G sparse; mkdir -p ro/in; echo x > locked; chmod 555 ro; chmod 0 locked; "
        "ln -s src/a link; export STAGE=before"
    )
    session, before = tools.session, tools.session.exec(LISTING).stdout
    snapshot = session.snapshot("start")
    tools.sh("echo changed > src/a; rm -r $'src/\\xff' empty; echo new > src/b; export STAGE=after; cd src")

    changes = session.changes("start")
    assert vars(changes) == {
        "added": ["src/b"],
        "modified": ["hard", "src/a"],
        "deleted": ["empty", "src/\udcff"],
    }
    undo = session.restore(snapshot)
    assert (session.exec(LISTING).stdout, tools.sh("echo $STAGE")) == (before, "before")
    assert session.snapshots() == [snapshot, undo]

    fork = open_session(session.fork(f"{session.id}-fork", undo).id)
    assert fork.sh("echo $STAGE; cat a b ../hard") == "after\nchanged\nnew\nchanged"
    assert fork.sh("cd ..; test -p pipe && stat -c '%F %a' ro locked; stat -c %b sparse").splitlines() == [
        *("directory 555", "regular file 0", "0")
    ]
    assert not session.changes(snapshot)
    for it in (session, fork.session):
        it.delete()
