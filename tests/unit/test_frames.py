from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.protocol import frames

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udcff")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
# The padding makes a message slightly shorter or longer than a whole number of frames.
sizes = st.sampled_from([0, frames.MAX_FRAME_BYTES, 2 * frames.MAX_FRAME_BYTES]).flatmap(
    lambda edge: st.integers(max(0, edge - 40), edge + 5)
)
messages = st.builds(lambda value, size: {"v": value, "p": "x" * size}, values, sizes)


@given(st.dictionaries(st.integers(0, 2**32 - 1), st.lists(messages, max_size=2), max_size=3), st.randoms())
def test_messages_survive_any_interleaving_and_any_splitting(sent, random):
    pending = [[frame for it in own for frame in frames.encode(channel, it)] for channel, own in sent.items()]
    stream = b""
    while pending := list(filter(None, pending)):
        stream += random.choice(pending).pop(0)
    decoder, received = frames.MessageDecoder(), {channel: [] for channel in sent}
    cuts = sorted(random.randint(0, len(stream)) for _ in range(8))
    for start, stop in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        for channel, payload in decoder.feed(stream[start:stop]):
            received[channel].append(frames.parse(payload))
    assert received == sent


@given(st.binary(max_size=40), st.integers(0, 30), st.binary(max_size=4))
def test_garbage_gives_objects_or_a_frame_error_and_nothing_else(tail, place, damage):
    good = b"".join(frames.encode(1, {"kind": "done"}))
    with suppress(frames.FrameError):
        for _, payload in frames.MessageDecoder().feed(
            good[:place] + damage + good[place + len(damage) :] + tail
        ):
            assert isinstance(frames.parse(payload), dict)


@pytest.mark.parametrize("header", [(frames.MAX_FRAME_BYTES + 1, 1, 0), (1, 1, 1), (1, 1, 3), (2**20, 1, 2)])
def test_an_impossible_header_is_refused_before_its_payload(header):
    with pytest.raises(frames.FrameError):
        frames.MessageDecoder().feed(frames.HEADER.pack(*header))


def test_unfinished_messages_are_bounded_across_channels():
    decoder = frames.MessageDecoder(limit=2 * frames.MAX_FRAME_BYTES)
    starts = [
        frames.HEADER.pack(frames.MAX_FRAME_BYTES, channel, 1) + bytes(frames.MAX_FRAME_BYTES)
        for channel in range(3)
    ]
    assert decoder.feed(starts[0] + starts[1]) == []
    with pytest.raises(frames.FrameError):
        decoder.feed(starts[2])


def test_a_recycled_payload_is_reused_and_wholly_overwritten():
    def receive(payload):
        reader, frame = frames.FrameReader(), frames.encode_packets(1, payload)
        ((_, received, _),) = [*reader.feed(frame[:100]), *reader.feed(frame[100:])]
        return received

    size = 2 * frames.MAX_FRAME_BYTES
    frames.recycle(first := receive(b"a" * size))
    second = receive(b"b" * size)
    assert (second is first, second) == (True, b"b" * size)
    frames.recycle(second)
    assert receive(b"c" * (size - 1)) == b"c" * (size - 1)
