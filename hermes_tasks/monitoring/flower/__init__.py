"""Runs Flower, Celery's web monitor, with its tasks taken from the calls' records in Redis.

These modules rely on private parts of Flower, which `tests/dependencies/test_flower.py` checks.
"""

import secrets
from importlib.util import find_spec

MISSING = "Flower is not installed. Install this package with its extra 'flower'."


def is_installed() -> bool:
    return find_spec("flower") is not None


def generate_login() -> str:
    return f"admin:{secrets.token_hex(16)}"
