import random
import string

import pytest

from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.secrets import collect_secrets

HEX = "9f86d081884c7d659a2feaa0c55ad015"


def is_secret(name, value):
    return value in collect_secrets(Profile(), {name: value}, [name])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GITHUB_TOKEN_WORK", HEX),
        ("GITHUB_TOKEN_WORK", "s3cr3t-work-value"),
        ("GITHUB_TOKEN_WORK", "work-token-value-123456"),
        ("token_for_ci", "Zq8xVb2LmT4w"),
        ("API_KEY_PROD_EU", "123e4567-e89b-12d3-a456-426614174000"),
        ("OPENAI_API_KEYS", f"{HEX},{HEX[::-1]}"),
        ("API_KEY2", "plain-words"),
        ("CLIENT_SECRET_OLD", "aB3/x9+Qk2LmZ0p="),
        ("DB_PASSWORD_STAGING", "sunshine"),
        ("PGPASSWORD_REPLICA", "correct horse"),
        ("SESSION_COOKIE", f"sid={HEX}"),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/services/T01/B02/Zq8xVb2LmT4wZq8xVb2LmT4w"),
        ("SENTRY_DSN", f"https://{HEX}@errors.example/42"),
    ],
)
def test_a_secret_is_known_whatever_follows_the_word_in_its_name(name, value):
    assert is_secret(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_TOKENS", "10000000"),
        ("MAX_TOKENS_PER_DAY", "10000000"),
        ("TOKEN_ISSUER", "accounts.example.com"),
        ("TOKEN_ENCODING", "cl100k_base"),
        ("TOKENIZERS_PARALLELISM", "disabled"),
        ("AUTH_PROVIDER", "keycloak"),
        ("AUTH_URL", "https://x7k2m9q4w8e1r5t3y6.example/oauth2/authorize"),
        ("KEY_PREFIX", "myapp-cache"),
        ("KMS_KEY_ID", "123e4567-e89b-12d3-a456-426614174000"),
        ("SSH_KEY_PUBLIC", HEX),
        ("SSH_AUTH_SOCK", "/tmp/ssh-Zq8xVb2LmT4w/agent.1"),
        ("API_TOKEN_FILE", "secrets/x9k2.txt"),
        ("ACCESS_TOKEN_TTL", "86400000"),
        ("ACCESS_TOKEN_HEADER", "Authorization"),
        ("PASSWORD_HASHER", "argon2id"),
        ("DB_PASSWORD_MIN_LENGTH", "twelve"),
        ("KEYBOARD_LAYOUT", "x9k2-zq8x"),
    ],
)
def test_a_setting_about_a_secret_is_not_one(name, value):
    assert not is_secret(name, value)


@pytest.mark.parametrize(
    "alphabet", [string.hexdigits[:16], string.ascii_letters + string.digits, string.digits]
)
def test_random_tokens_are_known_under_a_name_that_could_be_a_settings(alphabet):
    generator = random.Random(1)
    values = ["".join(generator.choices(alphabet, k=generator.randint(16, 64))) for _ in range(500)]
    assert [it for it in values if not is_secret("TOKEN_WORK", it)] == []
