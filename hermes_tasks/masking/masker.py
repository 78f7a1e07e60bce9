"""Masking secrets in text, whole or as it arrives in pieces, and putting them back."""

import copy
import copyreg
import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from hermes_tasks.masking import key_fragments
from hermes_tasks.masking.secret_index import SecretIndex, Span, as_bytes, extend_index

MAX_HELD_BACK_CHARS = 16_384
MAX_REMEMBERED = 1000
MAX_REMEMBERED_CHARS = 128 * 1024
_CONTEXT_CHARS = 256
_MARK = "redacted-secret:"
# Loose about the brackets and the tag, so that a mask which was escaped or miscopied is noticed too.
_MASK = re.compile(rf"\[?{_MARK}(?P<name>\w++)(?P<tag>:[0-9a-f]++)?\]?")
_LINE = re.compile(r"\S[^\r\n]*")
_KNOWN_BY_CONTEXT = ("password", "private_key")
_update_lock = threading.Lock()
# So that a masker can go to a child process, which builds the automaton again.
copyreg.pickle(SecretIndex, lambda it: (partial(SecretIndex, has_shapes=it.has_shapes), (it.secrets,)))


class LearnedSecrets(NamedTuple):
    """What a masker knows, for a child process's copy to hand back."""

    secrets: dict[str, str]
    plain: set[str]


class StreamState(NamedTuple):
    """The end of a stream so far. Its first `sent` characters have gone out, and are only context."""

    text: str = ""
    sent: int = 0


class UnknownMaskError(ValueError):
    """A text quotes a mask whose secret is not at hand. The argument is that mask."""


def contains_mask(value: object) -> bool:
    """Whether a text, or any text in a JSON value, has anything in the form of a mask."""
    return any(_find_mask_lookalikes(value))


