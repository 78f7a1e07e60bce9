"""Edits of a file whose secrets the model sees as masks."""

import base64
import random
import re
import textwrap

import pytest

from support.masks import untagged
from support.waiting import TIMEOUT

ONLY_ON = ["local"]
PASSWORD = "Zp4mW9xQ7tLk2vRb"
KEY_LINES = [
    f"MIIE{letter}q8Zr3Kp0Wm5Xv7Tn2Bc9Hd4Jf6Lg1Ys8Ue3Ia5Oo7Pw2Qx4Rz6Sk0Vm1Nb3Cd" for letter in "abcdefgh"
]
URL = f"url = mysql://shop:{PASSWORD}@db.internal/shop"


def shown_line(tools, path, number=1):
    line = tools.read_file(path=path).value["content"].split("\n")[number - 1].partition("|")[2].rstrip("\r")
    assert "[redacted-secret:" in line
    return line


def reveals(result):
    return any(secret[:8] in result.model_dump_json() for secret in (PASSWORD, *KEY_LINES))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("way", ["write", "replace", "update", "move", "add"])
def test_a_quoted_mask_keeps_the_real_value(tools, way, encoding):
    tools.put("f", f"{URL}\r\npool = 5\r\n".encode(encoding))
    old = shown_line(tools, "f")
    new = old.replace("/shop", "/store").replace("//store", "//shop")
    hunk = f"@@ {old}\n-{old}\n+{new}\n pool = 5"
    patches = {
        "update": f"*** Update File: f\n{hunk}",
        "move": f"*** Move File: f -> g\n*** Update File: g\n*** Move to: f\n{hunk}",
        "add": f"*** Delete File: f\n*** Add File: f\n+{new}\n+pool = 5",
    }
    if way == "write":
        result = tools.write_file(path="f", content=f"{new}\npool = 5\n")
    elif way == "replace":
        result = tools.patch(path="f", old_string=old, new_string=new)
    else:
        result = tools.patch(mode="patch", patch=patches[way])
    assert (result.status, reveals(result)) == ("ok", False)
    assert tools.get("f") == f"{URL.removesuffix('shop')}store\r\npool = 5\r\n".encode(encoding)


def test_a_mask_from_another_file_changes_nothing(tools):
    tools.put("f", URL)
    tools.put("g", "x\n")
    line = shown_line(tools, "f")
    results = [
        tools.write_file(path="g", content=line),
        tools.write_file(path="h", content=line),
        tools.patch(path="g", old_string="x", new_string=line),
        tools.patch(mode="patch", patch=f"*** Update File: g\n+{line}"),
        tools.patch(mode="patch", patch=f"*** Delete File: f\n*** Add File: h\n+{line}"),
    ]
    assert [it.error.code for it in results] == ["blocked"] * len(results)
    assert tools.sh("ls; cat g") == "f\ng\nx"


def test_a_diff_or_a_hint_shows_no_part_of_a_secret(tools):
    kind = "PRIVATE KEY-----"
    tools.put("key", "\n".join([f"-----BEGIN {kind}", *KEY_LINES, f"-----END {kind}", "note", ""]))
    tools.put("long", f"{'x' * 168} {URL}\n")
    tools.put("a.yml", "a: 1\n")
    key_line = shown_line(tools, "key", 6)
    mask = re.search(r"\[.*\]", shown_line(tools, "long"))[0]
    results = [
        tools.patch(path="key", old_string="note", new_string="remark"),
        tools.patch(path="key", old_string="-----END OTHER\nremark\nmore", new_string="x"),
        tools.patch(path="key", old_string=f"{key_line}\nabsent", new_string="x"),
        tools.patch(path="long", old_string=f"{'x' * 168} url = other", new_string="x"),
        *(
            tools.patch(mode="patch", patch=f"*** Update File: long\n@@ {'y' * n} {mask}\n+x")
            for n in (30, 50, 70)
        ),
        tools.patch(path="long", old_string="/shop\n", new_string=f"/shop\npassword {mask}\n"),
        tools.patch(path="a.yml", old_string="1", new_string=f"{URL[6:]}/a/longer/ones: b"),
    ]
    assert [it.status for it in results] == ["ok", *["error"] * 6, "ok", "ok"]
    assert [reveals(it) for it in results] == [False] * len(results)


