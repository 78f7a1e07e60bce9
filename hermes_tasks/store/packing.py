"""Compressing what is stored. The first byte of packed data says how it was packed."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

STREAMS = ("stdout", "stderr")
_PLAIN, _ZLIB = b"=", b"Z"
_SMALLEST_COMPRESSED = 256
_LARGEST_WHOLE = 512 * 1024
_BLOCK_BYTES = 512
_MAX_SEARCHES = 128
# JSON holds no control characters, so these two marks need no escaping.
_REFERENCE = re.compile(rb"\x01(\d+):(\d+)\x01")
_NEXT_NUMBER = b"\x02"
_LINE_NUMBER = re.compile(rb"\\n([1-9]\d{0,8})\||\x02")


def pack(data: bytes) -> bytes:
    return _PLAIN + data if len(data) < _SMALLEST_COMPRESSED else _ZLIB + zlib.compress(data)


def unpack(packed: bytes) -> bytes:
    method, data = packed[:1], memoryview(packed)[1:]
    return zlib.decompress(data) if method == _ZLIB else bytes(data)


def pack_result(result: Iterable[bytes], output: Mapping[str, Sequence[str]]) -> bytes:
    """Packs a result's JSON with each stream's live output. What the result repeats of that is kept once.

    A large result is compressed chunk by chunk, so that only its packed form is ever in memory.
    """
    chunks = chain(*(_json_line(output.get(name, ())) for name in STREAMS), result)
    start = bytearray()
    for chunk in chunks:
        if len(start) + len(chunk) > _LARGEST_WHOLE:
            compressor = zlib.compressobj(1)
            rest = map(compressor.compress, chain([bytes(start), chunk], chunks))
            return b"".join([_ZLIB, *rest, compressor.flush()])
        start += chunk
    live, _, own = bytes(start).rpartition(b"\n")
    return pack(b"".join([live, b"\n", _drop_line_numbers(b"".join(_with_references(own, live)))]))


def unpack_result(packed: bytes) -> tuple[bytes, dict[str, str]]:
    """Returns the result's JSON and each stream's text."""
    live, _, own = unpack(packed).rpartition(b"\n")
    own = _restore_line_numbers(own) if _NEXT_NUMBER in own else own
    result = _REFERENCE.sub(lambda it: live[int(it[1]) : int(it[2])], own)
    return result, dict(zip(STREAMS, map(json.loads, live.split(b"\n")), strict=True))


def _json_line(texts: Iterable[str]) -> Iterator[bytes]:
    """Escapes text as a result's JSON does, so that the two can be compared."""
    yield b'"'
    yield from (json.dumps(text, ensure_ascii=False)[1:-1].encode() for text in texts)
    yield b'"\n'


def _with_references(data: bytes, source: bytes) -> Iterator[bytes]:
    """Replaces the runs of blocks that `source` has too. A compressor's window is too short to see them."""
    position = searches = 0
    while len(source) >= _BLOCK_BYTES and position + _BLOCK_BYTES <= len(data) and searches < _MAX_SEARCHES:
        block = data[position : position + _BLOCK_BYTES]
        position += _BLOCK_BYTES
        searches += 1
        if (start := source.find(block)) < 0:
            yield block
            continue
        end = start + _BLOCK_BYTES
        while (block := data[position : position + _BLOCK_BYTES]) and source.startswith(block, end):
            position, end = position + len(block), end + len(block)
        yield b"\x01%d:%d\x01" % (start, end)
    yield data[position:]


def _drop_line_numbers(data: bytes) -> bytes:
    """The numbers that `read_file` puts before its lines would be a fifth of its compressed result."""
    last = 0

    def replace(found: re.Match[bytes]) -> bytes:
        nonlocal last
        expected, last = last + 1, int(found[1])
        return _NEXT_NUMBER if last == expected else found[0]

    return _LINE_NUMBER.sub(replace, data)


def _restore_line_numbers(data: bytes) -> bytes:
    last = 0

    def replace(found: re.Match[bytes]) -> bytes:
        nonlocal last
        last = int(found[1] or last + 1)
        return b"\\n%d|" % last

    return _LINE_NUMBER.sub(replace, data)
