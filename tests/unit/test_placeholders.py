import base64
import json
import random
import string

import pytest

from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.masking.masker import Masker

mask = Masker({})
PLACEHOLDERS = r"""
PASSWORD password Password pass passwd pwd secret token mypassword mysecretpassword password123 changeme
change-me your_password yourStrongPassword YOUR_TOKEN_HERE DB_PASSWORD SAS_KEY example-password redis_password
test foobar xxxx XXXXXXXX ***** ... …… REDACTED __PASSWORD__ [password] [YOUR-PASSWORD] (password) password]
<password> <your-password> %3Cpassword%3E &lt;password&gt; $phrase $DB_PASS $S3_PHRASE \$PHRASE $env:PHRASE
$this->phrase ${PHRASE} ${PHRASE:-postgres} $${PHRASE} ${{secrets.PHRASE}} ${var.phrase} $(PHRASE) ((phrase))
${encodeURIComponent(phrase)} #{phrase} #{config[:phrase]} {phrase} {} {0} {{phrase}} {{.Values.phrase}}
{quote(self.phrase)} {phrase!s} %s %(phrase)s %{phrase} %PHRASE% \(phrase) :phrase app-${STAGE} `+phrase+`
<%=phrase%> @PHRASE@ #{@phrase} !PHRASE! %1$s %[2]s {$phrase} ${env:PHRASE} [[phrase]]
""".split()  # noqa: SIM905
NOT_SECRETS = """
postgresql://postgres:postgres@localhost/app
amqp://guest:guest@rabbit:5672//
mysql://shop_2:shop_2@db/shop
oracle://scott:tiger@localhost
docker://python:3.12@sha256:0a1b2c3d4e5f60718293a4b5c6d7e8f9
docker://node:22-bookworm-slim@sha256:0a1b2c3d4e5f60718293a4b5c6d7e8f9
maven://org.example:library@1.2.3
http://localhost:8080,someone@example.org
redis://[[username]:[password]@]host[:port]
git://[<user>[:<phrase>]@]<host>
https://([^:]+):([^:]+)@host
(redis|amqp)://\\w+:(.+)@
postgres://app:{{ vault.phrase }}@db
"postgres://app:" + phrase + "@db"
sk-learn-clustering-lesson-2
sk-SK-translation-notes-2024
sk-ml-k8s-deployment-v2-20240131
sk-your-api-key-goes-HERE-123
sk-proj-XXXXXXXXXXXXXXXXXXXXXXXX
sk-1234567890abcdefghijklmnop
ghs_pictogram_codes_by_category
ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx
ghp_YourPersonalAccessTokenHere
github_pat_expiration_warning_days
glpat-your-personal-access-token
xoxb-your-bot-token
xapp-settings-daemon
sk_test_your_secret_key_here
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
AKIAIOSFODNN7EXAMPLE
ASIAPACIFICREGIONALOFFICE
""".strip().split("\n")
PASSWORDS = r"""
Vq83kzTn4w hunter2 swordfish Summer2024! correct-horse-battery SuperSecret123 s3cr3tPassw0rd password8Xk2q
%40Vq83kzTn4w $q83kzTn4w *Vq83kzTn4w Vq{83}kzTn4w <q83kzTn4w Vq83[kzTn4w Vq83@kzTn4w 80412973 KXQWPLZMRT
QX7K_9ZP2_LM4T ${STAGE}Vq83kzTn4w
""".split()  # noqa: SIM905


def jwt(claims):
    parts = [json.dumps(it).encode() for it in ({"alg": "HS256"}, claims)]
    return b".".join(base64.urlsafe_b64encode(it).rstrip(b"=") for it in [*parts, bytes(range(32))]).decode()


def in_pieces(text):
    take = mask.stream()
    return "".join([*(take(it, False) for it in text), take("", True)])


@pytest.mark.parametrize(
    "text", [*(f"postgres://app:{it}@db/app" for it in PLACEHOLDERS), *NOT_SECRETS, jwt({"some": "payload"})]
)
def test_what_only_looks_like_a_secret_is_left_alone(text):
    assert mask(text) == in_pieces(text) == text


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("url", ["mysql://shop:{}@10.0.0.5/shop", "smtp://me@example.org:{}@mail:25"])
def test_a_real_password_is_masked_whole(url, password):
    text = url.format(password)
    assert mask(text) == in_pieces(text) == url.format("[redacted-secret:password]")


def test_random_tokens_are_not_taken_for_names():
    rng, letters = random.Random(1), string.ascii_letters
    kinds = [("glpat-", letters + string.digits + "-_", 20), ("hf_", letters, 34), ("sk-", "0123abcdef", 32)]
    tokens = [start + "".join(rng.choices(chars, k=size)) for start, chars, size in kinds * 2000]
    assert [it for it in [*tokens, jwt({"role": "admin"})] if mask(it) == it] == []


def test_a_variable_that_holds_a_dummy_is_a_secret_only_if_it_is_listed(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("LISTED", "changeme")
    profile = {"terminal": {"env_passthrough": "DB_PASSWORD"}, "security": {"secret_variables": "LISTED"}}
    assert load_worker_config({"profiles": {"default": profile}}).served["default"].secrets == {
        "changeme": "LISTED"
    }
