"""A tool."""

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
    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[ContextT, Arguments], Any]
    """Gives the result's value, or raises `CallFailedError`."""
    failure_value: dict[str, Any] = field(default_factory=dict)
    """The keys that its results have even when it fails."""
    denial_value: dict[str, Any] = field(default_factory=dict)
    """How they differ when it is denied."""
    helper_signature: str | None = None
    """How a Python program calls it, if one can."""
    describe_profile: Callable[[Profile], str] = lambda _: ""
    """What its description adds about a profile's settings."""
    unavailable_reason: Callable[[Profile], str | None] = lambda _: None
    """Why it cannot run under a profile, and what would put that right. It is then not advertised."""
    returns: dict[str, Any] | None = None
    """The schema of its value."""
    validate: Callable[[ContextT, Arguments], Iterable[str]] = lambda *_: ()
    """Violations that a schema cannot express. It is not given the arguments that break the schema."""
    payload_parameters: Sequence[str] = ()
    """The string parameters that can be large. `run` gets each as a `Payload` of UTF-8."""
    takes_json: bool = False
    """Whether `run` gets `{"json": Payload}`, all the arguments as JSON, in order to pass them on."""
    origin: Origin = BUILT_IN
    identity: str = ""
    """For a deferred tool: it is the same tool for as long as this is the same."""
    tags: Sequence[str] = ()
    examples: Sequence[str] = ()

    @property
    def is_deferred(self) -> bool:
        return self.origin != BUILT_IN

    @property
    def short_name(self) -> str:
        return self.name.removeprefix(self.origin.prefix)

    @property
    def shown_parameters(self) -> dict[str, Any]:
        """The schema that a model sees. A built-in tool's bounds are too generous to be worth words."""
        return without_large_bounds(self.parameters, describe_bounds=self.is_deferred)

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.name, self.parameters, is_external=self.is_deferred)


def parameters(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def parameter(kind: str, description: str, **keywords: Any) -> dict[str, Any]:
    return {"type": kind, "description": description, **keywords}