class Masker:
    """Replaces secrets with masks. With a key, each mask has a tag that tells it from other secrets'."""

    def __init__(self, secrets: Mapping[str, str], *, shapes: bool = True) -> None:
        """`secrets` maps each value to its name."""
        self._index = SecretIndex(secrets, has_shapes=shapes)
        self._key = b""
        self._find_more: Callable[[str], Iterable[Span]] | None = None
        self._unindexed: dict[str, str] = {}
        """Remembered secrets, which wait until there is text to mask. Copies share it, so it is replaced."""
        self._remembered_chars = 0
        self._plain: set[str] = set()
        """Text in the form of a mask that a program has read from its environment."""

    def __call__(self, text: str) -> str:
        """Keeps the lines as they are, so that their numbers stay right."""
        spans = self._secrets_in(text)
        return self._masked(text, spans, 0, len(text)) if spans else text

    def output(self, text: str) -> str:
        """Masks a command's output, which may show a part of a private key with neither of its ends."""
        spans = self._secrets_in(text, is_output=True)
        return self._masked(text, spans, 0, len(text)) if spans else text

    def for_session(self, secret: str) -> "Masker":
        """Returns a copy whose tags are keyed by a session's secret, so that no guess can be checked."""
        masker = copy.copy(self)
        masker._key = hashlib.blake2s(secret.encode(), person=b"masks").digest()
        masker._plain = set()
        return masker

    def also_masking(self, find: Callable[[str], Iterable[Span]]) -> "Masker":
        """Returns a copy that also masks what `find` yields."""
        masker = copy.copy(self)
        masker._find_more = find
        return masker

    def for_program(self) -> "Masker":
        """Returns a masker that changes no text, and has this one remember the secrets in it."""
        return _PassThroughMasker(self)

    def add(self, secrets: Mapping[str, str]) -> None:
        """Masks these values too from now on, even in streams that have begun. Copies are not affected."""
        if not secrets.keys() <= self._index.secrets.keys():
            with _update_lock:
                self._index = extend_index(self._index, tuple(secrets.items()))

    def learned(self) -> LearnedSecrets:
        return LearnedSecrets(self._unindexed | self._index.secrets, self._plain)

    def absorb(self, learned: LearnedSecrets) -> None:
        """Takes over what a copy of this masker has learned in a child process."""
        self._keep(learned.secrets)
        self._plain.update(islice(learned.plain - self._plain, max(0, MAX_REMEMBERED - len(self._plain))))

    def remember(self, text: str, *, is_output: bool = False) -> None:
        """Takes note of a text that a program gets unmasked.

        The program may print a password without its URL, or a key's lines with their numbers.
        """
        if spans := self._indexed_secrets_in(text, is_output=is_output):
            self._keep({text[start:end]: name for start, end, name in spans if name in _KNOWN_BY_CONTEXT})
        if _MARK in text:
            room = max(0, MAX_REMEMBERED - len(self._plain))
            self._plain.update(list({it[0] for it in _find_mask_lookalikes(text) if len(it[0]) < 200})[:room])

    def unmask(self, text: str, original: str) -> str:
        """Replaces each mask in `text` with the secret that it stands for in `original`.

        Raises `UnknownMaskError` for any other mask, unless `original` holds it as plain text.
        """
        if not (quoted := {it[0]: it["name"] for it in _find_mask_lookalikes(text) if self._is_mask(it)}):
            return text
        secrets: dict[str, set[str]] = {}
        for start, end, name in self._secrets_in(original):
            for line in _LINE.findall(original, start, end):
                secrets.setdefault(self._mask(name, line), set()).add(line)
        plain = self._plain | {it[0] for it in _find_mask_lookalikes(original)}
        for mask in quoted:
            if len(secrets[mask]) > 1 if mask in secrets else mask not in plain:
                raise UnknownMaskError(mask)
        values = {mask: secrets[mask].pop() for mask in quoted if mask in secrets}
        # The edit may move one out of the context that it is recognised by, and its diff would then show it.
        self.add({value: quoted[mask] for mask, value in values.items() if quoted[mask] in _KNOWN_BY_CONTEXT})
        return _MASK.sub(lambda it: values.get(it[0], it[0]), text)

    def contains_secret_mask(self, value: object) -> bool:
        """Whether a text, or any text in a JSON value, has a mask that may stand for a secret."""
        return any(self._is_mask(it) and it[0] not in self._plain for it in _find_mask_lookalikes(value))

    def contains_known_secret(self, text: str) -> bool:
        """Whether a configured secret is in it."""
        self._index_remembered()
        return self._index.has_known_value(text)

    def stream(self) -> Callable[[str, bool], str]:
        """Takes each piece of output and whether it is the last.

        What may be the start of a secret waits for its rest. A token's prefix is no secret, so it does not
        wait, and is only remembered.
        """
        held = StreamState()

        def take(piece: str, is_last: bool) -> str:
            nonlocal held
            masked, held = self.mask_chunk(held, piece, is_last=is_last)
            return masked

        return take

    def mask_chunk(self, held: StreamState, piece: str, *, is_last: bool) -> tuple[str, StreamState]:
        """Takes one step of `stream`, and returns its text and what the next step needs."""
        text, start = held.text + piece, held.sent
        spans = self._secrets_in(text, is_output=True)
        end = len(text) if is_last else max(start, self._settled(text, spans))
        held = StreamState(text[max(0, end - _CONTEXT_CHARS) :], min(end, _CONTEXT_CHARS))
        return self._masked(text, spans, start, end) if end > start else "", held

    def _keep(self, found: Mapping[str, str]) -> None:
        """Like `add`, for secrets whose number and length a model controls."""
        with _update_lock:
            known, kept = self._index.secrets, dict(self._unindexed)
            for value, name in found.items():
                chars = self._remembered_chars + len(value)
                has_room = len(known) + len(kept) < MAX_REMEMBERED and chars <= MAX_REMEMBERED_CHARS
                if has_room and value not in known and value not in kept:
                    kept[value], self._remembered_chars = name, chars
            self._unindexed = kept

    def _index_remembered(self) -> None:
        if self._unindexed:
            with _update_lock:
                if self._unindexed:
                    secrets = self._unindexed | self._index.secrets
                    self._index = SecretIndex(secrets, has_shapes=self._index.has_shapes)
                    self._unindexed = {}

    def _settled(self, text: str, spans: list[Span]) -> int:
        earliest = max(0, len(text) - MAX_HELD_BACK_CHARS)
        end = self._index.start_of_unfinished(text, earliest)
        if self._index.has_shapes:
            end = min(end, key_fragments.start_of_unfinished(text))
        for span_start, span_end, _ in reversed(spans):
            if earliest <= span_start < end < span_end:
                end = span_start
        return end

    def _secrets_in(self, text: str, *, is_output: bool = False) -> list[Span]:
        """Returns them in order, with those that overlap joined."""
        self._index_remembered()
        return self._indexed_secrets_in(text, is_output=is_output)

    def _indexed_secrets_in(self, text: str, *, is_output: bool = False) -> list[Span]:
        lines = key_fragments.find_fragment_lines(text) if is_output and self._index.has_shapes else ()
        fragments = [(start, end, "private_key") for start, end in lines]
        if not (self._find_more or self._index.has_cue(text)):
            return fragments
        # Text is often masked twice, and a secret such as "password" is also part of a mask.
        if _MARK in text:
            text = _MASK.sub(lambda it: '"' * len(it[0]) if self._is_mask(it) else it[0], text)
        more = self._find_more(text) if self._find_more else ()
        return _merge_spans([*self._index.find(text), *more, *fragments])

    def _is_mask(self, found: re.Match[str]) -> bool:
        """Says no to text that only looks like one, such as `[redacted-secret:NAME]` in a manual."""
        return bool(found["tag"]) or found["name"] in self._index.names

    def _masked(self, text: str, spans: list[Span], start: int, end: int) -> str:
        pieces: list[str] = []
        done = start
        for span_start, span_end, name in spans:
            for line in _LINE.finditer(text, span_start, span_end):
                if line.start() < end and line.end() > done:
                    pieces += [text[done : line.start()], self._mask(name, line[0])]
                    done = line.end()
        return "".join([*pieces, text[done:end]])

    def _mask(self, name: str, value: str) -> str:
        if not self._key:
            return f"[{_MARK}{name}]"
        tag = hashlib.blake2s(as_bytes(value), digest_size=4, key=self._key).hexdigest()
        return f"[{_MARK}{name}:{tag}]"


