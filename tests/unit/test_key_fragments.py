"""Lines from the middle of a private key, in output that has neither its BEGIN nor its END line."""

import base64
import hashlib
import random
import textwrap

import pytest

from hermes_tasks.masking.masker import NO_MASK, Masker

MASK = "[redacted-secret:private_key]"
AROUND = ["{}", "    {}\r", "    12\t{}", "-{}", "+{}", '  "{}\\n",', "keys/a.pem-7-{}", "7:    {}"]
mask = Masker({})


def body(width, lines):
    return textwrap.wrap(base64.b64encode(random.Random(width).randbytes(width * lines)).decode(), width)[
        :lines
    ]


def streamed(text, size):
    take = mask.stream()
    return "".join([*(take(text[it : it + size], False) for it in range(0, len(text), size)), take("", True)])


def text_of(lines, around="{}"):
    return "".join(f"{it}\n" for it in ["before", *map(around.format, lines), "after"])


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("width", [64, 70])
@pytest.mark.parametrize("last", [[], ["Zq7w/A=="]])
def test_adjacent_lines_are_masked(width, last, around):
    lines = body(width, 5) + last
    text, expected = text_of(lines, around), text_of([MASK] * len(lines), around)
    assert mask.output(text) == mask.output(expected) == streamed(text, 1000) == expected
    assert mask(text) == NO_MASK.output(text) == text


@pytest.mark.parametrize(
    ("width", "around"), [(70, "{}"), (64, "./key.pem:{}"), (64, "key:12:{}"), (64, "3:{}")]
)
def test_a_single_line_is_masked_if_it_has_opensshs_width_or_is_a_grep_row(width, around):
    assert mask.output(text_of(body(width, 1), around)) == text_of([MASK], around)


@pytest.mark.parametrize("size", [1, 7, 65, 100])
def test_a_slow_tail_shows_no_line_after_its_first(size):
    lines = [*body(64, 20), "Zq7w/A==", "-----END PRIVATE KEY-----"]
    assert streamed(text_of(lines), size).split("\n")[2:-2] == [MASK] * 20 + lines[-1:]


@pytest.mark.parametrize(
    "lines",
    [
        body(64, 1),
        body(76, 5),
        body(64, 300),
        ["-----BEGIN CERTIFICATE-----", *body(64, 20)],
        [*body(64, 20), "Zq7w/A==", "-----END CERTIFICATE-----"],
        ["-----BEGIN PGP SIGNATURE-----", "Version: 2", "", *body(64, 5)],
        [hashlib.sha256(it).hexdigest() for it in (b"a", b"b")],
        [f'"sha384-{it}"' for it in body(64, 2)],
        [f"app.digest: {it}" for it in body(64, 2)],
        ["ACGTacgt" * 8] * 3,
        ["src/main/java/org/Example2/services/Billing/InvoiceReaderFactory"] * 2,
    ],
)
def test_other_output_is_left_alone(lines):
    text = text_of(lines)
    assert mask.output(text) == mask.stream()(text, False) == text


def test_what_a_program_was_given_is_masked_when_it_returns_one_line():
    outgoing, lines = Masker({}), body(64, 3)
    assert outgoing.for_program().output(text_of(lines)) == text_of(lines)
    assert outgoing(f"found {lines[1]}") == f"found {MASK}"
