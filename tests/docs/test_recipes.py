"""No page, example or deployment file shows a broker without a password, or a secret in a command line."""

import re

import pytest

from support.machine import ROOT
from support.pages import PAGES

FOLDERS = ("broker_config", "deploy", "examples", "workers")
SUFFIXES = (".conf", ".py", ".service", ".yaml", ".md", ".sh")
FILES = [
    *PAGES,
    *(it for name in FOLDERS for it in sorted((ROOT / name).rglob("*")) if it.suffix in SUFFIXES),
]
MISTAKES = {
    "a URL without a password": r"\b(?:redis|valkey)s?(?:\+\w+)?://(?![^@/\n]*:[^@\n]+@|[`…])",
    "a server without users": r"(?:redis|valkey)-server +(?:--|\S+\.conf)(?!.*(?:--aclfile|--sentinel))",
    "a secret as an option": r"(?:--broker|--basic.auth|--requirepass|redis-cli.* -a)[ =][^-`\s]",
}


def mistakes_in(text):
    found = [
        (name, line) for line in text.splitlines() for name, it in MISTAKES.items() if re.search(it, line)
    ]
    starts_a_server = re.search(r"(?:redis|valkey)-server +\S+\.conf", text)
    if starts_a_server and "umask 077" not in text:
        found.append(("a server without a umask", ""))
    return found


@pytest.mark.parametrize(
    "line",
    [
        'Client("redis://broker:6379/0")',
        "redis://worker@host/0",
        "redis-server --port 6379 &",
        "redis-server redis.conf --aclfile users.acl",
        "hermes-tasks worker --broker $URL",
    ],
)
def test_a_mistake_is_noticed(line):
    assert len(mistakes_in(line)) == 1


def test_no_recipe_has_one():
    assert [(file.name, it) for file in FILES for it in mistakes_in(file.read_text())] == []
