import base64
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments import output
from hermes_tasks.environments.inbox import Inbox
from hermes_tasks.environments.output import LiveOutputEmitter, plain_text
from hermes_tasks.masking.masker import NO_MASK

pieces = st.sampled_from(
    [b"a", b"\n", "語😀".encode(), b"\xff", b"\x1b[1;31m", b"\x1b]0;t\x07", b"\x1b]8;;u\x1b\\", b"\x1b(B"]
)


@given(st.lists(pieces).map(b"".join), st.integers(1, 9))
def test_live_output_is_the_same_text_wherever_it_is_split(data, size):
    texts = []
    live = LiveOutputEmitter(lambda _, facts: texts.append(facts["text"]), NO_MASK, CancelScope())
    for start in range(0, len(data), size):
        live.on_message(
            {
                "kind": "output",
                "stream": "stdout",
                "data": base64.b64encode(data[start : start + size]).decode(),
            }
        )
    live.finish()
    assert "".join(texts) == plain_text(data, NO_MASK)
    assert "\x1b" not in plain_text(data, NO_MASK)


@pytest.mark.parametrize(
    ("slow_seconds", "expected"),
    [(math.inf, ["a" * 66_000, "a" * 14_000, "b", "cd"]), (-1, ["a" * 66_000, "a" * 14_000 + "cd", "b"])],
    ids=["in-order", "by-stream-when-slow"],
)
def test_unread_chunks_are_merged_and_none_is_lost_with_the_guest(monkeypatch, slow_seconds, expected):
    monkeypatch.setattr(output, "_SLOW_FLUSH_SECONDS", slow_seconds)
    events, channel = [], SimpleNamespace(inbox=Inbox())
    sent = [("stdout", b"a" * 2000)] * 40 + [("stderr", b"b"), ("stdout", b"c"), ("stdout", b"d")]
    channel.inbox.ready.put(None)  # as when the connection has ended
    with LiveOutputEmitter(lambda _, facts: events.append(facts), NO_MASK, CancelScope()) as live:
        for stream, data in sent:
            live.on_message(
                {"kind": "output", "stream": stream, "data": base64.b64encode(data).decode()}, channel
            )
    assert events == [{"text": it, "stream": "stderr" if it == "b" else "stdout"} for it in expected]