def put_key(tools, encoding="utf-8", around="{}"):
    """Write a file with a private key that starts on line 3."""
    lines = ["-----BEGIN PRIVATE KEY-----", *KEY_LINES, "Zq7w==", "-----END PRIVATE KEY-----"]
    text = "".join(f"{it}\r\n" for it in ["key:", *map(around.format, lines), "note"])
    tools.put("key", text.encode(encoding))
    return text


@pytest.mark.parametrize(("encoding", "around"), [("utf-8", "{}"), ("utf-16", '    "{}\\n" +')])
def test_a_part_of_a_key_is_masked_as_in_the_whole_file(tools, encoding, around):
    text = put_key(tools, encoding, around)
    whole = tools.read_file(path="key").value["content"].split("\n")
    assert sum("[redacted-secret:private_key:" in it for it in whole) == len(KEY_LINES) + 1
    for offset, limit in [(1, 4), (3, 1), (5, 3), (9, 9), (11, 1), (12, 2)]:
        window = tools.read_file(path="key", offset=offset, limit=limit).value["content"]
        assert window.split("\n") == whole[offset - 1 : offset - 1 + limit]
    for query in [{"pattern": "MIIEc"}, {"pattern": "Zq7w"}, {"pattern": "MIIE[bg]|note", "context": 2}]:
        rows = tools.search_files(**query).value["matches"]
        assert rows
        assert [f"{it['line']}|{it['content']}\r" for it in rows] == [whole[it["line"] - 1] for it in rows]

    line = tools.read_file(path="key", offset=5, limit=1).value["content"].partition("|")[2].rstrip()
    result = tools.patch(path="key", old_string=line, new_string=f"{line}\n{line}")
    assert (result.status, reveals(result)) == ("ok", False)
    doubled = around.format(KEY_LINES[2]) + "\r\n"
    assert tools.get("key") == text.replace(doubled, doubled * 2).encode(encoding)


def test_a_program_gets_a_part_of_a_key_exactly_and_prints_it_masked(tools):
    put_key(tools)
    result = tools.execute_code(
        code="parts = read_file('key', 4, 1)['text'], search_files('MIIEg')['matches'][0]['content']\n"
        "open('copy', 'w').write(''.join(parts)); print(*parts)"
    )
    assert (result.value["output"].count("[redacted-secret:"), reveals(result)) == (2, False)
    assert tools.get("copy").decode() == f"{KEY_LINES[1]}\r\n{KEY_LINES[6]}"


def test_a_command_that_shows_one_end_of_a_key_shows_none_of_it(tools):
    put_key(tools)
    commands = [
        "tail -n 5 key",
        "tail -n 3 key",
        "cat -n key | head -n 5",
        "grep -HnB4 END key",
        "diff key /dev/null",
    ]
    for command in commands:
        call = tools.session.submit("terminal", {"command": command})
        said = str([*call.events(timeout=TIMEOUT), call.result().value])
        assert ("[redacted-secret:" in said, "q8Zr3" in said, "Zq7w" in said) == (True, False, False), command


def test_a_command_that_shows_neither_end_of_a_key_shows_none_of_it(tools):
    lines = textwrap.wrap(base64.b64encode(random.Random(1).randbytes(480)).decode(), 64)
    tools.put("key.pem", "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END PRIVATE KEY-----\n"]))
    for command in ["sed -n 3,6p key.pem", f"grep -rF -e {lines[4][:6]} .", "cat -n key.pem | sed -n 3,4p"]:
        call = tools.session.submit("terminal", {"command": command})
        log = tools.process(action="wait", session_id=tools.start(command)).value["output"]
        for said in (str(list(call.events(timeout=TIMEOUT))), call.result().value["output"], log):
            assert ("[redacted-secret:" in said, any(it in said for it in lines)) == (True, False), command


def test_keys_are_told_apart_from_what_lies_between_them(tools):
    def block(kind, line):
        return f"-----BEGIN {kind}-----\n{line}\n{line}\n-----END {kind}-----\n"

    public = KEY_LINES[0].swapcase()
    filler = "filler\n" * 9358  # puts a key across the end of the first 64 KiB
    pair = block("EC PRIVATE KEY", KEY_LINES[1]) + block("CERTIFICATE", public)
    tools.write_file(path="bundle", content=filler + pair * 3)
    rows = [it["content"] for it in tools.search_files(pattern="(?i)^miie").value["matches"]]
    assert list(map(untagged, rows)) == (["[redacted-secret:private_key]"] * 2 + [public] * 2) * 3
