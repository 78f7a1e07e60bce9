"""Parameters that several tools share."""

from typing import Any

from hermes_tasks.catalog.tool import parameter

NO_NUL = r"^[^\x00]*$"
MAX_PATH = 4096
CROSS_PROFILE = parameter("boolean", "Accepted for compatibility. It has no effect.", default=False)


def path(description: str, **keywords: Any) -> dict[str, Any]:
    """Return the schema of a path parameter. Unless it has a default or a `minLength`, it cannot be empty."""
    if "default" not in keywords:
        keywords = {"minLength": 1, **keywords}
    return parameter("string", description, maxLength=MAX_PATH, pattern=NO_NUL, **keywords)
