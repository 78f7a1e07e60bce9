"""The `Tool` class, and helpers for writing a tool's parameter schema.

To add a built-in tool:

1. Define a `Tool` in a new module of `hermes_tasks/tools/`. `read_file.py` is a short example.
2. Add it to `BUILTIN_TOOLS` in `tools/builtin.py`.
3. Add its name to a toolset in `BASIC_TOOLSETS` in `toolsets/names.py`, and to `READ_ONLY_TOOLS` there if it
   changes nothing. Clients need these names, and must not import the tools.
4. If Python programs should be able to call it, set `helper_signature`, and add a function of that name to
   `guest/hermes_tools.py` and its `__all__`.

The gate validates the arguments, applies the policy, masks secrets in the result and writes the audit entry,
so a tool does none of that itself. `tests/unit/test_builtin_tools.py` checks that steps 2 to 4 agree.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from hermes_tasks.catalog.rewriting import without_large_bounds
from hermes_tasks.catalog.schema import Schema
from hermes_tasks.config.profiles import Profile
from hermes_tasks.model.listing import BUILT_IN, Origin

ContextT = TypeVar("ContextT")
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Tool(Generic[ContextT]):
    """A tool's definition: what a model is told about it, and the function that runs it.

    Only the first four fields are required. For a built-in tool, `ContextT` is `tools.context.ToolContext`.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments. Build it with `parameters` and `parameter`."""
    run: Callable[[ContextT, Arguments], Any]
    """Runs the tool on the worker and returns a JSON-serialisable value, or raises `CallFailedError`.

    It gets validated arguments with their defaults filled in. An omitted argument with no default is absent.
    """
    failure_value: dict[str, Any] = field(default_factory=dict)
    """Default keys for the value of a failed call, so that callers can always rely on them."""
    denial_value: dict[str, Any] = field(default_factory=dict)
    """Keys that override `failure_value` when the call is denied."""
    helper_signature: str | None = None
    """The signature that `execute_code` shows for this tool. None if Python programs cannot call it."""
    describe_profile: Callable[[Profile], str] = lambda _: ""
    """Returns text to append to the description, such as a limit that the profile sets."""
    unavailable_reason: Callable[[Profile], str | None] = lambda _: None
    """Returns why the tool cannot run under a profile and how to fix that. The tool is then not advertised.
    """
    returns: dict[str, Any] | None = None
    """The JSON Schema of the result's value. It is shown by `tool_describe` and not enforced."""
    validate: Callable[[ContextT, Arguments], Iterable[str]] = lambda *_: ()
    """Returns a message for each violation that the schema cannot express.

    It also runs when the schema has found violations, so any argument may be absent, even a required one.
    """
    payload_parameters: Sequence[str] = ()
    """The string parameters that can be large. `run` gets each as a `Payload` of UTF-8 instead of a `str`."""
    takes_json: bool = False
    """Whether `run` gets all the arguments unparsed, as `{"json": Payload}`. Deferred tools forward them."""
    origin: Origin = BUILT_IN
    identity: str = ""
    """For a deferred tool, a hash of its source and definition. It shows whether the tool has changed."""
    tags: Sequence[str] = ()
    examples: Sequence[str] = ()

    @property
    def is_deferred(self) -> bool:
        return self.origin != BUILT_IN

    @property
    def short_name(self) -> str:
        """The name without its source's prefix: `git_status` for `mcp__git__git_status`."""
        return self.name.removeprefix(self.origin.prefix)

    @property
    def shown_parameters(self) -> dict[str, Any]:
        """The schema that a model sees. A built-in tool's large bounds are too generous to mention."""
        return without_large_bounds(self.parameters, describe_bounds=self.is_deferred)

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.name, self.parameters, is_external=self.is_deferred)


def parameters(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    """Build the schema of a tool's arguments from the required names and a schema for each parameter.

    For example: `parameters("path", path=parameter("string", "The file."))`.
    """
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def parameter(kind: str, description: str, **keywords: Any) -> dict[str, Any]:
    """Build one parameter's schema. `keywords` are JSON Schema keywords, such as `default` or `minimum`."""
    return {"type": kind, "description": description, **keywords}
