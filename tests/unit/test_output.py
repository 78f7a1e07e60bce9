import base64

from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.environments.output import LiveOutput, plain_text
from hermes_tasks.model.cancellation import Cancellation
from hermes_tasks.model.masking import NO_MASK

pieces = st.sampled_from(
    [b"a", b"\n", "語😀".encode(), b"\xff", b"\x1b[1;31m", b"\x1b]0;t\x07", b"\x1b]8;;u\x1b\\", b"\x1b(B"]
)


@given(st.lists(pieces).map(b"".join), st.integers(1, 9))
def test_live_output_is_the_same_text_wherever_it_is_split(data, size):
    texts = []
    live = LiveOutput(lambda _, facts: texts.append(facts["text"]), NO_MASK, Cancellation())
    for start in range(0, len(data), size):
        live.hear(
            {
                "kind": "output",
                "stream": "stdout",
                "data": base64.b64encode(data[start : start + size]).decode(),
            }
        )
    live.finish()
    assert "".join(texts) == plain_text(data, NO_MASK)
    assert "\x1b" not in plain_text(data, NO_MASK)
