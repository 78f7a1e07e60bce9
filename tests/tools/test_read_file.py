import pytest


@pytest.mark.parametrize(
    ("data", "content", "lines"),
    [
        (b"a\nb\n", "1|a\n2|b", 2),
        (b"a\nb", "1|a\n2|b", 2),
        (b"", "", 0),
        (b"\n", "1|", 1),
        (b"\xef\xbb\xbfa\r\nb\r\n", "1|a\r\n2|b\r", 2),
        (b"a\x0cb\xe2\x80\xa8c\n", "1|a\x0cb\u2028c", 1),
        ("語".encode() * 2000, "1|" + "語" * 2000, 1),
    ],
    ids=["plain", "no last newline", "empty", "blank", "BOM and CRLF", "other breaks", "wide"],
)
def test_lines_are_numbered(tools, data, content, lines):
    tools.put("f", data)
    result = tools.read_file(path="f")
    assert result.notices == []
    assert result.value == {
        "content": content,
        "total_lines": lines,
        "file_size": len(data),
        "truncated": False,
        "is_binary": False,
        "is_image": False,
    }


@pytest.mark.few_sites
def test_a_page_gives_the_offset_of_the_next(tools):
    tools.sh("seq 10 > f")
    value = tools.read_file(path="f", offset=4, limit=2).value
    assert (value["content"], value["truncated"], value["next_offset"]) == ("4|4\n5|5", True, 6)
    assert "only 10 lines" in tools.read_file(path="f", offset=11).value["hint"]


@pytest.mark.few_sites
def test_a_repeated_read_gives_the_content_again(tools):
    tools.put("f", "same")
    assert [tools.read_file(path="f").value["content"] for _ in range(5)] == ["1|same"] * 5


@pytest.mark.few_sites
def test_the_limits_on_lines_and_characters_are_applied_and_reported(tight):
    tight.sh(
        "seq 50 > many; printf '%050d\\n' 0 > wide; for i in $(seq 9); do printf '%018d\\n' 0; done > big"
    )
    assert tight.read_file(path="many", limit=10**9).value["next_offset"] == 11
    wide = tight.read_file(path="wide")
    assert (wide.value["content"], len(wide.notices)) == (f"1|{'0' * 20}... [truncated]", 1)
    big = tight.read_file(path="big").value
    assert (big["truncated_by"], big["next_offset"]) == ("bytes", 8)


@pytest.mark.few_sites
def test_a_large_file_or_line_is_read_in_part(tools):
    tools.sh("seq 3000000 > long; head -c 50000000 /dev/zero | tr '\\0' x > line; echo $'\\nnext' >> line")
    value = tools.read_file(path="long", offset=2_999_999).value
    assert (value["content"], value["total_lines"]) == ("2999999|2999999\n3000000|3000000", 3_000_000)
    assert tools.read_file(path="line").value["content"].endswith("[truncated]\n2|next")


@pytest.mark.few_sites
def test_bytes_that_are_not_utf8_are_marked(tools):
    tools.put("f", b"caf\xe9\n")
    result = tools.read_file(path="f")
    assert (result.value["content"], "UTF-8" in result.notices[0]) == ("1|caf\ufffd", True)


@pytest.mark.few_sites
def test_a_binary_file_is_refused(tools):
    tools.put("a.png", b"\x89PNG\0\0")
    result = tools.read_file(path="a.png")
    assert (result.status, result.value["is_binary"], result.value["is_image"]) == ("error", True, True)


def test_a_missing_file_suggests_similar_ones(tools):
    tools.put("README.md", "x")
    value = tools.read_file(path="readme.mb").value
    assert ("not found" in value["error"], value["content"]) == (True, "")
    assert value["similar_files"][0].endswith("/README.md")


@pytest.mark.parametrize("path", ["folder", "pipe", "/dev/zero", "loop", "x" * 300])
def test_what_is_not_a_file_is_refused_without_waiting(tools, path):
    tools.sh("mkdir folder; mkfifo pipe; ln -s loop loop")
    result = tools.read_file(path=path)
    assert (result.status, result.error.code) == ("error", "tool_failed")
    assert path in result.error.message


@pytest.mark.parametrize("name", ["-n", "a b", "$(touch x)", "'\"", "é語", "a\nb", "*"])
def test_special_characters_in_a_file_name_are_taken_literally(tools, name):
    assert tools.write_file(path=name, content="v").status == "ok"
    assert tools.read_file(path=name).value["content"] == "1|v"
    assert tools.run("import os; print(os.listdir())") == f"{[name]}\n"


def test_paths_follow_the_sessions_directory_and_home(tools):
    tools.sh("mkdir sub; echo top > f; echo below > sub/f; export HOME=$PWD; cd sub")
    assert [tools.read_file(path=path).value["content"] for path in ("f", "~/f")] == ["1|below", "1|top"]


@pytest.mark.few_sites
def test_a_program_is_told_when_its_text_is_only_part_of_the_file(tools):
    tools.sh("seq 501 > f")
    assert "notices" not in tools.run("print(read_file('f', limit=501))")
    assert "only part of the file" in tools.run("print(read_file('f'))")
