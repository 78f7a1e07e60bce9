import difflib
import textwrap

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hermes_tasks.tools.patching.document import Document, PatchError
from hermes_tasks.tools.patching.hunks import apply_hunks
from hermes_tasks.tools.patching.v4a import parse

TWINS = "def one():\n    return 1\n\ndef one_more():\n    return 1\n"
CLASSES = "class A:\n    def go(self):\n        return 1\nclass B:\n    def run(self):\n        return 1\n"


def patched(text, body, notices=None):
    document = Document(text)
    (operation,) = parse(f"*** Begin Patch\n*** Update File: f\n{body}\n*** End Patch")
    return document.apply_edits(apply_hunks(document, operation.hunks, [] if notices is None else notices))


@given(
    st.lists(st.sampled_from(["keep", "keep", "keep", "drop", "change", "add"]), min_size=1, max_size=30),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(0, 3),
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
    indented = textwrap.indent(clean, "    ")
    wrapped = f"Here:\n```diff\n{clean}  \n```\n---\n- Adds a file.\n"
    for variant in ("\ufeff" + clean.replace("\n", "\r\n"), wrapped, unmarked, indented, indented.lstrip()):
        assert parse(variant) == parse(clean)


def test_a_patch_that_was_cut_short_is_refused():
    with pytest.raises(PatchError, match="cut short"):
        parse("*** Begin Patch\n*** Update File: f\n-a\n-b")


@pytest.mark.parametrize(
    ("text", "heading", "line"),
    [
        ("def a():\n  x\ndef b():\n    x\n", "@@ def a():", 2),
        ("def get_total():\n    x\ndef total():\n    x\n", "@@ total", 4),
        ("def main():\n    load()\n    x\ndef load():\n    x\n", "@@ load", 5),
        ("def main():\n    if load():\n        x\ndef load():\n    x\n", "@@ load", 5),
        ("void main() {\n    load();\n    x\n}\nvoid load()\n{\n    x\n}\n", "@@ load", 7),
        ("# def total is below\ndef a():\n    x\ndef total():\n    x\n", "@@ def total", 5),
        ("def a(\n    b,\n):\n# note\n    x\ndef c():\n    x\n", "@@ def a(", 5),
        ("class A:\n  def f():\n    x\nclass B:\n  def f():\n    x\n", "@@ class B:\n@@   def f():", 6),
        ("class A:\n  def f():\n    x\nclass B:\n  def g():\n    x\n", "@@ class B:\n@@ the body", 6),
        ("def a():\n  y\nclass B:\n  def a():\n    x\ndef c():\n    x\n", "@@ def a():", 5),
        ("[a]\n    x\n[b]\ny\n    x\n[c]\n    x\n", "@@ [b]", 5),
        ("def a():\n    x\ndef b():\n    x\n", "@@ -9 +9 @@ def b():", 4),
        ("def a():\n    x\ndef b():\n    x\n", "@@ -2 +2 @@ def b():", 4),
        ("def a():\n    x\ndef b():\n    x\n", "@@ -4 +4 @@", 4),
        ("def a():\n    s = '''\ntext\n  more'''\n    x\n", "@@ -5 +5 @@ def a():", 5),
    ],
)
def test_a_heading_selects_the_match(text, heading, line):
    lines = text.split("\n")
    lines[line - 1] = lines[line - 1].replace("x", "z")
    assert patched(text, f"{heading}\n-    x\n+    z") == "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "body", "cause"),
    [
        ("def a():\n    x\ndef b():\n    y\n", "@@ def b():\n-    x", r"under 'def b\(\):'.*line 2"),
        ("def a():\n    x\ndef b():\n    y\n", "@@ def a():\n-    y", r"under 'def a\(\):'.*line 4"),
        (CLASSES, "@@ class B:\n@@ def go(self):\n-        return 1", "not under the '@@' before"),
        (CLASSES.replace("go", "run"), "@@ def run(self):\n-        return 1", "lines 3, 6"),
        (CLASSES.replace("go", "run"), "@@ def run(self):\n+        new", "lines 2, 5"),
        (CLASSES.replace("class B:\n", ""), "@@ class A:\n-        return 1", "lines 3, 5"),
        (CLASSES, "@@ free text\n-        return 1", "lines 3, 6"),
        (CLASSES, "@@\n-class B:\n+class C:\n@@ free text\n-        return 1", "lines 3, 6"),
        ("a\nb\n", " a\n+c\n*** End of File", "end of the file.*line 1"),
        ("a\nb\n", "@@ -7,0 +8 @@\n+c", "line 7"),
        ("a\nb\n", "@@ -1,2 +1,3 @@\n+c", "Add context"),
        ("a\n\nb\n\nc\n", "@@\n\n+d", "lines 2, 4"),
    ],
)
def test_a_hunk_is_not_put_where_its_heading_or_end_does_not_say(text, body, cause):
    with pytest.raises(PatchError, match=cause):
        patched(text, body)


