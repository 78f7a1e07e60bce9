from concurrent.futures import ThreadPoolExecutor

import pytest


def v4a(tools, *lines):
    return tools.patch(mode="patch", patch="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))


def test_a_replacement_returns_its_diff(tools):
    tools.put("a.py", "x = 1\ny = 2\n")
    value = tools.patch(path="a.py", old_string="y = 2", new_string="y = $& \\1").value
    assert value["diff"] == "--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n x = 1\n-y = 2\n+y = $& \\1\n"
    assert (value["success"], value["lint"]["status"]) == (True, "error")
    assert tools.get("a.py") == b"x = 1\ny = $& \\1\n"


@pytest.mark.parametrize("mode", ["replace", "patch"])
@pytest.mark.few_sites
def test_every_byte_that_is_not_edited_is_kept(tools, mode):
    tools.put("real", b"\xef\xbb\xbfk=1\r\ncaf\xe9\nold\rmac\r\nlast")
    tools.sh("chmod 751 real; ln -s real link")
    if mode == "replace":
        result = tools.patch(path="link", old_string="k=1", new_string="k=2\nn=3")
    else:
        result = v4a(tools, "*** Update File: link", "-k=1", "+k=2", "+n=3")
    assert result.status == "ok"
    assert tools.get("real") == b"\xef\xbb\xbfk=2\r\nn=3\r\ncaf\xe9\nold\rmac\r\nlast"
    assert tools.sh("stat -c %a real; readlink link; ls -A") == "751\nreal\nlink\nreal"


@pytest.mark.few_sites
def test_a_line_with_other_words_is_shown_and_never_replaced(tools):
    text = "def pay(user):\n    verify(user)\n    charge(user)\n"
    tools.put("f", text)
    result = tools.patch(path="f", old_string=text.replace("verify", "notify"), new_string="pass\n")
    assert (result.status, result.value["success"], tools.get("f")) == ("error", False, text.encode())
    assert "2|    verify(user)" in result.value["error"]


@pytest.mark.few_sites
def test_a_fuzzy_match_is_reported(tools):
    tools.put("f", "if a:\n\tsay(“hi”)\n")
    result = tools.patch(
        path="f", old_string='if a:\n    say("hi")', new_string='if a:\n    say("hi")\n    go()'
    )
    assert tools.get("f").decode() == "if a:\n\tsay(“hi”)\n\tgo()\n"
    assert "forgiven" in result.notices[0]


@pytest.mark.few_sites
def test_several_matches_need_replace_all(tools):
    tools.put("f", "a\nb\na\n")
    assert "lines 1, 3" in tools.patch(path="f", old_string="a", new_string="c").value["error"]
    tools.patch(path="f", old_string="a", new_string="aa", replace_all=True)
    assert tools.get("f") == b"aa\nb\naa\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "f", "old_string": "", "new_string": "x"}, "empty"),
        ({"path": "f", "old_string": "a", "new_string": "a"}, "same"),
        ({"path": "f", "old_string": "a"}, "'new_string' is required"),
        ({"path": "none", "old_string": "a", "new_string": "b"}, "not found"),
        ({"path": "binary", "old_string": "a", "new_string": "b"}, "binary"),
        ({"path": "huge", "old_string": "a", "new_string": "b"}, "32 MiB"),
        ({"mode": "patch"}, "'patch' is required"),
        ({"mode": "patch", "patch": "--- a/f\n+++ b/f"}, "Update File"),
    ],
)
@pytest.mark.few_sites
def test_an_impossible_edit_names_its_cause(tools, arguments, cause):
    tools.sh("echo a > f; printf 'a\\0' > binary; truncate -s 40M huge")
    value = tools.patch(**arguments).value
    assert (value["success"], cause in value["error"], tools.get("f")) == (False, True, b"a\n")


def test_concurrent_edits_of_one_file_are_all_applied(tools):
    tools.sh("seq -f '<%g>' 16 > f")
    with ThreadPoolExecutor(16) as threads:
        edits = threads.map(
            lambda n: tools.patch(path="f", old_string=f"<{n}>", new_string=str(n)), range(1, 17)
        )
        assert {result.status for result in edits} == {"ok"}
    assert tools.sh("cat f") == tools.sh("seq 16")


def test_an_edit_is_seen_by_the_next_test_run(tools):
    tools.put("m.py", "value = 1\n")
    for number in (1, 2, 3):
        assert tools.sh("python3 -c 'import m; print(m.value)'") == str(number)
        tools.patch(path="m.py", old_string=str(number), new_string=str(number + 1))


