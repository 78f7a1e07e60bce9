import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.environments.output import trim_blank_lines
from hermes_tasks.guest.screen import Screen


def shown(data, size=None):
    screen = Screen()
    for start in range(0, len(data), size or len(data) or 1):
        screen.feed(data[start : start + (size or len(data))])
    return bytes(screen.contents())


@pytest.mark.parametrize("size", [None, 1, 3])
@pytest.mark.parametrize(
    ("written", "left"),
    [
        ("1/2\r2/2\n", "2/2\n"),
        ("before\nworking hard\rdone\nafter", "before\ndone\nafter"),
        ("10%\r99%\r", "99%"),
        ("10%\r99%\r\nnext\r\n", "99%\r\nnext\r\n"),
        ("bar\r   \r", ""),
        ("bar\r\x1b[K", ""),
        ("outer\ninner\r     \x1b[A", "outer"),
        ("bar\x1b[2K\x1b[1Gdone\n", "done\n"),
        ("bar\x1b[1000D\x1b[0Kdone", "done"),
        ("got 語 1\x1b[7G2", "got 語 2"),
        ("spin |\b/\b⠋\bdone\n", "spin done\n"),
        ("a\n\b\bb", "a\nb"),
        ("N\bNA\bA", "NA"),
        ("top\na 1\nb 1\n\x1b[2Aa 2\nb 2\n", "top\na 2\nb 2\n"),
        ("top\na 1\nb 1\n\x1b[2A\x1b[2K\ra 2\r\x1b[2Bend", "top\na 2\nb 1\nend"),
        ("top\na\nb\n\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[2K\x1b[Gc\n", "top\nc\n"),
        ("top\na\nb\n\x1b[2F\x1b[Jc", "top\nc"),
        ("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1", "outer 1\ninner 1"),
        ("starting\n\x1b[A\x1b[60G[ok]\n", "starting[ok]\n"),
        ("one\n\x1b[99999Atwo\n", "two\n"),
        ("kept\n\x1b[H\x1b[2Jnew", "kept\nnew"),
        ("\x1b[?25l\x1b[32m1\x1b[0m\r\x1b]0;title\x07\x1b[32m2\x1b[0m\x1b[?25h", "2"),
        # A CRLF file, as git and grep print it in colour.
        ("\x1b[32m+a\x1b[m\x1b[41m\r\x1b[m\n", "+a\r\n"),
        ("\x1b[01;31m\x1b[Ka\r\x1b[m\x1b[K\n", "a\r\n"),
    ],
)
def test_only_the_last_frame_is_left(written, left, size):
    assert shown(written.encode(), size).decode() == left


@given(st.lists(st.sampled_from([b"a", b" ", b"\xff", b"\n", b"\r\n", b"\r\r\n"])), st.integers(1, 5))
def test_text_that_is_not_redrawn_stays_whole(pieces, size):
    assert shown(b"".join(pieces), size) == b"".join(pieces)


CODES = [
    "a",
    " ",
    "語",
    "\n",
    "\r",
    "\b",
    "\x1b[m",
    *(f"\x1b[{it}" for it in ["A", "2A", "B", "C", "D", "F", "3G", "J", "K", "2K"]),
]


@given(st.lists(st.sampled_from(CODES)), st.integers(1, 5), st.integers(0, 9))
def test_the_result_does_not_depend_on_where_the_stream_is_split(pieces, size, keep):
    data = "".join(pieces).encode()
    assert shown(data, size) == shown(data)
    screen = Screen()
    screen.feed(data)
    assert (screen.scroll(keep) + screen.contents()).rstrip(b"\n") == shown(data).rstrip(b"\n")
    assert len(screen.contents()) <= keep


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("\n\n M a.py\n\n", " M a.py"),
        ("+b\n \n", "+b\n "),
        ("+++ b\n@@ -1,2 +1,2 @@\n-a\n+b\n\n", "+++ b\n@@ -1,2 +1,2 @@\n-a\n+b\n"),
        ("a\r\nb\r\n", "a\r\nb"),
        ("@@ -1 +1 @@\n-a\r\n+b\r\n", "@@ -1 +1 @@\n-a\r\n+b\r"),
    ],
)
def test_trimming_removes_only_line_breaks(text, left):
    assert trim_blank_lines(text) == left
