"""Turns a script's report of an exceeded limit into the call's error."""

from collections.abc import Mapping
from typing import Any

from hermes_tasks.model.reasons import overloaded_error
from hermes_tasks.model.result import CallFailedError


def limit_error(exceeded: Mapping[str, Any]) -> CallFailedError:
    """Return the `overloaded` error for a table from `lua/lib/limits.lua`.

    The table's field names are stored with a refused call. `most` is the limit's value.
    """
    return overloaded_error(exceeded["limit"], exceeded["most"], exceeded["retry_after"])
