"""One rule says what is text, for reading, patching and searching alike."""

import pytest

TEXT = "\ufeffstep one\r\nlink 上 😀 failed\r\nend\r\n"  # in UTF-16, 上 has a line feed's byte in it
pytestmark = pytest.mark.few_sites


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_a_bom_is_read_searched_and_patched(tools, encoding):
    tools.put("f", TEXT.encode(encoding))
    read = tools.read_file(path="f", offset=2, limit=1)
    assert (read.value["content"], read.value["total_lines"], read.notices) == (
        "2|link 上 😀 failed\r",
        3,
        [],
    )

    assert tools.patch(path="f", old_string="one", new_string="é\nmore").status == "ok"
    assert tools.patch(mode="patch", patch="*** Update File: f\n*** Move to: g\n-end\n+完").status == "ok"
    edited = TEXT.replace("one", "é\r\nmore").replace("end", "完")
    assert tools.get("g") == edited.encode(encoding)

    for _ in ("with ripgrep", "without"):
        rows = tools.search_files(pattern="^step|. failed$", context=1).value["matches"]
        assert [(it["line"], it["content"]) for it in rows] == list(enumerate(edited[1:].splitlines(), 1))
        tools.sh("export PATH=/nowhere")


def test_a_long_utf16_file_is_read_from_any_line(tools):
    tools.run("open('f', 'w', encoding='utf-16').writelines(f'語😀 {n}\\n' for n in range(1, 50_001))")
    value = tools.read_file(path="f", offset=49_999).value
    assert (value["content"], value["total_lines"]) == ("49999|語😀 49999\n50000|語😀 50000", 50_000)


@pytest.mark.parametrize(
    "data", ["hit\n".encode("utf-16-le"), "hit\n".encode("utf-32"), "hit\0".encode("utf-16")]
)
def test_all_tools_agree_on_which_files_are_binary(tools, data):
    tools.put("f", data)
    assert tools.read_file(path="f").value["is_binary"] is True
    assert "binary" in tools.patch(path="f", old_string="h", new_string="x").error.message
    assert tools.search_files(pattern="h").value["total_count"] == 0


def test_utf16_that_is_cut_short_is_read_but_not_patched(tools):
    tools.put("f", "hit\n".encode("utf-16") + b"x")
    assert tools.read_file(path="f").value["content"] == "1|hit\n2|\ufffd"
    assert "not valid at byte 10" in tools.patch(path="f", old_string="h", new_string="x").error.message
