"""A bucket in Amazon S3, or in another service with its API. This module needs the extra `s3`."""

import os
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.snapshots.bucket import (
    MIN_BYTES_PER_SECOND,
    Bucket,
    ObjectInfo,
    check_key,
    check_prefix,
    get_timeout,
)
from hermes_tasks.snapshots.deadlines import DeadlineRunner
from hermes_tasks.snapshots.errors import (
    BadLocationError,
    MissingObjectError,
    SnapshotStoreError,
    StoreFullError,
    StoreUnavailableError,
)
from hermes_tasks.snapshots.location import S3_SCHEME, SECRET_VARIABLES

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult
    from obstore.store import ClientConfig

MAX_OBJECT_BYTES = 32 << 20
"""The size for which obstore's own timeout allows. It only has to end requests that we have abandoned."""
MAX_RETRIES = 4
LISTING_PAGE = 1000
_ERROR_CODE = re.compile(r"<Code>([A-Za-z.]{1,64})</Code>")
_STATUS = re.compile(r"status code: (\d{3})")
_FULL = re.compile(r"Quota|StorageFull|InsufficientStorage")

T = TypeVar("T")


class S3Bucket(Bucket):
    """Keeps objects below `s3://bucket/prefix`. The `AWS_*` variables give the keys and the endpoint."""

    def __init__(self, location: str) -> None:
        self._name, _, self._prefix = location.removeprefix(S3_SCHEME).partition("/")
        self._runner = DeadlineRunner()

    @cached_property
    def _client(self) -> S3Store:
        return self._make_client({"read_timeout": timedelta(seconds=TIMINGS.store_timeout)})

    @cached_property
    def _upload_client(self) -> S3Store:
        """The client for large objects. A read timeout would also count the time spent sending one."""
        return self._make_client({})

    def _make_client(self, options: "ClientConfig") -> S3Store:
        _check_variables()
        options["allow_http"] = get_endpoint().startswith("http://")
        options["connect_timeout"] = timedelta(seconds=TIMINGS.store_timeout / 3)
        options["timeout"] = timedelta(seconds=get_timeout(MAX_OBJECT_BYTES))
        try:
            if ca_file := os.environ.get("AWS_CA_BUNDLE"):
                options["root_certificate"] = Path(ca_file).read_bytes()
            return S3Store(
                self._name,
                prefix=self._prefix or None,
                config={"disable_bulk_delete": True},  # not every service has it
                client_options=options,
                retry_config={
                    "max_retries": MAX_RETRIES,
                    "retry_timeout": timedelta(seconds=TIMINGS.store_timeout),
                },
            )
        except (BaseError, OSError, ValueError):
            raise BadLocationError("The store's AWS_* variables are not valid") from None

    def create(self, key: str, data: bytes) -> bool:
        def put() -> bool:
            client = self._upload_client if len(data) > MIN_BYTES_PER_SECOND else self._client
            try:
                client.put(check_key(key), data, mode="create", use_multipart=False)
            except AlreadyExistsError as error:
                if _get_status(error) == "409":  # another request for the key is under way, and may fail
                    raise
                return False
            return True

        return self._run(put, key, len(data))

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        def get() -> "GetResult | None":
            options: GetOptions = {}
            if length:
                options["range"] = (start, start + length)
            elif start:
                options["range"] = {"offset": start}
            try:
                return self._client.get(key, options=options)
            except BaseError as error:
                if _get_status(error) == "416":  # the range starts after the object's end
                    return None
                raise

        reply = self._run(get, check_key(key))
        if reply is None or length == 0:
            return b""
        return bytes(self._run(reply.bytes, key, reply.range[1] - reply.range[0]))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        pages = self._client.list(check_prefix(prefix) or None, chunk_size=LISTING_PAGE)
        while page := self._run(partial(next, pages, None)):
            for it in page:
                yield ObjectInfo(it["path"], it["size"], it["last_modified"].timestamp())

    def list_folders(self, prefix: str) -> Iterator[str]:
        listing = self._run(partial(self._client.list_with_delimiter, check_prefix(prefix) or None))
        return (path.rpartition("/")[2] for path in listing["common_prefixes"])

    def delete(self, key: str) -> None:
        self._run(partial(self._client.delete, check_key(key)), key)

    def _run(self, request: Callable[[], T], key: str = "", size: int = 0) -> T:
        try:
            return self._runner.run(request, get_timeout(size))
        except (BaseError, OSError) as error:
            failure = _translate(error, key)
        # This is outside the handler so that no traceback has obstore's message. That quotes the service's
        # reply, which can repeat the request's key id and token.
        raise failure


def get_endpoint() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")


def _check_variables() -> None:
    """Refuse the values on which obstore would panic, such as a key that ends with a line break."""
    for name in (*SECRET_VARIABLES, "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise BadLocationError(
                f"The variable {name} has a space or another character that it cannot have"
            )
    if not re.fullmatch(
        r"(https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/[\w./-]*)?)?", get_endpoint(), re.ASCII
    ):
        raise BadLocationError(
            "The variable AWS_ENDPOINT_URL must have the form https://host or http://host:port"
        )


def _get_status(error: Exception) -> str:
    match = _STATUS.search(str(error))
    return match[1] if match else ""


def _translate(error: Exception, key: str) -> SnapshotStoreError:
    """Return our own error for one of obstore's. It quotes only the reply's status and error code."""
    text, status = str(error), _get_status(error)
    code = match[1] if (match := _ERROR_CODE.search(text)) else status
    if code == "NoSuchBucket":
        return BadLocationError("The store's bucket does not exist")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(key)
    if _FULL.search(code) or status == "507":
        return StoreFullError()
    if status in ("401", "403"):
        return BadLocationError(f"The store refuses this worker's keys or their rights ({code})")
    if status == "301" or "incorrectly configured region" in text:
        return BadLocationError("The store's bucket is not in the region that AWS_REGION names")
    if status:
        return StoreUnavailableError(f"The store answered with an error ({code})")
    if "InvalidCertificate" in text:
        return StoreUnavailableError("The store's certificate is not trusted")
    if not os.environ.get("AWS_ACCESS_KEY_ID"):
        return StoreUnavailableError("The store cannot be reached, or the worker has no keys for it")
    return StoreUnavailableError("The store cannot be reached")