@pytest.mark.parametrize(
    ("text", "body", "expected"),
    [
        ("def a():\n  b\nc\n", "@@ -1,0 +2 @@ def a():\n+  x", "def a():\n  x\n  b\nc\n"),
        ("a\n", "@@ -0,0 +1 @@\n+x", "x\na\n"),
        ("a\n\nb\n", "@@\n\n+x", "a\n\nx\nb\n"),
        ("a\nb\n", "\n@@\n\n-b\n+x", "a\nx\n"),
        ("a\nb\na\n\n", "-a\n+x\n*** End of File", "a\nb\nx\n\n"),
        ("@d\ndef a():\n  b\n", "@@ def a():\n-@d\n+@e\n def a():", "@e\ndef a():\n  b\n"),
        ("[a]\nx\n[b]\nx\n[c]\nx\n", "@@ [b]\n-x\n+2\n@@ [a]\n-x\n+1", "[a]\n1\n[b]\n2\n[c]\nx\n"),
        ("def a():\n  x\n  x\n", "@@ def a():\n-  x\n+  1\n@@ def a():\n-  x\n+  2", "def a():\n  1\n  2\n"),
    ],
)
def test_numbers_gaps_and_order_are_read_as_meant(text, body, expected):
    assert patched(text, body) == expected


def test_a_hint_that_is_not_in_the_file_gives_a_notice():
    notices = []
    assert patched("a\nb\n", "@@ rename b\n-b\n+c", notices) == "a\nc\n"
    assert "'rename b'" in notices[0]


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("*** Begin Patch\n*** Delete File: a\n*** End Patch\n*** Delete File: b", "Line 4.*not between"),
        ("*** Delete File: b\n*** Begin Patch\n*** Delete File: a\n*** End Patch", "Line 1.*not between"),
        ("*** Begin Patch\n*** Add File: a\n+x\n*** End Patch\n+y", "Line 5.*not between"),
        ("*** Add File: a\n+x\n@@ b\n+y", "Line 3.*start with '\\+'"),
        ("*** Add File: a\n@@ b\n+y", "Line 2.*start with '\\+'"),
        (" *** Update File: a\n -x\n+y", "Line 3.*indented less"),
    ],
)
def test_no_line_of_a_patch_is_silently_dropped(patch, cause):
    with pytest.raises(PatchError, match=cause):
        parse(patch)


@pytest.mark.parametrize("hunk", ["@@ def f{0}\n-    pass", "@@\n def f{0}():\n-    pass"])
def test_work_grows_with_the_hunks_and_not_with_their_square(hunk):
    def steps(count):
        checks = []
        document = Document(
            "".join(f"def f{n}():\n    pass\n" for n in range(count)), lambda: checks.append(1)
        )
        (operation,) = parse("\n".join(["*** Update File: f", *map(hunk.format, range(count))]))
        assert len(apply_hunks(document, operation.hunks, [])) == count
        return len(checks)

    assert 1000 < steps(1000) < 11 * steps(100)
