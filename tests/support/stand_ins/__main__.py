"""`python -m support.stand_ins SERVICE ...` is the command line, with that service's stand-in in place."""

import sys
from importlib import import_module

from hermes_tasks.cli.main import main

import_module(f"support.stand_ins.{sys.argv.pop(1)}_sdk").install(setattr)
main(prog_name="hermes-tasks")
