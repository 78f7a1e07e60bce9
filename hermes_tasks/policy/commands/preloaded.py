"""Loads the guard's tables on import, so that the fork server does it once for all of its children."""

from hermes_tasks.policy.commands.table import load_table

RULES = load_table().rules
