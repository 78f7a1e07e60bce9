"""`${VAR}` in a configuration's values."""

import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")


def substitute(data: Any, variables: Mapping[str, str], missing: dict[str, str], key: str = "") -> Any:
    """Fills the references in after parsing, so that a value stays one value. `$${` gives a literal `${`.

    A key that needs a variable which is not set is left out, and noted in `missing`.
    """
    if isinstance(data, Mapping):
        keys = {name: f"{key}.{name}".lstrip(".") for name in data}
        filled = {name: substitute(item, variables, missing, keys[name]) for name, item in data.items()}
        return {name: item for name, item in filled.items() if keys[name] not in missing}
    if isinstance(data, list):
        return [substitute(item, variables, missing, key) for item in data]
    if not isinstance(data, str):
        return data

    def value(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if found[2] not in variables:
            missing[key] = found[2]
        return variables.get(found[2], "")

    return _REFERENCE.sub(value, data)
