"""Packing results for Redis, and merging the live output that waits to be sent there."""

import json
import random

from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.execution.outbox import MAX_WAITING_EVENTS, Outbox
from hermes_tasks.store.packing import pack_result, unpack_result

NOISE = random.Random(1).randbytes(4500).hex()
PARTS = [
    "\n1|",
    "\n2|",
    "\n3|",
    "\n03|",
    "\\n4|",
    "\n",
    "\\",
    '"',
    "\x01",
    "\x02",
    "1:2",
    "語😀",
    NOISE,
    NOISE[:700],
]
texts = st.lists(st.sampled_from(PARTS), max_size=12)


@given(texts, texts, texts, st.booleans())
def test_a_result_and_its_output_come_back_as_they_were(stdout, stderr, own, repeats):
    result = json.dumps({"output": "".join(own + stdout if repeats else own)}, ensure_ascii=False).encode()
    packed = pack_result([result[:5], result[5:]], {"stdout": stdout, "stderr": stderr})
    assert unpack_result(packed) == (result, {"stdout": "".join(stdout), "stderr": "".join(stderr)})


def test_a_large_result_is_packed_from_its_chunks():
    chunks = [b'"', *[NOISE.encode()] * 200, b'"']
    assert unpack_result(pack_result(chunks, {"stderr": ["a"]})) == (
        b"".join(chunks),
        {"stdout": "", "stderr": "a"},
    )


def test_waiting_output_is_merged_but_never_into_what_may_have_been_sent():
    outbox = Outbox()
    for text in "ab":
        outbox.add_event("output", {"stream": "stdout", "text": text})
    outbox.batch()
    for stream, text in [("stdout", "c"), ("stdout", "d"), ("stderr", "e"), ("stdout", "f")]:
        outbox.add_event("output", {"stream": stream, "text": text})
    assert [(it.text, it.start) for it in outbox.batch()] == [("ab", 0), ("cd", 2), ("e", 0), ("f", 4)]


def test_events_that_cannot_be_merged_wait_in_bounded_numbers():
    outbox = Outbox()
    taken = [outbox.add_event("progress", {"message": "x"}) for _ in range(2 * MAX_WAITING_EVENTS)]
    assert sum(taken) == len(outbox.remainder().reports) == MAX_WAITING_EVENTS
