"""The API for writing a tool as a Python function, in a plugin or in a gateway."""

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
    """Mark a typed function as a tool. Use it as `@tool`, or as `@tool(...)` with options.

    By default, the function's name, docstring and signature describe the tool. Parameters and results can be
    of any type that pydantic can convert to and from JSON, and the function may be a coroutine. An exception
    in the function fails the call with `tool_failed`.

    Args:
        function: The function, when the decorator is used without options.
        **options: Any of the options below.

    Keyword Args:
        name (str): The tool's name, instead of the function's.
        description (str): The tool's description, instead of the function's docstring.
        parameters (dict): A JSON Schema for the arguments, instead of one derived from the signature.
        tags (Sequence[str]): Keywords that help `tool_search` to find the tool.
        examples (Sequence[str]): Examples that help a model to find and to use the tool.
        available (Callable[[], object]): A function that says whether the tool can be used. The tool is left
            out if this returns false when it is loaded, and it is checked again before each call.

    Returns:
        The function, which can still be called as usual.
    """
    for key in ("tags", "examples"):
        if isinstance(options.get(key), str):
            options[key] = [options[key]]
    chosen = ToolOptions(**options)

    def mark(function: Any) -> Any:
        if not inspect.isfunction(function):
            function = partial(function)  # an attribute cannot be set on a bound method
        setattr(function, OPTIONS_ATTRIBUTE, chosen)
        return function

    return mark if function is None else mark(function)
