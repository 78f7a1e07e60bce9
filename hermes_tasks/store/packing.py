"""Compresses results and output for Redis. The first byte of packed data says whether it is compressed.

A packed result has three lines: stdout and stderr, each as a JSON string, and then the result's JSON. In a
small result, two more things are replaced before compression: text that repeats the output, by a reference
to it, and line numbers that count up by one, by a mark.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

STREAMS = ("stdout", "stderr")
_PLAIN, _ZLIB = b"=", b"Z"
_MIN_COMPRESSED_BYTES = 256
_MAX_BUFFERED_BYTES = 512 * 1024
_BLOCK_BYTES = 512
_MAX_SEARCHES = 128
# JSON holds no control characters, so these two marks need no escaping.
_REFERENCE = re.compile(rb"\x01(\d+):(\d+)\x01")
_NEXT_NUMBER = b"\x02"
_LINE_NUMBER = re.compile(rb"\\n([1-9]\d{0,8})\||\x02")


def pack(data: bytes) -> bytes:
    return _PLAIN + data if len(data) < _MIN_COMPRESSED_BYTES else _ZLIB + zlib.compress(data)


def unpack(packed: bytes) -> bytes:
    method, data = packed[:1], memoryview(packed)[1:]
    return zlib.decompress(data) if method == _ZLIB else bytes(data)


def pack_result(result: Iterable[bytes], output: Mapping[str, Sequence[str]]) -> bytes:
    """Pack a result's JSON together with the live output of stdout and stderr.

    A large result is compressed chunk by chunk, so that only its packed form is ever in memory.
    """
    chunks = chain(*(_encode_json_line(output.get(name, ())) for name in STREAMS), result)
    buffered = bytearray()
    for chunk in chunks:
        if len(buffered) + len(chunk) > _MAX_BUFFERED_BYTES:
            compressor = zlib.compressobj(1)
            rest = map(compressor.compress, chain([bytes(buffered), chunk], chunks))
            return b"".join([_ZLIB, *rest, compressor.flush()])
        buffered += chunk
    output_lines, _, result_json = bytes(buffered).rpartition(b"\n")
    shortened = _drop_line_numbers(b"".join(_replace_repeats(result_json, output_lines)))
    return pack(b"".join([output_lines, b"\n", shortened]))


def unpack_result(packed: bytes) -> tuple[bytes, dict[str, str]]:
    """Return the result's JSON, and the text of stdout and stderr."""
    output_lines, _, result_json = unpack(packed).rpartition(b"\n")
    if _NEXT_NUMBER in result_json:
        result_json = _restore_line_numbers(result_json)
    result = _REFERENCE.sub(lambda it: output_lines[int(it[1]) : int(it[2])], result_json)
    return result, dict(zip(STREAMS, map(json.loads, output_lines.split(b"\n")), strict=True))


def _encode_json_line(texts: Iterable[str]) -> Iterator[bytes]:
    """Yield texts as one JSON string, escaped as in a result's JSON so that the two can be compared."""
    yield b'"'
    yield from (json.dumps(text, ensure_ascii=False)[1:-1].encode() for text in texts)
    yield b'"\n'


def _replace_repeats(data: bytes, source: bytes) -> Iterator[bytes]:
    """Replace runs of blocks that `source` also has by references. zlib's window is too short for this."""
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
    """Replace each line number that follows the one before by a mark.

    The numbers that `read_file` puts before its lines would otherwise be a fifth of its compressed result.
    """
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
