from contextlib import closing

import pytest

from support.sessions import Tools


def test_folders_are_created_and_the_bytes_counted(tools):
    value = tools.write_file(path="a/b/é.txt", content="é\n").value
    assert (value["bytes_written"], value["dirs_created"], tools.get("a/b/é.txt")) == (
        3,
        True,
        "é\n".encode(),
    )
    assert value["files_modified"] == [value["resolved_path"]] == [tools.sh("realpath a/b/é.txt")]
    assert tools.write_file(path="a/b/empty", content="").value["dirs_created"] is False


def test_a_large_file_is_written_whole(tools):
    tools.write_file(path="f", content="語" * 5_000_000)
    assert tools.sh("wc -c < f") == "15000000"


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (b"old\r\n", "a\nb\n", b"a\r\nb\r\n"),
        (b"old\r\n", "a\r\nb\r\n", b"a\r\nb\r\n"),
        (b"\xef\xbb\xbfold\n", "a\n", b"\xef\xbb\xbfa\n"),
        (b"\xef\xbb\xbfold\n", "\ufeffa\n", b"\xef\xbb\xbfa\n"),
        (b"old\n", "a\r\n", b"a\r\n"),
        (b"a\r\n", "a\r\nb\n", b"a\r\nb\r\n"),
        (b"a\r\nb\r\nc\n", "a\r\nB\r\nc\n", b"a\r\nB\r\nc\n"),
        ("\ufeffold\r\n".encode("utf-16-le"), "é\n", "\ufeffé\r\n".encode("utf-16-le")),
        ("\ufeffold\n".encode("utf-16-be"), "é\n", "\ufeffé\n".encode("utf-16-be")),
        ("\ufeffold\n".encode("utf-32-le"), "é\n", "\ufeffé\n".encode("utf-32-le")),
    ],
)
@pytest.mark.few_sites
def test_an_existing_files_bom_and_line_endings_are_kept(tools, before, content, after):
    tools.put("f", before)
    tools.write_file(path="f", content=content)
    assert tools.get("f") == after


def test_mode_and_links_are_kept(tools):
    tools.sh("echo old > real; chmod 751 real; ln -s real link; ln -s made dangling")
    tools.write_file(path="link", content="new")
    tools.write_file(path="dangling", content="!")
    assert tools.sh("stat -c %a real; readlink link dangling; cat real made") == "751\nreal\nmade\nnew!"


@pytest.mark.few_sites
def test_a_reader_sees_the_old_file_or_the_new_and_nothing_between(tools):
    program = """
from threading import Thread
write_file('f', 'a' * 2_000_000)
writer = Thread(target=lambda: [write_file('f', letter * 2_000_000) for letter in 'bcdefg'])
writer.start()
seen = set()
while writer.is_alive():
    text = open('f').read()
    seen.add((len(text), text[:1] == text[-1:]))
print(seen)
"""
    assert tools.run(program) == "{(2000000, True)}\n"


@pytest.mark.parametrize("path", ["d", "d/", "new/", "file/below", "pipe", "."])
def test_a_path_that_cannot_be_a_file_changes_nothing(tools, path):
    before = tools.sh("mkdir d; touch file; mkfifo pipe; ls -AFR")
    result = tools.write_file(path=path, content="x")
    assert (result.status, result.value["bytes_written"]) == ("error", 0)
    assert tools.sh("ls -AFR") == before


@pytest.mark.few_sites
def test_broken_python_is_written_and_flagged(tools):
    lint = tools.write_file(path="a.py", content="x = 1\ndef (:\n").value["lint"]
    assert (lint["status"], "line 2" in lint["output"], tools.sh("ls")) == ("error", True, "a.py")


@pytest.mark.parametrize(
    ("path", "good", "bad"), [("a.json", "{}", "{"), ("a.yml", "a: !Ref b", "a: [b"), ("a.toml", "a=1", "a=")]
)
@pytest.mark.few_sites
def test_a_broken_data_file_is_refused_and_the_old_one_kept(tools, path, good, bad):
    assert tools.write_file(path=path, content=good).value["lint"]["status"] == "ok"
    assert "does not parse" in tools.write_file(path=path, content=bad).value["error"]
    assert tools.get(path) == good.encode()


