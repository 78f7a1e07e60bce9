"""Pickles messages between the worker and a child.

Each `Payload` in a message is streamed ahead of the pickle, so the worker never holds one in memory.
"""

import copyreg
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from hermes_tasks.common.payload import CHUNK_BYTES, Payload


class PickledMessage(NamedTuple):
    """A pickle, and the payloads that it refers to by index."""

    payloads: list[Payload]
    parts: list[bytes]
    """The pieces of the pickle. Large `bytes` objects appear here without being copied."""

    def chunks(self) -> Iterator[bytes]:
        yield pickle.dumps([it.size for it in self.payloads])
        for payload in self.payloads:
            yield from payload.chunks()
        yield from self.parts


class _Parts(list[bytes]):
    """A file-like list that collects what the pickler writes."""

    write = list.append


def encode(value: object) -> PickledMessage:
    payloads: list[Payload] = []

    def reduce_payload(payload: Payload) -> Any:
        payloads.append(payload)
        return _payload_placeholder, (len(payloads) - 1,)

    parts = _Parts()
    pickler = pickle.Pickler(parts, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, Payload: reduce_payload}
    pickler.dump(value)
    return PickledMessage(payloads, parts)


def decode(source: BinaryIO, chunk_bytes: int = CHUNK_BYTES) -> Any:
    payloads = [Payload(_read_chunks(source, size, chunk_bytes)) for size in pickle.load(source)]
    return _Unpickler(source, payloads).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: BinaryIO, payloads: list[Payload]) -> None:
        super().__init__(source)
        self._payloads = payloads

    def find_class(self, module: str, name: str) -> Any:
        is_payload = (module, name) == (__name__, _payload_placeholder.__name__)
        return self._payloads.__getitem__ if is_payload else super().find_class(module, name)


def _payload_placeholder(index: int) -> Payload:
    raise AssertionError("This function is only a name in a pickle. `decode` substitutes the payload.")


def _read_chunks(source: BinaryIO, size: int, chunk_bytes: int) -> Iterator[bytes]:
    while size:
        if not (chunk := source.read(min(size, chunk_bytes))):
            raise EOFError
        size -= len(chunk)
        yield chunk
