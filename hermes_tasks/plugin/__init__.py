"""What a plugin imports. A gateway's own tools may use it too."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from hermes_tasks.plugin.function_tool import OPTIONS_ATTRIBUTE, Context, ToolOptions

__all__ = ["Context", "tool"]
_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def tool(function: _F, /) -> _F: ...


@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    parameters: dict[str, Any] | None = ...,
    tags: Sequence[str] = ...,
    examples: Sequence[str] = ...,
    available: Callable[[], object] = ...,
) -> Callable[[_F], _F]: ...


def tool(function: Any = None, /, **options: Any) -> Any:
    """Makes a typed function a tool, and leaves it as it is.

    Its name, docstring and signature describe it, unless `name`, `description` or the JSON Schema
    `parameters` do. `tags` and `examples` help to find it. It runs only while `available()` is true.
    """
    for key in ("tags", "examples"):
        if isinstance(options.get(key), str):
            options[key] = [options[key]]
    chosen = ToolOptions(**options)

    def mark(function: Any) -> Any:
        function = function if inspect.isfunction(function) else partial(function)  # a method takes no mark
        setattr(function, OPTIONS_ATTRIBUTE, chosen)
        return function

    return mark if function is None else mark(function)
