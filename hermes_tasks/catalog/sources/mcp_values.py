"""Reads MCP messages as plain JSON. It does not import the SDK, so a child process can load it quickly."""

import json
from typing import Any

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import cut_middle, replace_surrogates
from hermes_tasks.model.result import CallFailedError

_LISTS = ("content", "contents", "messages", "prompts", "resources")
_MAX_SMALL_ITEMS = 100
_MAX_SMALL_CHARS = 500
_MAX_ERROR_CHARS = 5000


def tool_value(result: dict[str, Any]) -> dict[str, Any]:
    """Convert the result of `tools/call` to a value. Raise `CallFailedError` if the tool failed."""
    blocks = result.get("content") or []
    if not (isinstance(blocks, list) and all(isinstance(it, dict) for it in blocks)):
        raise unreadable_reply_error("its content is not a list of blocks.")
    texts = [it.get("text") for it in blocks if it.get("type") == "text"]
    if not all(isinstance(it, str) for it in texts):
        raise unreadable_reply_error("a text block has no text.")
    more: dict[str, Any] = {}
    if result.get("structuredContent") is not None:
        more["structuredContent"] = result["structuredContent"]
    if len(texts) < len(blocks):
        more["content"] = blocks
    if result.get("isError"):
        raise CallFailedError(
            "tool_failed", "\n".join(texts) or "The tool failed, and said no more.", value=more
        )
    return {"result": "\n".join(texts), **more}


def utility_value(result: dict[str, Any]) -> dict[str, Any]:
    """Convert the result of a request about resources or prompts to a value."""
    return {"result": json.dumps(result, ensure_ascii=False), "structuredContent": result}


def read_reply(is_utility: bool, data: bytes) -> dict[str, Any]:
    return (utility_value if is_utility else tool_value)(_parse(data)["result"])


def unreadable_reply_error(reason: object) -> CallFailedError:
    return CallFailedError("tool_failed", f"The server's reply cannot be read: {reason}")


def make_message_placeholder(data: Payload, meta: dict[str, str]) -> bytes | None:
    """Return a small placeholder for a large message. A result's placeholder has `meta` as its `_meta`.

    Return None if the SDK needs the whole message, as it does for a list of tools.
    """
    try:
        message = _parse(data.read())
    except ValueError as error:
        raise unreadable_reply_error(error) from None
    if not isinstance(message, dict):
        raise unreadable_reply_error("it is not an object.")
    small, result, error_fields = _small_items(message), message.get("result"), message.get("error")
    if isinstance(result, dict):
        emptied: dict[str, Any] = {key: [] for key in _LISTS if key in result}
        if not (emptied or "structuredContent" in result):
            return None
        small["result"] = _small_items(result) | (emptied or {"content": []}) | {"_meta": meta}
    elif isinstance(error_fields, dict):
        text = replace_surrogates(cut_middle(str(error_fields.get("message", "")), _MAX_ERROR_CHARS))
        small["error"] = _small_items(error_fields) | {"message": text}
    elif "id" not in small:  # a notification, which nothing waits for
        return b""
    return json.dumps(small).encode()


def make_arguments_placeholder(data: Payload) -> dict[str, Any]:
    """Return only the small arguments, which the SDK may need to copy into HTTP headers."""
    return _small_items(json.loads(data.read()))


def _parse(data: bytes) -> Any:
    return json.loads(data.decode(errors="replace"))


def _small_items(items: dict[str, Any]) -> dict[str, Any]:
    """Return the items whose values are short scalars."""
    small = {}
    for key, it in items.items():
        if not isinstance(it, list | dict) and len(key) + len(str(it)) <= _MAX_SMALL_CHARS:
            small[key] = it
            if len(small) == _MAX_SMALL_ITEMS:
                break
    return small
