"""Masks secrets in whole texts and in streams, and restores them when an edit quotes a mask."""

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
# The brackets and the tag are optional, so that an escaped or miscopied mask is also recognised.
_MASK = re.compile(rf"\[?{_MARK}(?P<name>\w++)(?P<tag>:[0-9a-f]++)?\]?")
_LINE = re.compile(r"\S[^\r\n]*")
_KNOWN_BY_CONTEXT = ("password", "private_key")
_update_lock = threading.Lock()
# The Aho-Corasick automaton cannot be pickled, so a child process rebuilds the index from its secrets.
copyreg.pickle(SecretIndex, lambda it: (partial(SecretIndex, has_shapes=it.has_shapes), (it.secrets,)))


class LearnedSecrets(NamedTuple):
    """What a masker's copy has learned in a child process, for the parent's masker to `absorb`."""

    secrets: dict[str, str]
    literal_masks: set[str]


class StreamState(NamedTuple):
    """The tail of a stream that is being masked.

    The first `sent` characters of `text` have already been emitted, and are kept only as context. The rest is
    held back, because it may be the start of a secret.
    """

    text: str = ""
    sent: int = 0


class UnknownMaskError(ValueError):
    """A text quotes a mask that matches no known secret. The exception's argument is that mask."""


def contains_mask(value: object) -> bool:
    """Return whether a string, or any string in a JSON value, contains something in the form of a mask."""
    return any(_find_mask_lookalikes(value))


