"""Renders a result as the text that a model reads, which is `Result.text`.

A result's value can hold the same content twice. An MCP server repeats its structured content as text, as the
protocol requires, and a failed program's traceback is in both `output` and `error`. Programs get the whole
value, but the text contains such content only once.
"""

import json
import re
from contextlib import suppress
from typing import Any

STDERR_HEADING = "\n--- stderr ---\n"
_SPACE = re.compile(r"\s*")
_TRUNCATION_MARKER = re.compile(r"\n\n\.\.\. \[OUTPUT TRUNCATED: [0-9,]+ characters omitted\] \.\.\.\n\n")


def render_text(value: Any, notices: list[str]) -> str:
    if isinstance(value, str):
        return "\n\n".join([value, *(f"[{notice}]" for notice in notices)])
    value = _without_repeated_payload(_without_repeated_error(value))
    if notices:
        value = {**(value if isinstance(value, dict) else {"result": value}), "notices": notices}
    return json.dumps(value, ensure_ascii=False)


def _without_repeated_error(value: Any) -> Any:
    """Remove a failed program's standard error from `output`, since `error` has it too."""
    match value:
        case {"output": str(output), "error": str(error)}:
            return {**value, "output": output.removesuffix(STDERR_HEADING + error)}
    return value


def _without_repeated_payload(value: Any) -> Any:
    """Return an MCP result without the structured content and text blocks that repeat its main text."""
    if not isinstance(value, dict):
        return value
    text = value.get("result", value.get("error"))
    if isinstance(text, dict):  # a program has returned a tool's result
        return {**value, "result": _without_repeated_payload(text)} if "result" in value else value
    if not isinstance(text, str):
        return value
    shown = dict(value)
    # A truncated text cannot be compared, and it already has the most that a model should be given.
    if "structuredContent" in value and (
        _TRUNCATION_MARKER.search(text) or _is_same_payload(text, value["structuredContent"])
    ):
        del shown["structuredContent"]
    if isinstance(blocks := value.get("content"), list):
        texts = [it["text"] for it in blocks if _is_text_block(it)]
        if "\n".join(texts) == text:
            shown["content"] = [it for it in blocks if not _is_text_block(it)]
    return shown


def _is_text_block(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def _is_same_payload(text: str, payload: object) -> bool:
    """Return whether `text` is the payload: verbatim, as JSON, or as one block for each item of a list."""
    documents = _json_documents(text)
    payloads = [payload]
    if isinstance(payload, dict) and len(payload) == 1:  # older protocols allow only an object
        payloads += [
            it for key, it in payload.items() if key == "result" or isinstance(it, str | list | dict)
        ]
    return any(
        it == text
        or documents in ([it], it)
        or (isinstance(it, list) and all(isinstance(line, str) for line in it) and "\n".join(it) == text)
        for it in payloads
        if documents or isinstance(it, str | list)
    )


def _json_documents(text: str) -> list[object] | None:
    """Return the JSON values that the text consists of, or None if it contains anything else."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    with suppress(ValueError, RecursionError):
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            document, position = decoder.raw_decode(text, position)
            documents.append(document)
        return documents
    return None
