"""Edits that would silently lose part of a file are refused."""

import pytest

LONG = "".join(f"line {number}\n" for number in range(1200)).encode()
pytestmark = pytest.mark.few_sites


@pytest.mark.parametrize(("encoding", "word"), [("cp932", "表示ソ"), ("gbk", "昞示"), ("big5", "許功蓋")])
def test_half_of_a_character_is_never_replaced(tools, encoding, word):
    before = f"{word}\npath = C:\\temp\n".encode(encoding)
    assert before.count(b"\\") > 1
    tools.put("f", before)
    result = tools.patch(path="f", old_string="\\", new_string="\\\\", replace_all=True)
    assert "second byte" in result.error.message
    assert tools.get("f") == before
    assert tools.patch(path="f", old_string="C:\\", new_string="C:/").status == "ok"
    assert tools.get("f").decode(encoding) == f"{word}\npath = C:/temp\n"


def test_a_digit_inside_a_character_is_never_replaced(tools):
    tools.put("f", before := "ä = 1\n".encode("gb18030"))
    result = tools.patch(path="f", old_string="1", new_string="2", replace_all=True)
    assert ("second byte" in result.error.message, tools.get("f")) == (True, before)


def test_a_patch_does_not_mix_encodings(tools):
    tools.put("f", b"caf\xe9\nn\n")
    v4a = "*** Begin Patch\n*** Update File: f\n-n\n+é\n*** End Patch"
    for result in (tools.patch(path="f", old_string="n", new_string="é"), tools.patch(patch=v4a)):
        assert "mix two encodings" in result.error.message
    assert tools.get("f") == b"caf\xe9\nn\n"


def test_utf8_with_a_stray_byte_accepts_any_replacement_text(tools):
    tools.put("f", "déjà écrité".encode() + b"x\xff\n")
    assert tools.patch(path="f", old_string="x", new_string="ü").status == "ok"
    assert tools.get("f") == "déjà écritéü".encode() + b"\xff\n"


def test_replacement_characters_are_not_written_back(tools):
    before = r"b'a' * 70_000 + b'\ncaf\xe9\n'"
    tools.run(f"open('f', 'wb').write({before})")
    assert "not UTF-8" in tools.run("print(write_file('f', read_file('f')['text'])['error'])")
    tools.run(f"assert open('f', 'rb').read() == {before}")


def test_a_program_cannot_write_back_part_of_a_file_as_the_whole(tools):
    tools.put("f", LONG)
    assert "only part" in tools.run("print(write_file('./f', read_file('f')['text'].upper())['error'])")
    assert tools.get("f") == LONG


def test_paging_to_the_end_does_not_make_up_for_a_line_that_was_cut(tools):
    tools.run("open('f', 'w').write('a' * 200_000 + '\\nb\\n')")
    program = "print(write_file('f', read_file('f')['text'] + read_file('f', 2)['text'])['error'])"
    assert "only part" in tools.run(program)
    tools.run("read_file('f'); write_file('f', ''); write_file('f', 'new')")
    assert tools.get("f") == b"new"


def test_a_program_can_replace_a_file_that_it_paged_through_or_only_previewed(tools):
    tools.put("f", LONG)
    tools.run("write_file('f', ''.join(read_file('f', n)['text'] for n in (1, 501, 1001)).upper())")
    assert tools.get("f") == LONG.upper()
    tools.run("read_file('f')")
    tools.run("write_file('f', read_file('f', limit=1)['text'])")
    assert tools.get("f") == b"LINE 0\n"
