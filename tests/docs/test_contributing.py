"""Check CONTRIBUTING.md against the code, and follow its examples in a copy of the project."""

import re
import shutil
import subprocess
import sys

import pytest

from support.machine import ROOT
from support.pages import FENCED
from support.services import clean_environment

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
STEPS = re.findall(r"^\| `(\S+\.(?:py|lua))` \| `(\S+)` \|", PAGE, re.MULTILINE)


def apply_edits(diff, project):
    """Apply a `diff` block. Each `--- path` line starts an edit, and one with no old lines is a new file."""
    for edit in re.split(r"^--- ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = edit.splitlines(keepends=True)
        file = project / name.strip()
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        if old:  # its last line may be only the start of the file's line
            old, new = old.removesuffix("\n"), new.removesuffix("\n")
            problem = f"Update CONTRIBUTING.md. Its example expects this text once in {name}{old}"
            assert file.read_text().count(old) == 1, problem
            new = file.read_text().replace(old, new)
        file.write_text(new)


@pytest.mark.parametrize(("file", "function"), STEPS)
def test_each_step_of_a_call_names_a_function_in_its_file(file, function):
    source = (ROOT / "hermes_tasks" / file).read_text()
    for name in function.split("."):
        assert re.search(rf"\b(def|class|function) {name}\b", source)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_each_source_file_that_a_page_names_exists(page):
    paths = re.findall(r"`(\w+/[\w/.]+\.(?:py|lua|md))`", (ROOT / page).read_text())
    missing = {it for it in paths if not (ROOT / it).exists() and not (ROOT / "hermes_tasks" / it).exists()}
    assert paths
    assert missing <= {"hermes_tasks/backends/acme.py", "hermes_tasks/guest/hashing.py"}


def test_the_examples_add_a_tool_and_an_operation(tmp_path, no_process_is_left):
    for folder in ("hermes_tasks", "tests", "docs", "workers", "broker_config"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for language, text in FENCED.findall(PAGE):
        if language == "diff":
            apply_edits(text, tmp_path)

    def run(*arguments):
        env = clean_environment(PYTHONPATH=str(tmp_path))
        argv = [sys.executable, "-m", *arguments]
        ran = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    assert "2 passed" in run("pytest", "tests/tools/test_file_size.py", "-k", "local")
    checks = [f"tests/unit/test_{it}.py" for it in ("builtin_tools", "guest_requests", "scope")]
    run("pytest", "tests/fleet/test_idle_seconds.py", *checks)
