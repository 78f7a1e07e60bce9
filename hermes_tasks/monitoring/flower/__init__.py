"""Flower, fed from the calls' records."""

import secrets
from importlib.util import find_spec

MISSING = "Flower is not installed. Install this package with its extra 'flower'."


def is_installed() -> bool:
    return find_spec("flower") is not None


def generate_login() -> str:
    return f"admin:{secrets.token_hex(16)}"
