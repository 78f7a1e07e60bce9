"""Runs a typed Python function as a tool. Plugin host processes and gateways both use this."""

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Annotated, Any, cast, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.arguments import MAX_ARGUMENT_BYTES, MIB, encode_arguments
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.listing import Listing
from hermes_tasks.model.result import CallFailedError, Result

OPTIONS_ATTRIBUTE = "__hermes_tool__"
logger = logging.getLogger(__name__)


def _refuse_call(tool: str, arguments: str) -> Result:
    message = "Only a plugin's tool that is called at top level, and not from a program, may call tools."
    return CallFailedError("blocked", message, started=False).result()


@dataclass(frozen=True)
class Context:
    """Information about the call that a tool is serving.

    A tool receives one if it has a parameter that is annotated with this class. The model does not see that
    parameter. A context is valid only during its call.
    """

    profile: str
    """The profile of the calling session."""
    session: str
    """The id of the calling session."""
    call_id: str
    """The id of the call."""
    _cancel_scope: CancelScope = field(default_factory=CancelScope, repr=False)
    _use_ticket: Callable[[str, str], Result] = field(default=_refuse_call, repr=False)

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or ran out of time. A slow tool should check this and stop."""
        return self._cancel_scope.reason is not None

    def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Result:
        """Call one of the session's built-in tools, subject to the same scope and policy as any other call.

        Only a plugin's tool can do this, and only if it was not called from a program. Otherwise the result
        has the error code `blocked`.

        Args:
            tool: The name of a built-in tool, other than `execute_code` and `run_code`.
            arguments: The tool's arguments.

        Returns:
            The nested call's result, whether it succeeded or failed.
        """
        try:
            return self._use_ticket(str(tool), encode_arguments(arguments))
        except CallFailedError as error:
            return error.result()


@dataclass(frozen=True)
class ToolOptions:
    """The arguments of the `tool` decorator."""

    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    tags: Sequence[str] = ()
    examples: Sequence[str] = ()
    available: Callable[[], object] = lambda: True


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    """Wraps a function as a tool: derives its listing, validates its arguments and encodes its outcome."""

    def __init__(self, function: Callable[..., Any], loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Inspect the function, and raise `ConfigError` if its parameters cannot be given as JSON.

        A coroutine function runs on `loop`, or without one on a new event loop for each call.
        """
        self._loop = loop
        self._function = function
        self.options = options = get_tool_options(function) or ToolOptions()
        inner = function.func if isinstance(function, partial) else function
        name = options.name or getattr(inner, "__name__", "")
        try:
            self._signature = _resolve_signature(function, inner)
            self._model = _build_arguments_model(self._signature)
            schema = options.parameters or self._model.model_json_schema(
                schema_generator=_SchemaWithoutTitles
            )
            self.listing = Listing(
                name=name,
                description=options.description or inspect.getdoc(inner) or "",
                parameters={key: it for key, it in schema.items() if key != "title"},
                returns=_build_return_schema(self._signature.return_annotation),
                tags=list(options.tags),
                examples=list(options.examples),
            )
        except Exception as error:
            raise ConfigError(
                f"{name or function!r} cannot be a tool: {str(error).splitlines()[0]}"
            ) from error

    def run(self, arguments: dict[str, Any], context: Context) -> str:
        """Call the function, and return its value or its error as JSON that `decode_outcome` reads."""
        try:
            bound = self._bind(arguments, context)
            if not self.options.available():
                raise CallFailedError("tool_unavailable", "The tool is not available just now.")
            value = self._function(*bound.args, **bound.kwargs)
            if inspect.isawaitable(value):
                cancel_scope = context._cancel_scope  # noqa: SLF001 (private only towards the tool's author)
                work, loop = _await_until_cancelled(value, cancel_scope), self._loop
                value = asyncio.run_coroutine_threadsafe(work, loop).result() if loop else asyncio.run(work)
            if len(outcome := _encode_success(value)) > MAX_ARGUMENT_BYTES:
                message = (
                    f"The tool ran, but its result is over {MAX_ARGUMENT_BYTES // MIB} MiB. Ask for less."
                )
                raise CallFailedError("limit_exceeded", message)
            return outcome
        except CallFailedError as error:
            return encode_failure(error)
        except BaseException as error:  # an uncaught `SystemExit` would leave the call unanswered
            logger.info("The tool %s failed", self.listing.name, exc_info=True)
            return encode_failure(CallFailedError("tool_failed", f"{type(error).__name__}: {error}"[:10_000]))

    def _bind(self, arguments: dict[str, Any], context: Context) -> inspect.BoundArguments:
        """Validate the JSON arguments, and match them and the context to the function's parameters."""
        try:
            parsed = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = " ".join(
                f"'{'.'.join(map(str, it['loc']))}': {it['msg']}." for it in error.errors()[:20]
            )
            message = f"Invalid arguments for {self.listing.name}: {problems}"
            raise CallFailedError("invalid_arguments", message) from None
        bound = self._signature.bind_partial()
        for name, it in self._signature.parameters.items():
            if it.kind == it.VAR_KEYWORD:
                fixed = self._function.keywords if isinstance(self._function, partial) else ()
                bound.arguments[name] = {
                    k: v for k, v in (parsed.model_extra or {}).items() if k not in fixed
                }
            elif (
                it.default is not it.empty
                and not (_is_context(it) or isinstance(it.default, FieldInfo))
                and name not in arguments
            ):
                bound.arguments[name] = it.default  # the default object itself, which pydantic would copy
            elif it.kind != it.VAR_POSITIONAL:
                bound.arguments[name] = context if _is_context(it) else getattr(parsed, _field_name(name))
        return bound


