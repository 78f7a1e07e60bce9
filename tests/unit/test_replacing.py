import re
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hermes_tasks.tools.patching.compare import find_changes, unified_diff
from hermes_tasks.tools.patching.document import Document, PatchError, normalize_line, split_lines
from hermes_tasks.tools.patching.replace import replace

scraps = st.text("ab \t\n", max_size=30)
endings = st.sampled_from(["\n", "\r\n"])
line_tails = st.sampled_from(["", " ", " caf\udce9", "\r x", " “q”", "\x0c"])


def patched(text, old, new, replace_all=False):
    document = Document(text)
    return document.apply_edits(replace(document, old, new, replace_all=replace_all).edits)


def apply_diff(text, diff):
    lines, result, done = split_lines(text), [], 0
    for row in split_lines(diff.replace("\n\\ No newline at end of file\n", "\0\n"))[2:]:
        if header := re.match(r"@@ -(\d+),(\d+) \+(\d+),(\d+)", row):
            start = int(header[1]) - bool(int(header[2]))
            result, done = result + lines[done:start], start
            assert len(result) == int(header[3]) - bool(int(header[4]))
            continue
        line = row[1:].replace("\0\n", "")
        if row[0] != "+":
            assert lines[done] == line
            done += 1
        if row[0] != "-":
            result.append(line)
    return "".join(result + lines[done:])


@given(scraps, scraps.filter(bool), scraps, scraps, endings)
def test_an_exact_replacement_is_that_of_str_replace_in_the_files_own_endings(
    before, old, after, new, ending
):
    text = before + old + after
    assume("\n" in text)
    assume(not replace(Document(text), old, new, replace_all=True).notices)
    expected = text.replace(old, new).replace("\n", ending)
    assert patched(text.replace("\n", ending), old, new, replace_all=True) == expected


@given(st.lists(st.tuples(line_tails, endings), min_size=1, max_size=12), st.booleans(), st.data())
def test_only_the_edited_word_changes_however_loosely_its_lines_are_quoted(shapes, has_bom, data):
    lines = [f"\tw{number}_  x{tail}{ending}" for number, (tail, ending) in enumerate(shapes)]
    start = data.draw(st.integers(0, len(lines) - 1))
    stop = data.draw(st.integers(start + 1, len(lines)))
    word = f"w{data.draw(st.integers(start, stop - 1))}_"
    indent = data.draw(st.sampled_from(["", "  ", "\t", "        "]))
    old = "\n".join(indent + " ".join(re.sub("[“”]", '"', line).split()) for line in lines[start:stop])
    text = ("\ufeff" if has_bom else "") + "".join(lines)
    assert patched(text, old, old.replace(word, "new")) == text.replace(word, "new")


@given(st.lists(st.sampled_from(["a b", "  a", "b.c()", "}"]), min_size=3, max_size=8), st.data())
def test_a_line_with_a_different_word_never_matches(lines, data):
    place = data.draw(st.integers(0, len(lines) - 1))
    quoted = [
        *lines[:place],
        lines[place] + data.draw(st.sampled_from(["z", " z", "_"])),
        *lines[place + 1 :],
    ]
    with pytest.raises(PatchError, match="not found"):
        patched("\n".join(lines), "\n".join(quoted), "", replace_all=True)


@given(st.text("abc\n\n", min_size=1, max_size=80), st.text("ab\n", min_size=1, max_size=2), scraps)
def test_the_diff_turns_the_old_text_into_the_new(text, old, new):
    assume(old in text)
    document = Document(text)
    edits = replace(document, old, new, replace_all=True).edits
    assert apply_diff(text, unified_diff(document, edits, "f", "f", 10**6)) == document.apply_edits(edits)


