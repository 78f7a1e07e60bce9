"""Converts a call's result and events to MCP messages."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp import types
from pydantic import ValidationError

from hermes_tasks.model.events import (
    ApprovalAnswered,
    Event,
    NestedFinished,
    NestedStarted,
    Output,
    Progress,
    Started,
)
from hermes_tasks.model.listing import MCP_PREFIX
from hermes_tasks.model.result import Result, is_output_dropped

_MEDIA: dict[str, type[types.ImageContent | types.AudioContent]] = {
    "image": types.ImageContent,
    "audio": types.AudioContent,
}


def progress_message(event: Event) -> str | None:
    """Return the text of the progress notification for an event, or None if it needs none."""
    match event:
        case Started():
            return f"Started on {event.worker}."
        case Output():
            return event.text
        case Progress():
            return event.message
        case NestedStarted():
            return f"{event.tool} {event.summary}"
        case NestedFinished():
            return f"{event.tool}: {event.status}"
        case ApprovalAnswered():
            return f"Approval: {event.choice}"
    return None


def error_result(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


def tool_result(
    params: types.CallToolRequestParams, result: Result, notes: list[str]
) -> types.CallToolResult:
    """Convert a result to MCP's form, with its proposals and `notes` added as notices."""
    proposed = [f"Proposed as {it.id}, and not run: {it.text}" for it in result.proposals]
    result = result.model_copy(update={"notices": [*result.notices, *proposed, *notes]})
    target = (params.arguments or {}).get("name") if params.name == "tool_call" else params.name
    has_run = result.status == "ok" or (result.error is not None and result.error.code == "tool_failed")
    is_from_server = has_run and str(target).startswith(MCP_PREFIX) and not is_output_dropped(result)
    if is_from_server and isinstance(result.value, dict):
        with suppress(ValidationError):  # masking can make a content block invalid
            return _restore_mcp_result(result)
    media: list[types.ContentBlock] = []
    text = result.model_copy(update={"value": _extract_media(result.value, media)}).text
    answer = types.CallToolResult(content=[types.TextContent(text=text), *media], is_error=bool(result.error))
    if isinstance(result.value, dict):
        # Include the notices here too, because some clients show only the structured content.
        answer.structured_content = json.loads(text)
    return answer


def _restore_mcp_result(result: Result) -> types.CallToolResult:
    """Rebuild the result of another MCP server's tool with that server's own content blocks."""
    value = result.value
    blocks = value.get("content") or [{"type": "text", "text": value.get("error", value.get("result"))}]
    notices = [{"type": "text", "text": f"[{it}]"} for it in result.notices]
    answer = types.CallToolResult(content=[*blocks, *notices], is_error=bool(result.error))
    if (structured := value.get("structuredContent")) is not None:
        # The older protocol allows only an object.
        answer.structured_content = structured if isinstance(structured, dict) else {"result": structured}
    return answer


def _extract_media(value: Any, media: list[types.ContentBlock]) -> Any:
    """Append the images and audio in `value` to `media`, and return `value` with placeholders for them."""
    if isinstance(value, list):
        return [_extract_media(it, media) for it in value]
    if not isinstance(value, dict):
        return value
    if isinstance(kind := value.get("type"), str) and kind in _MEDIA:
        with suppress(ValueError):
            block = _MEDIA[kind].model_validate(value)
            base64.b64decode(block.data, validate=True)
            media.append(block)
            return {**value, "data": f"[attachment {len(media)}]"}
    return {key: _extract_media(it, media) for key, it in value.items()}
