import re

import pytest

from hermes_tasks.masking.masker import NO_MASK, Masker, UnknownMaskError

BODY = "Xq7Lm2Zp9Rt4" * 4
FILE = (
    "a = mysql://u:Vq83kzTn4w@db/a\r\nb = mysql://u:Zp19xWcc2e@db/b\r\n"
    'c = hunter"2 x\r\nd = hunter%222%20x\r\n'
    f"e = https://ghp_{BODY}@example.org\r\n"
    f"-----BEGIN PRIVATE KEY-----\r\n{BODY}\r\n{BODY[::-1]}\r\nZq==\r\n-----END PRIVATE KEY-----\r\n"
)
PROFILE = Masker({'hunter"2 x': "PASS", "password": "sudo_password"})


def masks_in(text):
    return re.findall(r"\[redacted-secret:[\w:]+\]", text)


def test_each_secret_has_a_mask_of_its_own_that_depends_on_the_session():
    masks = masks_in(PROFILE.for_session("one")(FILE))
    assert len(set(masks)) == len(masks) == 8
    assert masks_in(PROFILE.for_session("one")(FILE)) == masks
    assert not set(masks_in(PROFILE.for_session("two")(FILE))) & set(masks)


def test_masking_twice_changes_nothing_and_unmasking_gives_the_text_back():
    mask = PROFILE.for_session("one")
    assert mask(mask(FILE)) == mask(FILE)
    assert PROFILE.for_session("one").unmask(mask(FILE), FILE) == FILE


@pytest.mark.parametrize(
    "text",
    [
        PROFILE.for_session("one")("x://u:Kk20dJJs8a@h"),
        PROFILE.for_session("two")(FILE),
        "[redacted-secret:PASS]",
    ],
    ids=["another file", "another session", "a log"],
)
def test_a_mask_from_elsewhere_is_refused(text):
    with pytest.raises(UnknownMaskError):
        PROFILE.for_session("one").unmask(text, FILE)
    assert NO_MASK.for_session("one").unmask(text, FILE) == text


def test_text_that_only_looks_like_a_mask_is_kept():
    manual = "It becomes [redacted-secret:PASS:0123abcd]."
    edited = f"{manual} Or [redacted-secret:NAME]."
    assert PROFILE.for_session("one").unmask(edited, manual) == edited


def test_an_added_secret_is_masked_by_that_copy_alone_even_in_a_stream():
    mask = PROFILE.for_session("one")
    take = mask.stream()
    mask.add({"an older value": "PASS"})
    assert take("an older", False) + take(" value", True) == mask("an older value") != "an older value"
    assert PROFILE.for_session("one")("an older value") == "an older value"