@given(st.randoms(use_true_random=False), st.integers(0, 3))
def test_changes_account_for_every_line_of_long_texts(random, step):
    old = [str(number) for number in range(1000)]
    new = list(old)
    for _ in range(step):
        place = random.randrange(len(new))
        new[place : place + random.randrange(300)] = ["new"] * random.randrange(500)
    rebuilt, done = [], 0
    for start, stop, first, last in find_changes(old, new):
        rebuilt, done = rebuilt + old[done:start] + new[first:last], stop
    assert rebuilt + old[done:] == new


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (
            "  if a:\n    b\n",
            "if a:\n  b",
            "if a:\n  b\n  if c:\n    d",
            "  if a:\n    b\n    if c:\n      d\n",
        ),
        ("if a:\n\tb\n", "if a:\n    b", "if a:\n    if c:\n        b", "if a:\n\tif c:\n\t\tb\n"),
        ("if a:\n    b\n", "if a:\n  b", "if a:\n  if c:\n    b", "if a:\n    if c:\n        b\n"),
        ("a\nb\n", "    a\n    b", "    if c:\n        a\n    b", "if c:\n    a\nb\n"),
        ("\tb\n", "    b", "    if c:\n        b", "\tif c:\n\t\tb\n"),
        ("a  \nb\t\nc\n", "a\nb\nc", "a\nB\nc", "a  \nB\t\nc\n"),
        ("x = say(“hi”, 1) # ok\n", 'say("hi", 1)', 'say("hi", 2)', "x = say(“hi”, 2) # ok\n"),
        ("it's\n", "it’s", "it’s so", "it's so\n"),
        ("a\n  b  \nc\n", "\tb\n", "", "a\nc\n"),
        ("a\n  b", "\tb\n", "\tb\n\tc\n", "a\n  b\n  c"),
        ("f:\n  g:\n    a\n    b\n", "        a\n        b", "        a\n    b", "f:\n  g:\n    a\n  b\n"),
        ("f:\n  g:\n    a\n    b\n", "        a\n        b", "        a\nb", "f:\n  g:\n    a\nb\n"),
        (
            "f:\n    g:\n        a  b\n",
            "    a b",
            "    if c:\n        a",
            "f:\n    g:\n        if c:\n            a\n",
        ),
        ("f:\n    g:\n        a\n", "    a", "    b\n\n    c", "f:\n    g:\n        b\n\n        c\n"),
        ("f:\n    g:\n        a\n    b\n", "    a\n", "", "f:\n    g:\n    b\n"),
        ('say("hi")\n', "say(“hi”)", "say(“ho”, “x”)", 'say("ho", "x")\n'),
        ('say("hi")\n', "say(“hi”)", "say(“hi”)\nsay(“x”)", 'say("hi")\nsay("x")\n'),
        ("say(“hi”)\n", 'say("hi")', 'say("ho", "x")', "say(“ho”, “x”)\n"),
        ("it’s\n", "it's", "it's 'so'", "it’s 'so'\n"),
        ("a\nb\n", "a\r\nb", "a\r\nc", "a\nc\n"),
        ("a\r\nb\r\n", "a\r\nb", "a\nb", "a\nb\r\n"),
        ("a\r\nb\nc\r\n", "a\nb\nc", "A\nb\nC", "A\r\nb\nC\r\n"),
        ("\ufeffa\n", "\ufeffa", "\ufeffb", "\ufeffb\n"),
    ],
)
def test_a_fuzzy_edit_is_made_in_the_files_own_style(text, old, new, expected):
    assert patched(text, old, new) == expected


@pytest.mark.parametrize(
    ("text", "old"),
    [
        ("max = 10\n", "\tx = 1"),
        ("max  = 10\n", "x = 1"),
        ("a b\n", "ab"),
        ("Call()\n", "call()"),
        ("a\n", "  "),
    ],
)
def test_fuzzy_matching_requires_the_same_words(text, old):
    with pytest.raises(PatchError, match="not found"):
        patched(text, old, "new")


@pytest.mark.parametrize(("text", "old"), [("aaa", "aa"), ("\ta\n\t\ta\n", " a"), ("“a” “a”", '"a"')])
def test_an_ambiguous_match_is_refused(text, old):
    with pytest.raises(PatchError, match="2 matches"):
        patched(text, old, "new")


def test_a_single_wrong_line_gets_the_nearest_one():
    with pytest.raises(PatchError, match=r"nearest lines are:\n2\|    total = price \* count"):
        patched("import os\n    total = price * count\nprint(1)\n", "totl = price * cnt", "")


def test_a_replacement_that_would_be_enormous_is_refused():
    with pytest.raises(PatchError, match="too many"):
        patched("a" * 100_000, "a", "b" * 100_000, replace_all=True)


@pytest.mark.parametrize(
    ("old", "new", "is_told"),
    [("  a", "  b\n  c", True), ("a", "b\nc", True), ("a", "b\n    c", False), ("  a", "  b", False)],
)
def test_new_lines_with_uncertain_indentation_give_a_notice(old, new, is_told):
    assert bool(replace(Document("f:\n    a\n"), old, new, replace_all=False).notices) == is_told


@given(st.text("a \t\r\n\x0c\u00a0\u3000“", max_size=30))
def test_the_normalized_text_equals_each_line_normalized(text):
    assert Document(text).normalized[:] == [normalize_line(line) + "\n" for line in split_lines(text)]


@pytest.mark.parametrize("ending", ["\r\n", " "])
@pytest.mark.parametrize("old", ["<77>, a", "<77>,  a", "<77>, a\r", "absent"])
def test_an_edit_takes_a_small_multiple_of_the_files_size(old, ending):
    text = "".join(f"<{number}>, a{ending}" for number in range(100_000))
    tracemalloc.start()
    try:
        with suppress(PatchError):
            patched(text, old, "new")
        assert tracemalloc.get_traced_memory()[1] < 8 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("old", ["a  b", "a b", "\ta b", "absent"])
def test_long_work_can_be_interrupted(old):
    def check():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        replace(Document("a  b\n" * 10, check), old, "new", replace_all=True)
