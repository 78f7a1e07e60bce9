"""Saving and restoring trees with a real guest, in a sandbox. It has no privileges, even for root."""

import os

import pytest

from support.trees import Transfers, describe, open_copies

AWKWARD = r"""
mkdir -p empty src/deep/er read-only/inner; echo one > src/a.py; echo two > src/deep/er/b; : > nothing
printf x > $'not-utf8-\xff'; printf y > $'new\nline'; echo z > src.txt; echo z > src-2
head -c 2500000 /dev/urandom > large; ln large src/large-again; ln src/a.py z-again; ln src/a.py src/a2.py
ln -s /etc/passwd outside; ln -s $'../\xfe' src/dangling; ln -s src folder-link; mkfifo -m 640 pipe
echo secret > unreadable; ln unreadable unreadable-too; mkdir locked; echo in > locked/file
echo r > read-only/inner/file; chmod 4751 src.txt; chmod 1777 empty
touch -h -d '2001-02-03 04:05:06.123456789' outside src/deep src/a.py pipe; touch -d 1960-01-01 nothing
chmod 000 unreadable locked; chmod 555 read-only/inner read-only
"""
as_root = pytest.mark.skipif(os.getuid() != 0, reason="the test itself must read what the guest cannot")


@pytest.fixture
def transfers(tmp_path):
    return Transfers(tmp_path)


@pytest.fixture
def open_copy(transfers, no_process_is_left):
    with open_copies(transfers) as open_copy:
        yield open_copy


@pytest.fixture
def copy(open_copy):
    return open_copy("first")


@as_root
def test_every_kind_of_entry_is_kept(copy, open_copy, transfers):
    copy.sh(AWKWARD)
    expected = describe(copy.path)
    tree = copy.save()
    assert (describe(copy.path), tree.skipped, tree.path) == (expected, [], "/workspace")
    assert tree.entries == len(expected)
    other = open_copy("second")
    assert other.restore(tree) == []
    assert describe(other.path) == expected
    transfers.written.clear()
    assert (copy.save(), other.save(), transfers.written) == (tree, tree, [])

    copy.sh("chmod -R u+rwx read-only locked; rm -rf src read-only/inner; chmod 555 read-only; mkdir src.d")
    copy.sh(
        "rm large pipe; mkdir -p large/ro; chmod 500 large/ro large; ln -sf / outside; echo 1 > locked/file"
    )
    changed = describe(copy.path)
    current = copy.save()
    copy.restore(tree, current)
    assert describe(copy.path) == expected
    copy.restore(current, copy.save())
    assert describe(copy.path) == changed