class _NullMasker(Masker):
    def add(self, secrets: Mapping[str, str]) -> None:
        pass

    def remember(self, text: str, *, is_output: bool = False) -> None:
        pass

    def _keep(self, found: Mapping[str, str]) -> None:
        pass

    def _secrets_in(self, text: str, *, is_output: bool = False) -> list[Span]:
        return []

    def _is_mask(self, found: re.Match[str]) -> bool:
        return False


NO_MASK: Masker = _NullMasker({}, shapes=False)


class _PassThroughMasker(_NullMasker):
    def __init__(self, outgoing: Masker) -> None:
        vars(self).update(vars(NO_MASK))
        self._outgoing = outgoing

    def __call__(self, text: str) -> str:
        self._outgoing.remember(text)
        return text

    def output(self, text: str) -> str:
        self._outgoing.remember(text, is_output=True)
        return text

    def add(self, secrets: Mapping[str, str]) -> None:
        self._outgoing.add(secrets)

    def unmask(self, text: str, original: str) -> str:
        return self._outgoing.unmask(text, original)

    def learned(self) -> LearnedSecrets:
        return self._outgoing.learned()

    def absorb(self, learned: LearnedSecrets) -> None:
        self._outgoing.absorb(learned)


def _find_mask_lookalikes(value: object) -> Iterator[re.Match[str]]:
    if isinstance(value, str) and _MARK in value:
        yield from _MASK.finditer(value)
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _find_mask_lookalikes(item)


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end, name in sorted(spans, key=lambda it: (it[0], -it[1])):
        if not joined or start >= joined[-1][1]:
            joined.append((start, end, name))
        elif end > joined[-1][1]:
            joined[-1] = (joined[-1][0], end, joined[-1][2])
    return joined
