import pytest

from hermes_tasks.masking.masker import Masker

LINE, LAST, MASK = "Xq7Lm2Zp+Rt4/9aB" * 4, "Zq7w==", "[redacted-secret:private_key]"
BEGIN, END = "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----"
KEYS = {
    "whole": [BEGIN, LINE, LINE, LAST, END],
    "head": [BEGIN, LINE, LINE],
    "all but the end": [BEGIN, LINE, LAST],
    "tail": [LINE, LINE, LAST, END],
    "encrypted": [BEGIN, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0A1B", LINE, LINE],
    "openpgp": [BEGIN.replace("KEY", "KEY BLOCK"), LINE, LAST, "=aB3d", END.replace("KEY", "KEY BLOCK")],
}
AROUND = ["{}", "    {}\r", "    12\t{}", "-{}", "# {}", '  b"{}\\n",', f"/{'folder/' * 9}key.pem-7-{{}}"]
mask = Masker({})


def expected(text):
    return text.replace(LINE, MASK).replace(LAST, MASK).replace("=aB3d", MASK)


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_masked_by_either_end_whatever_is_around_its_lines(key, around):
    text = "".join(f"{it}\n" for it in ["before", *map(around.format, KEYS[key]), "after"])
    assert mask(text) == mask(mask(text)) == expected(text)
    if key != "tail":
        take = mask.stream()
        assert "".join([*(take(it, False) for it in text), take("", True)]) == expected(text)


@pytest.mark.parametrize(
    "text", [f"{LAST}\n{END}", f"{BEGIN}\nProc-Type: 4,ENCRYPTED\n\n{LINE}", BEGIN + LINE + END]
)
def test_a_last_line_alone_a_line_after_headers_and_a_key_without_breaks(text):
    assert mask(text) == expected(text)


def test_a_key_in_a_json_string_has_one_mask():
    assert mask("\\n".join(KEYS["whole"])) == f"{BEGIN}\\n{MASK}\\n{END}"
    assert mask("\\n".join(KEYS["tail"])) == f"{MASK}\\n{END}"


@pytest.mark.parametrize(
    "text",
    [
        f"{END}\n{LINE}\n",
        f"{LINE}\n-----END CERTIFICATE-----\n{BEGIN}",
        f"{LINE}\n{BEGIN}\nMIIEvQ==\n{END}",
        f"{BEGIN}\n{'X' * 64}\n{END}",
        f"...\nREDACTED\n{END}",
        f'START = "{BEGIN}"\nSTOP = "{END}"\nDIGEST = "{LINE}"\n',
    ],
)
def test_other_text_near_a_marker_is_left_alone(text):
    assert mask(text) == text


def test_output_that_only_names_a_marker_is_not_held_back():
    text = f"no {BEGIN} in the file\nretrying\n{LINE}\n"
    assert mask.stream()(text, False) == text
