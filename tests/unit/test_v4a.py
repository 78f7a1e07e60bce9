import difflib

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hermes_tasks.tools.patching.document import Document, PatchError
from hermes_tasks.tools.patching.hunks import apply_hunks
from hermes_tasks.tools.patching.v4a import parse

TWINS = "def one():\n    return 1\n\ndef one_more():\n    return 1\n"


def patched(text, body):
    document = Document(text)
    (operation,) = parse(f"*** Begin Patch\n*** Update File: f\n{body}\n*** End Patch")
    return document.edited(apply_hunks(document, operation.hunks))


@given(
    st.lists(st.sampled_from(["keep", "keep", "keep", "drop", "change", "add"]), min_size=1, max_size=30),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 3),
)
def test_a_diff_of_two_texts_turns_one_into_the_other(fates, ending, context):
    old = [f"  line {number}" for number in range(len(fates))]
    becomes = {"keep": ["{}"], "drop": [], "change": ["+{}!"], "add": ["-{}?", "{}", ""]}
    new = [form.format(line) for line, fate in zip(old, fates, strict=True) for form in becomes[fate]]
    assume(old != new)
    body = "\n".join(list(difflib.unified_diff(old, new, n=context, lineterm=""))[2:])
    assert patched("".join(line + ending for line in old), body) == "".join(line + ending for line in new)


@pytest.mark.parametrize(
    ("text", "body", "expected"),
    [
        (TWINS, "@@ def one_more():\n-    return 1\n+    return 2", TWINS[:-2] + "2\n"),
        (TWINS, "@@ def one @@\n-    return 1\n+    return 2", TWINS.replace("1", "2", 1)),
        (TWINS, "-    return 1\n+    return 2\n*** End of File", TWINS[:-2] + "2\n"),
        ("a\n\nb\n", " a\n\n-b\n+c\n", "a\n\nc\n"),
        ("a\nb\n", "@@ a\n+new", "a\nnew\nb\n"),
        ("a", "@@\n+new", "a\nnew"),
        ("a\nb", " a\n-b\n+c", "a\nc"),
        ("", "+new", "new\n"),
        ("a\nb\nc\n", "@@\n-c\n+C\n@@\n-a\n+A", "A\nb\nC\n"),
        ("a\nb\nc\n", "@@\n-a\n+A\n b\n@@\n b\n-c\n+C", "A\nb\nC\n"),
        ("if a:  \n\tb\n", " if a:\n     b\n+    c", "if a:  \n\tb\n\tc\n"),
    ],
)
def test_hunks_land_where_they_were_meant(text, body, expected):
    assert patched(text, body) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("-    return 1\n+    return 2", "lines 2, 5"),
        (" def one():\n-    return 7", r"hunk 1 was not found(?s:.*)2\|    return 1"),
        ("@@ def none():\n+x", "not found"),
        ("@@\n-def one():\n+a\n@@\n-def one():\n+b", "same lines"),
        ("def one():", "Line 3 of the patch"),
        ("", "no lines"),
    ],
)
def test_a_hunk_that_cannot_be_placed_is_refused(body, cause):
    with pytest.raises(PatchError, match=cause):
        patched(TWINS, body)


def test_a_patch_reads_the_same_however_it_was_saved_or_wrapped():
    clean = (
        "*** Begin Patch\n*** Add File: a b\n+x\n*** Update File: c\n*** Move to: d\n@@\n-y\n*** End Patch"
    )
    unmarked = "\n".join(clean.split("\n")[1:-1])
    for variant in ("\ufeff" + clean.replace("\n", "\r\n"), f"```diff\n{clean}  \n```\n", unmarked):
        assert parse(variant) == parse(clean)


def test_a_patch_that_was_cut_short_is_refused():
    with pytest.raises(PatchError, match="cut short"):
        parse("*** Begin Patch\n*** Update File: f\n-a\n-b")
