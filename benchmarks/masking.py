"""Counts the text files of a folder that masking alters, and the planted secrets that it finds in them.

    python benchmarks/masking.py FOLDER [--list]

The secrets are random, in the forms that their issuers use. Each is planted between two lines of a file.
"""

import argparse
import base64
import json
import random
import string
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from hermes_tasks.masking.masker import Masker

ALNUM = string.ascii_letters + string.digits
URL_SAFE = ALNUM + "-_"
HEX = "0123456789abcdef"
PLACES = ["{}", 'value = "{}"', "VALUE={}", "- {} # rotated", '{{"value": "{}"}}']
rng = random.Random(0)


def draw(alphabet, count):
    return "".join(rng.choices(alphabet, k=count))


def jwt():
    parts = [{"alg": "HS256", "typ": "JWT"}, {"sub": draw(HEX, 8), "exp": rng.randrange(2**31)}]
    encoded = [base64.urlsafe_b64encode(json.dumps(it).encode()).decode().rstrip("=") for it in parts]
    return ".".join(encoded) + ".", draw(URL_SAFE, 43), ""


def url(password):
    return "postgres://shop:", password, "@db.internal/shop"


# Each gives the text before the secret, the secret, and the text after it.
KINDS = {
    "OpenAI": lambda: ("sk-proj-", draw(URL_SAFE, 156), ""),
    "Anthropic": lambda: ("sk-ant-api03-", draw(URL_SAFE, 95), ""),
    "hexadecimal key": lambda: ("sk-", draw(HEX, 32), ""),
    "GitHub": lambda: ("ghp_", draw(ALNUM, 36), ""),
    "GitLab": lambda: ("glpat-", draw(URL_SAFE, 20), ""),
    "Slack": lambda: (f"xoxb-{draw(string.digits, 12)}-{draw(string.digits, 13)}-", draw(ALNUM, 24), ""),
    "AWS": lambda: ("AKIA", draw(string.ascii_uppercase + "234567", 16), ""),
    "Google": lambda: ("AIzaSy", draw(URL_SAFE, 33), ""),
    "Stripe": lambda: ("sk_live_", draw(ALNUM, 24), ""),
    "Hugging Face": lambda: ("hf_", draw(string.ascii_letters, 34), ""),
    "JWT": jwt,
    "private key": lambda: ("-----BEGIN PRIVATE KEY-----\n", draw(ALNUM + "+/", 64), "\n-----END"),
    "password": lambda: url(draw(ALNUM, rng.randint(8, 24))),
    "password in lower case": lambda: url(draw(string.ascii_lowercase, rng.randint(8, 16))),
    "password with signs": lambda: url(draw(ALNUM + "!$%&*+-=^_~", rng.randint(10, 24))),
    "encoded password": lambda: url(quote(draw(ALNUM + string.punctuation, rng.randint(10, 24)), "")),
}


def text_files(folder):
    for path in sorted(it for it in folder.rglob("*") if it.is_file()):
        try:
            text = path.read_text("utf-8")
        except UnicodeError:
            continue
        if text and "\0" not in text:
            yield path, text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="name each file that is altered")
    options, mask = parser.parse_args(), Masker({})
    files, altered, missed = 0, 0, Counter()
    for path, text in text_files(options.folder):
        files += 1
        if mask(text) != text:
            altered += 1
            if options.list:
                print(path)
        lines = text[:2000].split("\n")
        for kind, make in KINDS.items():
            (before, secret, after), at = make(), rng.randrange(len(lines))
            planted = [*lines[:at], rng.choice(PLACES).format(before + secret + after), *lines[at:]]
            missed[kind] += secret in mask("\n".join(planted))
    total = files * len(KINDS)
    print(f"{altered:,} of {files:,} text files are altered.")
    print(f"{total - missed.total():,} of {total:,} planted secrets are masked.")
    for kind, count in (+missed).items():
        print(f"  missed: {count:,} of the kind '{kind}'")


if __name__ == "__main__":
    main()