@pytest.mark.few_sites
def test_a_data_file_that_never_parsed_can_still_be_written(tools):
    tools.put("tsconfig.json", "// comments are allowed here\n{}")
    assert tools.write_file(path="tsconfig.json", content="// still\n{}").status == "ok"


@pytest.mark.few_sites
def test_mixed_line_endings_far_into_a_file_are_detected(tools):
    tools.run(r"open('f', 'wb').write(b'a\r\n' * 30_000 + b'b\n')")
    assert tools.write_file(path="f", content="a\r\nb\n").value["bytes_written"] == 5


@pytest.mark.parametrize(
    ("before", "told"), [(b"caf\xe9\n", "not UTF-8"), ("a".encode("utf-16"), "UTF-16"), ("é".encode(), None)]
)
@pytest.mark.few_sites
def test_an_encoding_other_than_utf8_is_reported(tools, before, told):
    tools.put("f", before)
    notices = tools.write_file(path="f", content="é").notices
    assert [told in notice for notice in notices] == ([True] if told else [])


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("tsconfig.json", '\ufeff{\r\n  // on\r\n  "a": ["//", "/*", "\\""], /* off */\r\n}\r\n'),
        ("helm.yaml", "{{- if .Values.on }}\nname: {{ .Release.Name }}-x\n{{- end }}\n"),
        ("salt.yml", "{% for it in all %}\n- {{ it }}\n{% endfor %}\n"),
        ("cookiecutter.toml", "debug = {{ cookiecutter.debug }}\n"),
        ("policy.json", '{"port": ${port}}'),
    ],
)
@pytest.mark.few_sites
def test_a_template_or_commented_json_replaces_a_plain_file_and_is_flagged(tools, path, content):
    tools.put(path, "{}" if path.endswith(".json") else "# plain")
    assert tools.write_file(path=path, content=content).value["lint"]["status"] == "error"
    assert tools.get(path) == content.encode()


@pytest.mark.few_sites
def test_broken_data_is_flagged_in_a_new_file_and_comments_do_not_excuse_it(tools):
    assert tools.write_file(path="fixture.json", content="{").value["lint"]["status"] == "error"
    tools.put("a.json", "{}")
    assert tools.write_file(path="a.json", content='// cut short\n{"a": ').status == "error"
    assert tools.sh("cat fixture.json a.json") == "{{}"


def warns(tools, path="f"):
    return "_warning" in tools.write_file(path=path, content="one\ntwo\n").value


def test_a_write_warns_only_of_a_change_that_the_session_has_not_seen(tools):
    tools.sh("echo old > f; ln -s f link")
    assert not warns(tools)
    tools.patch(path="f", old_string="one", new_string="1")
    tools.sh("cp f copy; mv copy f")
    assert not warns(tools)

    tools.sh("cp -p f copy; sed -i s/one/ONE/ f; touch -r copy f")
    assert (warns(tools, "link"), warns(tools)) == (True, False)

    tools.sh("echo three >> f")
    tools.read_file(path="link")
    assert not warns(tools)

    tools.sh("echo three >> f")
    tools.patch(mode="patch", patch="*** Update File: f\n*** Move to: g\n-one\n+1")
    assert warns(tools, "g")


@pytest.mark.few_sites
def test_a_childs_reads_and_writes_are_not_its_parents(tools):
    with closing(tools.session.delegate("helper")) as session:
        child, path = Tools(session), tools.write_file(path="f", content="plan").value["resolved_path"]
        assert not warns(child, path)
        child.read_file(path=path)
        assert warns(tools)


def test_an_edit_that_splits_a_hard_link_says_so(tools):
    tools.sh("echo old > f; ln f g; ln f h; ln f i")
    results = [
        tools.write_file(path="g", content="new\n"),
        tools.patch(path="h", old_string="old", new_string="new"),
        tools.patch(mode="patch", patch="*** Update File: i\n-old\n+new\n*** Add File: j\n+x"),
        tools.patch(mode="patch", patch="*** Update File: i\n-new\n+newer\n*** Add File: k\n+x"),
    ]
    assert ["hard links" in "".join(it.notices) for it in results] == [True, True, True, False]
    assert tools.sh("cat f g h i") == "old\nnew\nnew\nnewer"
