import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.secrets import collect_secrets
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.masking.masker import Masker, contains_mask

BODY = "Ab1" * 14
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\nZq==\n-----END RSA PRIVATE KEY-----\n"
TOKENS = [
    *(prefix + BODY for prefix in ("sk-", "sk-ant-api03-", "ghp_", "github_pat_", "glpat-", "xoxb-", "hf_")),
    "AKIA" + "AB12" * 4,
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"postgres://me:{BODY}@db/x",
    KEY,
    KEY.replace("\n", "\\n"),
]
PLAIN = ["task-" + BODY, "sk-learn-is-a-long-package-name", "https://host:8080/a@b", "db://me:${PASSWORD}@h"]
mask = Masker({'hunter"2 hunter': "PASS", "first line\nsecond line": "TWO", "short": "TINY"})


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_a_well_known_token_is_masked_and_lines_are_kept(token):
    masked = mask(f"a={token} b")
    assert contains_mask(masked)
    assert not any(part in masked for part in ("Ab1", "AB12", "Zq=="))
    assert (masked[:2], masked[-2:], masked.count("\n")) == ("a=", " b", token.count("\n"))


@pytest.mark.parametrize("text", [*PLAIN, "short"])
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


@pytest.mark.parametrize("text", ['hunter"2 hunter', r"hunter\"2 hunter", "hunter%222%20hunter"])
def test_a_configured_secret_is_masked_however_it_is_quoted(text):
    assert mask(f"x{text}y") == "x[redacted-secret:PASS]y"


@given(
    st.lists(st.sampled_from([*TOKENS, *PLAIN, 'hunter"2 hunter', "hunter", "second line"]), max_size=5),
    st.integers(1, 60),
)
def test_a_secret_is_masked_wherever_a_stream_is_split(words, size):
    text, take = " ".join(words), mask.stream()
    pieces = [take(text[start : start + size], False) for start in range(0, len(text), size)]
    streamed = "".join([*pieces, take("", True)])
    assert all(streamed.count(it) == mask(text).count(it) for it in ("Ab1", "B12", "Zq", "hunter", "second"))
    assert all(streamed.count(it) == text.count(it) for it in PLAIN)
    assert streamed.count("[redacted") == mask(text).count("[redacted")


def test_a_secret_is_found_wherever_it_lies_in_a_long_text():
    for start in range(65_536 - 30, 65_536 + 5):
        for secret in ("first line\nsecond line", TOKENS[0]):
            assert contains_mask(mask(f"{'é' * (start - 1)} {secret} \ud800"))


def test_only_what_may_start_a_secret_is_held_back():
    take = mask.stream()
    assert [take(it, False) for it in ("x", " Password:", " hunt", "ing")] == [
        "x",
        " Password:",
        " ",
        "hunting",
    ]


def test_a_profiles_secrets_are_known_by_their_names_or_listed(monkeypatch):
    names = ("BANK_TOKEN", "UNUSED_TOKEN", "MAX_TOKENS", "DSN", "DB_PASSWORD", "HOST_SECRET")
    for name in names:
        monkeypatch.setenv(name, f"value of {name}")
    monkeypatch.setenv("SSH_KEY", "/a/path")
    terminal = {"env_passthrough": "BANK_TOKEN, MAX_TOKENS, SSH_KEY", "sudo_password": "typed in"}
    profile = {
        "terminal": {**terminal, "ssh_host": "${HOST_SECRET}"},
        "security": {"secret_variables": "DSN"},
    }
    secrets = load_worker_config({"profiles": {"default": profile}}).served["default"].secrets
    assert sorted(secrets.values()) == ["BANK_TOKEN", "DSN", "HOST_SECRET", "sudo_password"]


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("AWS_SECRET_ACCESS_KEY", "/Jalr3XUtnFEMI/K7MDENG/bPxRfiCYq8Zk2LmN0", True),
        ("MYSQL_PWD", "tr0ub4dor-and-3", True),
        ("SIGNING_KEY", "/Users/Shared/Library/Keychains/release", False),
        ("OLDPWD", "somewhere-else", False),
    ],
)
def test_a_variables_value_is_told_from_a_path(name, value, is_secret):
    assert (value in collect_secrets(Profile(), {name: value}, [name])) == is_secret


def test_values_that_start_alike_are_told_apart():
    mask = Masker({f"{BODY}-one": "ONE", f"{BODY}-two": "TWO"})
    assert mask(f"{BODY}-two {BODY}-one {BODY}") == f"[redacted-secret:TWO] [redacted-secret:ONE] {BODY}"


def test_what_a_program_was_shown_is_remembered_up_to_a_total_length():
    mask, passwords = Masker({}), [f"{number}{BODY * 10}" for number in range(1000, 1400)]
    for password in passwords:
        mask.for_program()(f"db://me:{password}@host")
    masked = [it for it in passwords if mask(it) != it]
    assert masked == passwords[: 128 * 1024 // len(passwords[0])]
