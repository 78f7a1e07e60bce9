"""A program such as a model would write: it finds a bug, fixes it and runs the tests, all through tools."""

import sys

from hermes_tools import patch, read_file, search_files, terminal


def tests_pass():
    run = terminal("python3 -m unittest")
    print("Tests:", run["output"].splitlines()[-1])
    return run["exit_code"] == 0


if not tests_pass():
    found = search_files(r"def total\(", file_glob="*.py")["matches"][0]
    print(read_file(found["path"], offset=found["line"], limit=4)["content"])
    edit = patch(found["path"], "subtotal - discount_percent", "subtotal * (1 - discount_percent / 100)")
    print(edit["diff"], end="")
    sys.exit(0 if tests_pass() else "The fix did not work.")