def get_tool_options(function: object) -> ToolOptions | None:
    """Return the options that the `tool` decorator put on an object, or None if it is not a tool.

    This is applied to every object in a plugin's module. It avoids `getattr` and `isinstance`, because a
    proxy object may return anything from them, or raise.
    """
    while issubclass(type(function), partial) and OPTIONS_ATTRIBUTE not in vars(function):
        function = cast(partial[Any], function).func
    function = function.__func__ if type(function) is MethodType else function
    options = inspect.getattr_static(function, OPTIONS_ATTRIBUTE, None)
    return options if isinstance(options, ToolOptions) else None


def _resolve_signature(function: Callable[..., Any], inner: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with evaluated annotations, and without the keywords that a `partial` fixes."""
    signature, fixed = inspect.signature(function), function.keywords if isinstance(function, partial) else ()
    names = getattr(inspect.unwrap(inner), "__globals__", None) or vars(inspect.getmodule(inner) or inspect)

    def evaluate(annotation: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, names, include_extras=True)["it"]

    parameters = [
        it.replace(annotation=evaluate(it.annotation))
        for it in signature.parameters.values()
        if it.name not in fixed
    ]
    returns = signature.empty
    with suppress(NameError):  # it may be imported only for type checkers
        returns = evaluate(signature.return_annotation)
    return signature.replace(parameters=parameters, return_annotation=returns)


def _encode_success(value: object) -> str:
    # Try the value as it is first. Converting a large one holds the GIL for seconds, which stops the
    # gateway's heartbeat, and the worker would then report the call as lost.
    with suppress(TypeError):
        return json.dumps({"value": value})
    return json.dumps({"value": to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null")})


def encode_failure(error: CallFailedError) -> str:
    return json.dumps({"code": error.code, "message": error.message})


def decode_outcome(outcome: bytes) -> Any:
    """Return the value that `FunctionTool.run` encoded, or raise the error that it encoded."""
    fields = json.loads(outcome)
    if "value" not in fields:
        raise CallFailedError(fields["code"], fields["message"])
    return fields["value"]


async def _await_until_cancelled(work: Awaitable[Any], cancel_scope: CancelScope) -> Any:
    task = asyncio.ensure_future(work)
    with cancel_scope.on_cancel(lambda _: task.get_loop().call_soon_threadsafe(task.cancel)):
        return await task


def _is_context(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (Context, Context | None)


def _field_name(name: str) -> str:
    """Prefix a parameter's name, because a pydantic field cannot be called `json`, `schema` or `_id`."""
    return f"given_{name}"


def _build_arguments_model(signature: inspect.Signature) -> Any:
    parameters = signature.parameters.values()
    fields: dict[str, Any] = {
        _field_name(it.name): (
            Annotated[Any if it.annotation is it.empty else it.annotation, Field(alias=it.name)],
            ... if it.default is it.empty else it.default,
        )
        for it in parameters
        if not _is_context(it) and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    }
    takes_more = any(it.kind == it.VAR_KEYWORD for it in parameters)
    return create_model(
        "Arguments", __config__=ConfigDict(extra="allow" if takes_more else "forbid"), **fields
    )


def _build_return_schema(annotation: Any) -> dict[str, Any] | None:
    with suppress(PydanticUserError):  # the return schema is optional
        if annotation is not inspect.Signature.empty:
            return TypeAdapter(annotation).json_schema(
                mode="serialization", schema_generator=_SchemaWithoutTitles
            )
    return None
