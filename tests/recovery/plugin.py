"""A plugin whose tool runs until the test lets it end."""

from pathlib import Path

from hermes_tasks.plugin import tool


@tool
def hold(folder: str) -> str:
    with Path(folder, "runs").open("a") as runs:
        print("x", file=runs)
    with Path(folder, "end").open() as cue:
        cue.readline()
    return "released"