class Masker:
    """Replaces secrets in text with masks. Call an instance with the text.

    It finds the values that it was given, and well-known formats such as API keys. A session's masker (see
    `for_session`) adds a tag to each mask, so that two secrets with the same name get different masks.
    """

    def __init__(self, secrets: Mapping[str, str], *, shapes: bool = True) -> None:
        """`secrets` maps each value to its name. With `shapes`, well-known formats are masked too."""
        self._index = SecretIndex(secrets, has_shapes=shapes)
        self._key = b""
        self._find_more: Callable[[str], Iterable[Span]] | None = None
        self._unindexed: dict[str, str] = {}
        """Remembered secrets that are indexed at the next use. Copies share the dict, so never mutate it."""
        self._remembered: dict[str, str] = {}
        """The secrets that were found in what a program has read, oldest first. Never mutate it either."""
        self._remembered_chars = 0
        self._literal_masks: set[str] = set()
        """Strings that look like masks, but that a program has read literally from its environment."""

    def __call__(self, text: str) -> str:
        """Return `text` with its secrets masked. Line breaks are kept, so line numbers stay correct."""
        spans = self._find_secrets(text)
        return self._replace_spans(text, spans, 0, len(text)) if spans else text

    def output(self, text: str) -> str:
        """Mask a command's output, including lines of a private key that appear without BEGIN or END."""
        spans = self._find_secrets(text, is_output=True)
        return self._replace_spans(text, spans, 0, len(text)) if spans else text

    def for_session(self, secret: str) -> "Masker":
        """Return a copy whose masks have tags.

        A tag is a hash keyed by the session's secret, so a model cannot use it to check a guess.
        """
        masker = copy.copy(self)
        masker._key = hashlib.blake2s(secret.encode(), person=b"masks").digest()
        masker._literal_masks = set()
        return masker

    def also_masking(self, find: Callable[[str], Iterable[Span]]) -> "Masker":
        """Return a copy that also masks the spans that `find` yields."""
        masker = copy.copy(self)
        masker._find_more = find
        return masker

    def for_program(self) -> "Masker":
        """Return a masker that leaves text unchanged, but makes this one `remember` the secrets in it."""
        return _PassThroughMasker(self)

    def add(self, secrets: Mapping[str, str]) -> None:
        """Mask these values too from now on, even in streams that have begun. Copies are not affected."""
        if not secrets.keys() <= self._index.secrets.keys():
            with _update_lock:
                self._index = extend_index(self._index, tuple(secrets.items()))

    def learned(self) -> LearnedSecrets:
        return LearnedSecrets(self._unindexed | self._index.secrets, self._literal_masks)

    def remembered(self) -> LearnedSecrets:
        """Return what was learned from a program's reads. It has no configured secret."""
        return LearnedSecrets(self._remembered, self._literal_masks)

    def absorb(self, learned: LearnedSecrets) -> None:
        """Add what a copy of this masker has learned in a child process."""
        self._add_bounded(learned.secrets)
        self._literal_masks.update(
            islice(
                learned.literal_masks - self._literal_masks, max(0, MAX_REMEMBERED - len(self._literal_masks))
            )
        )

    def remember(self, text: str, *, is_output: bool = False) -> None:
        """Remember the secrets in a text that a program receives unmasked.

        Some secrets are recognised only by their context, and the program may print them without it: a
        password without its URL, or a key's lines with line numbers.
        """
        if spans := self._find_indexed(text, is_output=is_output):
            self._add_bounded(
                {text[start:end]: name for start, end, name in spans if name in _KNOWN_BY_CONTEXT}
            )
        if _MARK in text:
            room = max(0, MAX_REMEMBERED - len(self._literal_masks))
            self._literal_masks.update(
                list({it[0] for it in _find_mask_lookalikes(text) if len(it[0]) < 200})[:room]
            )

    def unmask(self, text: str, original: str) -> str:
        """Replace each mask in `text` with the secret that it stands for in `original`.

        Raise `UnknownMaskError` if a mask matches no secret or several, unless `original` or something that
        the program has read contains that mask literally.
        """
        if not (quoted := {it[0]: it["name"] for it in _find_mask_lookalikes(text) if self._is_mask(it)}):
            return text
        secrets: dict[str, set[str]] = {}
        for start, end, name in self._find_secrets(original):
            for line in _LINE.findall(original, start, end):
                secrets.setdefault(self._mask(name, line), set()).add(line)
        literal_masks = self._literal_masks | {it[0] for it in _find_mask_lookalikes(original)}
        for mask in quoted:
            is_resolved = len(secrets[mask]) == 1 if mask in secrets else mask in literal_masks
            if not is_resolved:
                raise UnknownMaskError(mask)
        values = {mask: secrets[mask].pop() for mask in quoted if mask in secrets}
        # The edit may move a secret out of the context that identifies it. The diff must still mask it.
        self.add({value: quoted[mask] for mask, value in values.items() if quoted[mask] in _KNOWN_BY_CONTEXT})
        return _MASK.sub(lambda it: values.get(it[0], it[0]), text)

    def contains_secret_mask(self, value: object) -> bool:
        """Return whether a string, or any string in a JSON value, has a mask that may stand for a secret."""
        return any(
            self._is_mask(it) and it[0] not in self._literal_masks for it in _find_mask_lookalikes(value)
        )

    def contains_known_secret(self, text: str) -> bool:
        """Return whether `text` contains a configured or remembered value. Formats are not checked."""
        self._index_remembered()
        return self._index.has_known_value(text)

    def stream(self) -> Callable[[str, bool], str]:
        """Return a function that masks a stream. It takes each chunk and whether that chunk is the last.

        Text that may be the start of a secret is held back until the rest arrives. An incomplete token
        prefix, such as `gh`, is not secret, so it is emitted and kept as context.
        """
        held = StreamState()

        def take(piece: str, is_last: bool) -> str:
            nonlocal held
            masked, held = self.mask_chunk(held, piece, is_last=is_last)
            return masked

        return take

    def mask_chunk(self, held: StreamState, piece: str, *, is_last: bool) -> tuple[str, StreamState]:
        """Mask one chunk of a stream. Return the text to emit, and the state for the next chunk."""
        text, start = held.text + piece, held.sent
        spans = self._find_secrets(text, is_output=True)
        end = len(text) if is_last else max(start, self._safe_length(text, spans))
        held = StreamState(text[max(0, end - _CONTEXT_CHARS) :], min(end, _CONTEXT_CHARS))
        masked = self._replace_spans(text, spans, start, end) if end > start else ""
        return masked, held

    def _add_bounded(self, found: Mapping[str, str]) -> None:
        """Add secrets like `add`, but only up to a limit, because a model controls their number and size."""
        with _update_lock:
            known, kept = self._index.secrets, dict(self._unindexed)
            for value, name in found.items():
                chars = self._remembered_chars + len(value)
                has_room = len(known) + len(kept) < MAX_REMEMBERED and chars <= MAX_REMEMBERED_CHARS
                if has_room and value not in known and value not in kept:
                    kept[value], self._remembered_chars = name, chars
            if len(kept) > len(self._unindexed):
                self._unindexed, self._remembered = kept, self._remembered | kept

    def _index_remembered(self) -> None:
        if self._unindexed:
            with _update_lock:
                if self._unindexed:
                    secrets = self._unindexed | self._index.secrets
                    self._index = SecretIndex(secrets, has_shapes=self._index.has_shapes)
                    self._unindexed = {}

    def _safe_length(self, text: str, spans: list[Span]) -> int:
        """Return the offset up to which `text` can be emitted without splitting a secret."""
        earliest = max(0, len(text) - MAX_HELD_BACK_CHARS)
        end = self._index.start_of_unfinished(text, earliest)
        if self._index.has_shapes:
            end = min(end, key_fragments.start_of_unfinished(text))
        for span_start, span_end, _ in reversed(spans):
            if earliest <= span_start < end < span_end:
                end = span_start
        return end

    def _find_secrets(self, text: str, *, is_output: bool = False) -> list[Span]:
        """Return the spans of the secrets in `text`, in order, with overlapping spans merged."""
        self._index_remembered()
        return self._find_indexed(text, is_output=is_output)

    def _find_indexed(self, text: str, *, is_output: bool = False) -> list[Span]:
        lines = key_fragments.find_fragment_lines(text) if is_output and self._index.has_shapes else ()
        fragments = [(start, end, "private_key") for start, end in lines]
        if not (self._find_more or self._index.has_cue(text)):
            return fragments
        # Blank out existing masks. Text is often masked twice, and a secret such as "password" would
        # otherwise be found inside a mask.
        if _MARK in text:
            text = _MASK.sub(lambda it: '"' * len(it[0]) if self._is_mask(it) else it[0], text)
        more = self._find_more(text) if self._find_more else ()
        return _merge_spans([*self._index.find(text), *more, *fragments])

    def _is_mask(self, found: re.Match[str]) -> bool:
        """Return whether a match is a real mask, unlike `[redacted-secret:NAME]` in a manual."""
        return bool(found["tag"]) or found["name"] in self._index.names

    def _replace_spans(self, text: str, spans: list[Span], start: int, end: int) -> str:
        """Return `text[start:end]`, with each line of each span replaced by its mask."""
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
    """Masks nothing. A profile gets it when `security.redact_secrets` is off."""

    def add(self, secrets: Mapping[str, str]) -> None:
        pass

    def remember(self, text: str, *, is_output: bool = False) -> None:
        pass

    def _add_bounded(self, found: Mapping[str, str]) -> None:
        pass

    def _find_secrets(self, text: str, *, is_output: bool = False) -> list[Span]:
        return []

    def _is_mask(self, found: re.Match[str]) -> bool:
        return False


NO_MASK: Masker = _NullMasker({}, shapes=False)


class _PassThroughMasker(_NullMasker):
    """Leaves text unchanged, and tells the call's real masker which secrets the text contained."""

    def __init__(self, masker: Masker) -> None:
        vars(self).update(vars(NO_MASK))
        self._masker = masker

    def __call__(self, text: str) -> str:
        self._masker.remember(text)
        return text

    def output(self, text: str) -> str:
        self._masker.remember(text, is_output=True)
        return text

    def add(self, secrets: Mapping[str, str]) -> None:
        self._masker.add(secrets)

    def unmask(self, text: str, original: str) -> str:
        return self._masker.unmask(text, original)

    def learned(self) -> LearnedSecrets:
        return self._masker.learned()

    def absorb(self, learned: LearnedSecrets) -> None:
        self._masker.absorb(learned)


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
