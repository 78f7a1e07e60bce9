import threading
from types import SimpleNamespace

import pytest

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools import files


def test_an_edit_stops_waiting_for_another_at_its_deadline():
    environment, cancel_scope = SimpleNamespace(edit_lock=threading.Lock()), CancelScope()
    call = SimpleNamespace(environment=lambda: environment, cancel_scope=cancel_scope)
    cancel_scope.cancel_after(0.05, "deadline")
    with environment.edit_lock, pytest.raises(CallFailedError, match="ran out"), files.edit_lock(call):
        pass
