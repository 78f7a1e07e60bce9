"""The demo and the built wheel work as shipped."""

import subprocess
import sys
import zipfile

import pytest

from support.machine import ROOT
from support.services import clean_environment

pytestmark = pytest.mark.usefixtures("no_process_is_left")


def test_the_demo_fixes_its_project_through_tools():
    argv = [sys.executable, ROOT / "examples/demo/run.py"]
    printed = subprocess.check_output(argv, text=True, env=clean_environment(), timeout=60)
    steps = ["Tests: FAILED", "-> search_files", "-> read_file", "-> patch", "Tests: OK", "Finished: ok"]
    assert sorted(steps, key=printed.index) == steps


def test_the_wheel_runs_a_program_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "p.py").write_text("print(search_files('^print', path='p.py')['total_count'])")
    code = "import hermes_tasks.cli.main as cli; print(cli.__file__, flush=True); cli.main(['run', 'p.py'])"
    env = clean_environment(PYTHONPATH=str(tmp_path / "site"))
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, text=True, timeout=60
    )
    assert printed == f"{tmp_path}/site/hermes_tasks/cli/main.py\n1\n"
