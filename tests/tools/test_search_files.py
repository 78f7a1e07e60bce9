import shutil

import pytest

from support.machine import need

TREE = {
    "a.py": "import os\ndef Main():\n    return 42\n",
    "my notes/é.md": "use --force\r\nnaïve café\r\n",
    "src/b.py": "\ufeffimport re\nx = 1\nimport sys",
    "src/latin.txt": b"caf\xe9 import\n",
    "src/data.bin": b"import\0",
    ".hidden/c.py": "import hidden\n",
    "build/d.py": "import built\n",
    ".gitignore": "build/\n",
    ".git/HEAD": "import\n",
}


@pytest.fixture(params=["ripgrep", "python"])
def project(request, tools):
    tools.run(
        f"import pathlib\nfor name, data in {TREE!r}.items():\n"
        "    path = pathlib.Path(name); path.parent.mkdir(exist_ok=True)\n"
        "    path.write_bytes(data.encode() if isinstance(data, str) else data)"
    )
    if request.param == "python":
        tools.sh("export PATH=/nowhere")
    else:
        need("rg")
        tools.sh("command -v rg")
    return tools


def places(tools, pattern, **arguments):
    result = tools.search_files(pattern=pattern, **arguments)
    assert result.status == "ok", result
    return [f"{match['path']}:{match['line']}" for match in result.value["matches"]]


def test_patterns_mean_the_same_with_and_without_ripgrep(project):
    expected = {
        "^import": ["./.hidden/c.py:1", "./a.py:1", "./src/b.py:1", "./src/b.py:3"],
        "--force$": ["./my notes/é.md:1"],
        r"\bcafé\b": ["./my notes/é.md:2"],
        "caf. import": ["./src/latin.txt:1"],
        "(?i)main": ["./a.py:2"],
        "[[:digit:]]{2}": ["./a.py:3"],
        r"def \p{Lu}": ["./a.py:2"],
        "import (?=sys)": ["./src/b.py:3"],
        "$(touch x)|'": [],
    }
    assert {pattern: places(project, pattern) for pattern in expected} == expected


@pytest.mark.few_sites
def test_a_row_has_its_line_without_the_ending(project):
    assert project.search_files(pattern="force").value == {
        "total_count": 1,
        "truncated": False,
        "matches": [{"path": "./my notes/é.md", "line": 1, "content": "use --force"}],
    }


def test_the_path_and_the_glob_narrow_a_search(project):
    assert places(project, "import", path="src", file_glob="*.{py,rs}") == ["src/b.py:1", "src/b.py:3"]
    assert places(project, "import", path="a.py") == ["a.py:1"]
    assert places(project, "import", path="build") == ["build/d.py:1"]
    assert places(project, "import", path=".hidden") == [".hidden/c.py:1"]


@pytest.mark.few_sites
def test_every_page_reports_the_true_total(project):
    first = project.search_files(pattern="import", limit=3).value
    last = project.search_files(pattern="import", limit=3, offset=3).value
    assert (first["total_count"], first["truncated"], len(first["matches"])) == (5, True, 3)
    assert (last["total_count"], last["truncated"], len(last["matches"])) == (5, False, 2)


@pytest.mark.few_sites
def test_context_lines_are_rows_and_none_is_repeated(project):
    assert places(project, "import", path="src/b.py", context=5) == ["src/b.py:1", "src/b.py:2", "src/b.py:3"]


@pytest.mark.few_sites
def test_files_and_counts(project):
    search = {"pattern": "^import", "file_glob": "*.py"}
    files = project.search_files(**search, output_mode="files_only").value["files"]
    assert files == ["./.hidden/c.py", "./a.py", "./src/b.py"]
    assert project.search_files(**search, output_mode="count").value["counts"] == {
        "./.hidden/c.py": 1,
        "./a.py": 1,
        "./src/b.py": 2,
    }


def test_a_bad_pattern_or_path_is_an_error(project):
    for arguments, cause in [({"pattern": "a("}, "regular"), ({"pattern": "a", "path": "none"}, "not found")]:
        value = project.search_files(**arguments).value
        assert (value["total_count"], value["matches"], cause in value["error"]) == (0, [], True)


def test_files_are_found_by_glob_newest_first(tools):
    tools.sh("mkdir d; touch -d 2020-01-01 old.py; touch d/new.py other.txt")
    assert tools.search_files(pattern="*.py", target="files").value["files"] == ["./d/new.py", "./old.py"]
    assert tools.search_files(pattern="othe", target="find").value["files"] == ["./other.txt"]


def test_odd_files_do_no_harm(tools):
    tools.sh("mkfifo pipe; ln -s . loop; echo hit > $'bad\\xff'; echo hit > $'two\\nlines'")
    assert places(tools, "hit") == ["./bad\ufffd:1", "./two\nlines:1"]


def test_a_pattern_that_backtracks_for_ever_is_stopped(tight):
    tight.put("f", "a" * 60)
    assert tight.search_files(pattern="(?=a)(a+)+b").status == "timeout"
    assert places(tight, "a") == ["./f:1"]


