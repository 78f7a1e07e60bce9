"""The list of requests in `protocol/__init__.py` is the guest's table of handlers."""

import re
from unittest.mock import Mock

from hermes_tasks import protocol
from hermes_tasks.guest.handlers import build_handlers


def test_the_protocol_describes_every_request_that_the_guest_handles():
    described = re.findall(r"^ *([a-z_]+) {2,}[A-Z]", protocol.__doc__, re.MULTILINE)
    assert sorted(described) == sorted(build_handlers(Mock(), Mock(), Mock()))
