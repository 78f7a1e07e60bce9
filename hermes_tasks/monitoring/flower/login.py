"""Requires Flower's login on the routes that Flower itself leaves open."""

import hmac
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from flower.views import monitor
from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler, authenticated


def is_authorized(request: HTTPServerRequest, logins: Iterable[str]) -> bool:
    given = request.headers.get("Authorization", "").encode()
    return any(hmac.compare_digest(given, b"Basic " + b64encode(login.encode())) for login in logins)


class Unauthorized(RequestHandler):
    """Answers any request with 401, which makes a browser ask for the login."""

    def check_xsrf_cookie(self) -> None:
        """Skip the XSRF check, so that a POST also gets 401 instead of 403."""

    def prepare(self) -> None:
        self.set_status(401)
        self.set_header("WWW-Authenticate", 'Basic realm="flower"')
        self.finish("Access denied")


class Metrics(monitor.Metrics):  # type: ignore[misc]
    """Flower's metrics page, which here also requires the OAuth login if one is configured."""

    @authenticated
    def get(self) -> Any:
        return super().get()
