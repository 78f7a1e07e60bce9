"""Describes a call for the person who is asked to approve it, and for the audit log.

Arguments are quoted line by line and their control characters are escaped, so that nothing in them can pass
for the worker's own text.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import cut_middle, escape_unprintable, shorten
from hermes_tasks.config.terminal import Terminal
from hermes_tasks.masking.masker import Masker
from hermes_tasks.masking.secret_assignments import make_approval_finder
from hermes_tasks.model.arguments import has_more_values
from hermes_tasks.policy.calls import ToolCall, as_json

MAX_VALUE_CHARS = 20_000
MAX_SUMMARY_CHARS = 300
MAX_SHOWN_CHARS = 500_000
"""The limit for all the arguments together."""
MAX_SHOWN_NAMES = 1000
MAX_SHOWN_VALUES = 10_000
_MAX_NAME_CHARS = 200
_SUMMARY_KEYS = ("command", "code", "pattern", "path", "patch", "data", "action", "query", "urls", "name")
_ENDS_IN_DIGEST = re.compile(r":[0-9a-f]{32}$")


def describe_location(terminal: Terminal, cwd: str) -> str:
    backend = f"ssh ({terminal.ssh_host})" if terminal.backend == "ssh" else terminal.backend
    return f"{backend}, in {shorten(cwd, 500)}" if cwd else backend


def render_call(
    call: ToolCall,
    defaults: Mapping[str, Any],
    reasons: list[str],
    where: str,
    masker: Masker,
    rules: Sequence[str],
    max_chars: int,
) -> Payload:
    """Return the `arguments` and `text` of an approval request or a proposal as JSON, masked and truncated.

    `rules` are those that the answer could grant. `max_chars` limits each string in `arguments`.
    """
    mask = cache(masker.also_masking(make_approval_finder(call.arguments)))
    lines = [f"{call.tool} on {where}, for the session '{call.session}' of the profile '{call.profile}'"]
    lines += [f"Why: {reason}" for reason in reasons]
    if rules:
        lines.append(_grant_line(call, rules))
    lines = list(map(mask, lines))
    named = list(islice(call.arguments.items(), MAX_SHOWN_NAMES))
    texts = [mask(it if isinstance(it, str) else json.dumps(it, ensure_ascii=False)) for _, it in named]
    share, as_text = _fair_share(MAX_SHOWN_CHARS, list(map(len, texts))), {}
    for (given, value), text in zip(named, texts, strict=True):
        name = cut_middle(mask(given), _MAX_NAME_CHARS)
        as_text[name] = cut_middle(text, min(share, max_chars))
        if given not in defaults or value != defaults[given]:
            lines += [
                f"{json.dumps(name) if not name.isidentifier() else name}:",
                *(f"  | {it}" for it in cut_middle(text, min(share, MAX_VALUE_CHARS)).split("\n")),
            ]
    if len(call.arguments) > MAX_SHOWN_NAMES:
        lines.append(f"It has {len(call.arguments) - MAX_SHOWN_NAMES:,} more arguments, which are not shown.")
    arguments = as_text
    if not has_more_values(call.arguments, MAX_SHOWN_VALUES):
        structured = _mask_strings(call.arguments, mask, max_chars)
        if len(json.dumps(structured, ensure_ascii=False)) <= 2 * MAX_SHOWN_CHARS:
            arguments = structured
    return as_json({"arguments": arguments, "text": "\n".join(map(escape_unprintable, lines))})


def _fair_share(total_chars: int, lengths: list[int]) -> int:
    """Return the length to cut texts to so that together they fit. Short texts leave more for the others."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := total_chars // (len(lengths) - done)):
            return share
        total_chars -= length
    return max(lengths, default=0)


def _mask_strings(value: Any, mask: Callable[[str], str], max_chars: int) -> Any:
    if isinstance(value, str):
        return cut_middle(mask(value), max_chars)
    if isinstance(value, dict):
        return {
            _mask_strings(key, mask, max_chars): _mask_strings(item, mask, max_chars)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_mask_strings(item, mask, max_chars) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _grant_line(call: ToolCall, rules: Sequence[str]) -> str:
    covered = "; ".join(dict.fromkeys(map(_describe_grant, rules)))
    return (
        f"Answering 'always' also allows, in every session of the profile '{call.profile}': {covered}. "
        "'session' allows the same in this session and its children."
    )


def _describe_grant(rule: str) -> str:
    """Say which later calls a grant for this rule would allow."""
    kind, _, name = rule.partition(":")
    if _ENDS_IN_DIGEST.search(rule):
        what = "this tool with these exact arguments" if kind in ("hook", "tool") else "this exact text"
        return f"{what}, in any directory"
    if kind == "tool":
        return f"every use of {name}, whatever its arguments"
    whose = {"rule": "the operator's rule", "tirith": "tirith's rule"}.get(kind, "the rule")
    return f"everything that {whose} '{name or kind}' catches, whatever it acts on"


def is_shown_whole(call: ToolCall) -> bool:
    """Return whether the approval text has everything: no argument is truncated, and there is no input."""
    has_input = call.tool == "terminal" and "stdin_bytes" in call.arguments
    return not has_input and all(len(str(value)) <= MAX_VALUE_CHARS for value in call.arguments.values())


def summarise(arguments: object, mask: Masker, *, is_built_in: bool) -> str:
    """Return a short, masked summary of a call's main argument, for receipts and the audit log."""
    given = arguments if isinstance(arguments, dict) else {}
    if given and not is_built_in:
        given = {"data": json.dumps(arguments, ensure_ascii=False)}
    text = next((str(given[key]) for key in _SUMMARY_KEYS if given.get(key)), "")
    return shorten(mask(text[: 50 * MAX_SUMMARY_CHARS]), MAX_SUMMARY_CHARS)