@pytest.mark.few_sites
def test_unusual_regex_syntax_means_the_same_with_and_without_ripgrep(project):
    lines = ["हिन्दी", "x\ry", "hit\r", "foo", "²", "\x1c", "e\u0301x", ""]
    project.write_file(path="f", content="\n".join(lines) + "\n")
    expected = {
        "^[[:^alpha:]]+$": [1, 5, 6],
        r"^\w+$": [1, 3, 4, 7],
        r"^[\w-]+$": [1, 3, 4, 7],
        r"\W": [5, 6],
        r"^[^\W]+$": [1, 3, 4, 7],
        r"\bx": [2],
        r"\Bx": [7],
        r"\s": [],
        r"^\S$": [5, 6],
        r"x.y|x[^a]y|x\Dy": [],
        r"\Ahit\z": [3],
        r"\r$": [3],
        r"x[\r]y": [2],
        "(?U)fo+$": [4],
        "(?iU:FO+)": [4],
        r"\b{start}foo\b{end}": [4],
    }
    found = {pattern: places(project, pattern, path="f") for pattern in expected}
    assert found == {pattern: [f"f:{line}" for line in numbers] for pattern, numbers in expected.items()}


@pytest.mark.parametrize("pattern", ["o++o", "[a[b]]", "[a-z--b]", "[a-z&&b]"])
@pytest.mark.few_sites
def test_what_python_would_misread_is_an_error_without_ripgrep(tools, pattern):
    tools.sh("export PATH=/nowhere")
    assert "ripgrep" in tools.search_files(pattern=pattern).value["error"]


@pytest.mark.few_sites
def test_a_very_long_line_is_searched_and_its_row_marked_as_cut(project):
    project.run("open('f', 'w').write('a' + 'x' * (2**20 - 3) + 'seam' + 'x' * 2**21 + 'z\\nnext\\n')")
    expected = {"^a": [1], "seam": [1], "z$": [1], "^x|x$": [], r"se\b": [], "a.*": [1], "next": [2]}
    expected |= {"^ax+seamx+z$": [1], "m.*z": [1]}
    found = {pattern: places(project, pattern, path="f") for pattern in expected}
    assert found == {pattern: [f"f:{line}" for line in numbers] for pattern, numbers in expected.items()}
    (row,) = project.search_files(pattern="seam").value["matches"]
    assert row["content"] == "a" + "x" * 499 + "... [truncated]"


@pytest.mark.parametrize(
    ("path", "glob", "names"),
    [
        (".", "!src", "./a.py"),
        (".", "!src/", "./a.py"),
        (".", "!deep", "./a.py ./src/b.py"),
        (".", "!a.py/", "./a.py ./src/b.py ./src/deep/c.py"),
        (".", "!.git", "./a.py ./src/b.py ./src/deep/c.py"),
        (".", "*.log", "./src/x.log"),
        (".", "*.py", "./a.py ./src/b.py ./src/deep/c.py"),
        ("src", "src/**/*.py", "src/b.py src/deep/c.py"),
        ("./src/", "!src/deep", "./src/b.py"),
        ("src", "deep/*.py", "src/deep/c.py"),
        ("src/b.py", "src/*.py", "src/b.py"),
    ],
)
@pytest.mark.few_sites
def test_globs_select_the_same_files_as_in_ripgrep(tools, path, glob, names):
    tools.sh(
        "mkdir -p .git src/deep build; printf '*.log\\nbuild/\\n' > .gitignore; "
        "echo hit | tee a.py src/b.py src/deep/c.py src/x.log build/d.py"
    )
    value = tools.search_files(pattern="hit", path=path, file_glob=glob, output_mode="files_only").value
    assert value["files"] == names.split()


def test_a_ripgrep_that_crashes_is_an_error_and_not_an_empty_result(tools):
    tools.put("bin/rg", '#!/bin/sh\ncase "$*" in */dev/null) exit 1;; esac\nexit 101\n')
    tools.sh("chmod +x bin/rg; export PATH=$PWD/bin")
    assert "exit code 101" in tools.search_files(pattern="a").value["error"]


def test_the_pattern_is_not_in_ripgreps_command_line(tools):
    need("rg")
    tools.put("bin/rg", f'#!/bin/sh\necho "$*" >> "$0.log"\nexec {shutil.which("rg")} "$@"\n')
    tools.put("src/a.txt", "hunter2\n")
    tools.sh("chmod +x bin/rg; export PATH=$PWD/bin:$PATH")
    assert len(places(tools, "hunter2", path="src")) == 1
    log = tools.get("bin/rg.log").decode()
    assert ("a.txt" in log, "hunter2" in log) == (True, False)


def test_dot_files_are_found_but_not_what_tools_keep_in_dot_folders(project):
    names = ".github/ci.yml .flake8 sub/.git .hg/store .venv/pyvenv.cfg .tox/py/pyvenv.cfg .c/CACHEDIR.TAG"
    project.run(f"for name in {names.split()}: write_file(name, 'needle')")
    assert places(project, "needle") == ["./.flake8:1", "./.github/ci.yml:1"]
    assert project.search_files(pattern="*.yml", target="files").value["files"] == ["./.github/ci.yml"]
    assert places(project, "needle", path=".venv") == [".venv/pyvenv.cfg:1"]
    assert places(project, "needle", file_glob=".venv/**") == ["./.venv/pyvenv.cfg:1"]