def test_one_patch_adds_updates_moves_and_deletes(tools):
    home = tools.sh("echo a > u; printf 'a\\nb\\n' > m; chmod 700 m; echo r > r; printf '\\0' > d; pwd -P")
    value = v4a(
        tools,
        *("*** Add File: new/n.py", "+x = 1", "+", "+y = 2"),
        *("*** Update File: u", "@@", "-a", "+b"),
        *("*** Update File: m", "*** Move to: sub/m2", "@@", " a", "-b", "+c"),
        "*** Move File: r -> r2",
        "*** Delete File: d",
    ).value
    assert tools.sh("ls -A; cat new/n.py u sub/m2 r2; stat -c %a sub/m2").split("\n") == [
        *("new", "r2", "sub", "u"),
        *("x = 1", "", "y = 2", "b", "a", "c", "r", "700"),
    ]
    assert sorted(value["files_created"]) == [f"{home}/{name}" for name in ("new/n.py", "r2", "sub/m2")]
    assert sorted(value["files_deleted"]) == [f"{home}/{name}" for name in ("d", "m", "r")]
    assert value["lint"][f"{home}/new/n.py"]["status"] == "ok"


@pytest.mark.few_sites
def test_later_parts_of_a_patch_see_the_earlier_ones(tools):
    tools.sh("echo 1 > a; echo 2 > b; echo old > c")
    result = v4a(
        tools,
        *("*** Move File: a -> t", "*** Move File: b -> a", "*** Move File: t -> b"),
        *("*** Update File: b", "-1", "+one", "*** Update File: ./b", "-one", "+uno"),
        *("*** Delete File: c", "*** Add File: c", "+new"),
    )
    assert (result.status, tools.sh("ls -A; cat a b c")) == ("ok", "a\nb\nc\n2\nuno\nnew")


@pytest.mark.parametrize(
    "failing",
    [
        ["*** Update File: b", "-not there", "+x"],
        ["*** Update File: none", "-a", "+x"],
        ["*** Add File: b", "+x"],
        ["*** Delete File: none"],
        ["*** Move File: b -> a"],
        ["*** Add File: ../outside", "+x"],
        ["*** Add File: new/file/below", "+found only while writing"],
    ],
)
def test_a_patch_applies_wholly_or_not_at_all(tools, failing):
    listing = "ls -AR; cat a b c; readlink l"
    before = tools.sh(f"echo a > a; echo b > b; echo c > c; ln -s b l; {listing}")
    first = ["*** Update File: a", "-a", "+A", "*** Add File: new/file", "+n", "*** Delete File: c"]
    result = v4a(tools, *first, "*** Move File: l -> sub/l", *failing)
    assert (result.status, result.value["success"], tools.sh(listing)) == ("error", False, before)


@pytest.mark.parametrize("mode", ["replace", "patch"])
@pytest.mark.few_sites
def test_an_edit_of_a_file_that_is_not_utf8_says_so(tools, mode):
    tools.put("f", b"caf\xe9\nn\n")
    if mode == "replace":
        result = tools.patch(path="f", old_string="n", new_string="e")
    else:
        result = v4a(tools, "*** Update File: f", "-n", "+e")
    assert (tools.get("f"), "not UTF-8" in result.notices[0]) == (b"caf\xe9\ne\n", True)


@pytest.mark.few_sites
def test_a_file_that_is_deleted_and_added_again_keeps_its_format(tools):
    tools.put("f", b"\xef\xbb\xbfa\r\n")
    tools.sh("chmod 751 f; echo real > real; ln -s real link")
    v4a(
        tools,
        *(
            row
            for name in ("f", "link")
            for row in (f"*** Delete File: {name}", f"*** Add File: {name}", "+x")
        ),
    )
    assert (tools.get("f"), tools.sh("stat -c %a f; cat link real")) == (b"\xef\xbb\xbfx\r\n", "751\nx\nreal")


@pytest.mark.parametrize(
    ("moves", "text"),
    [
        (["link -> d/link"], "../real"),
        (["link -> t/t/t", "t/t/t -> d/link"], "../real"),
        (["link -> d/link", "real -> d/real"], "real"),
        (["real -> e/real", "link -> d/link"], "../e/real"),
    ],
)
def test_a_moved_link_still_leads_to_its_file(tools, moves, text):
    tools.sh("echo old > real; ln -s real link")
    v4a(tools, "*** Update File: link", "-old", "+new", *(f"*** Move File: {move}" for move in moves))
    assert tools.sh("readlink d/link; cat d/link; ls -A d | grep -v real") == f"{text}\nnew\nlink"
