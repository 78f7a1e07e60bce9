"""Keeps a model from reading an MCP tool's payload twice.

The protocol tells a server to repeat its structured content as text. A result's value keeps both, for code.
"""

import json
import re
from contextlib import suppress
from typing import Any

_SPACE = re.compile(r"\s*")
_TRUNCATION_MARKER = re.compile(r"\n\n\.\.\. \[OUTPUT TRUNCATED: [0-9,]+ characters omitted\] \.\.\.\n\n")


def without_repeats(value: Any) -> Any:
    """Returns the value without the structured content and the text blocks that its text already gives."""
    if not isinstance(value, dict):
        return value
    text = value.get("result", value.get("error"))
    if isinstance(text, dict):  # a program has returned a tool's result
        return {**value, "result": without_repeats(text)} if "result" in value else value
    if not isinstance(text, str):
        return value
    shown = dict(value)
    # A text that was cut cannot be compared, and has used up the model's room already.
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
    """Whether the text is the payload: as it is, as JSON, or with a block for each item of a list."""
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
    """Returns the JSON values that the text consists of, or None if it holds anything else."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    with suppress(ValueError, RecursionError):
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            document, position = decoder.raw_decode(text, position)
            documents.append(document)
        return documents
    return None
