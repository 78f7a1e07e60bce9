"""Times each kind of work beside its peer, in turns, and checks every result. A missed target fails it."""

import argparse
import os
import platform
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for their sshd and their Docker daemon

import beside_celery  # noqa: E402
import beside_hermes  # noqa: E402
import pytest  # noqa: E402
import scale  # noqa: E402
import starts  # noqa: E402
from chart import chart  # noqa: E402
from timing import HEADING, Row  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="By default, all.")
    parser.add_argument(
        "--hermes", default=ROOT / ".venv/hermes", help="A virtual environment with Hermes Agent."
    )
    parser.add_argument("--chart", type=Path, help="Where to write one, as SVG.")
    given = parser.parse_args()
    # As when the environment is active. A version manager's shim would add its own start to `python3`'s.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    hermes = partial(beside_hermes.measure, python=Path(given.hermes).absolute() / "bin/python")
    parts = {
        "celery": beside_celery.measure,
        **{backend: partial(hermes, backend=backend) for backend in beside_hermes.TARGETS},
        "warm": starts.warm_pool,
        "start": starts.command_line,
        "sessions": scale.sessions,
        "growth": scale.growth,
    }
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"There is no part {unknown.pop()}. Choose from: {', '.join(parts)}.")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n\n{HEADING}")
    rows = []
    for name in given.parts or parts:
        try:
            with ExitStack() as stack:
                for line in parts[name](stack):
                    print(line, flush=True)
                    if isinstance(line, Row):
                        rows.append(line)
        except pytest.skip.Exception as reason:
            print(f"The part '{name}' is skipped: {reason}")
    if given.chart:
        given.chart.write_text(chart([it for it in rows if "| Hermes Agent" in it.work]))
    sys.exit(not all(it.holds for it in rows))


if __name__ == "__main__":
    main()
