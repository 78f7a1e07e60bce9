"""Parses what `--store` names: a folder, or `s3://bucket/prefix`."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from hermes_tasks.config.state import MountedFolder
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.snapshots.deadlines import DeadlineRunner
from hermes_tasks.snapshots.errors import StoreUnavailableError

S3_SCHEME = "s3://"
RESOLVE_TIMEOUT = 3
_BUCKET_AND_PREFIX = re.compile(r"[A-Za-z0-9][\w.-]{1,254}(/[\w=+-][\w.=+-]*)*", re.ASCII)
SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
)
_SECRET_FILE_VARIABLES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")


def parse_location(given: str | os.PathLike[str]) -> str:
    """Return a location in its normal form, or raise `ConfigError`. This does not touch the store."""
    text = os.fspath(given)
    if not re.match(r"[A-Za-z][\w+.-]*:/", text):
        if "\0" in text or not text.strip():
            raise ConfigError("--store must be a folder or s3://bucket/prefix.")
        return os.path.abspath(os.path.expanduser(text))
    # No message quotes the value, which may hold a key.
    if not text.lower().startswith(S3_SCHEME):
        raise ConfigError(
            "--store must be a folder or s3://bucket/prefix. For a service other than Amazon's, "
            "put its URL in AWS_ENDPOINT_URL. A network share must be mounted first."
        )
    path = text[len(S3_SCHEME) :].rstrip("/")
    if not _BUCKET_AND_PREFIX.fullmatch(path):
        raise ConfigError(
            "--store must have the form s3://bucket/prefix, with only letters, digits and '._-=+' in each "
            "part. Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a host in AWS_ENDPOINT_URL."
        )
    if find_spec("obstore") is None:
        raise ConfigError("A store in S3 needs the extra 's3': pip install 'hermes-tasks[s3]'.")
    return S3_SCHEME + path


def resolve_location(location: str) -> str:
    """Resolve a folder's symlinks, unless its mount hangs. A session might be able to replace one of them."""
    if not is_s3(location):
        with suppress(StoreUnavailableError):
            return DeadlineRunner().run(lambda: os.path.realpath(location), RESOLVE_TIMEOUT)
    return location


def choose_namespace(address: BrokerAddress, *, embedded: bool) -> str:
    """Return the namespace of a broker's sessions in a shared store.

    It depends on no state folder, so that another machine finds the sessions. Other workers can join the
    broker of `up`, so that counts as a fleet's. A private broker's sessions are kept apart from a fleet's.
    """
    return f"{address.namespace}-embedded" if embedded and address.socket_path else address.namespace


def is_s3(location: str) -> bool:
    return location.startswith(S3_SCHEME)


def get_secrets(location: str) -> dict[str, str]:
    """Return a store's credentials, as a map from value to name."""
    names = SECRET_VARIABLES if is_s3(location) else ()
    return {os.environ[name]: name for name in names if os.environ.get(name)}


def get_private_paths(location: str) -> tuple[Path, ...]:
    """Return what sessions must not read: a store's resolved folder, or the files with its credentials."""
    if not is_s3(location):
        return (MountedFolder(location),)
    return tuple(Path(os.environ[name]).absolute() for name in _SECRET_FILE_VARIABLES if os.environ.get(name))
