"""Reports unhandled promise rejections to a JavaScript function.

JavaScript cannot detect them by itself, and the Python binding has no API for them, so this calls QuickJS's C
API.
"""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_int64, c_void_p

import _quickjs
import quickjs


class _Value(ctypes.Structure):
    """QuickJS's `JSValue`."""

    _fields_ = (("content", c_int64), ("tag", c_int64))


class _QuickJSContext(ctypes.Structure):
    """The fields that follow the Python object header in a `quickjs.Context`."""

    _fields_ = (("runtime", c_void_p),)


class _Object(ctypes.Structure):
    """The fields that follow the Python object header in a `quickjs.Object`."""

    _fields_ = (("context", c_void_p), ("value", _Value))


_BOOLEAN, _UNDEFINED = 1, 3
_Tracker = ctypes.CFUNCTYPE(None, c_void_p, _Value, _Value, c_bool, c_void_p)
_library = ctypes.CDLL(_quickjs.__file__)
_library.JS_SetHostPromiseRejectionTracker.argtypes = (c_void_p, _Tracker, c_void_p)
_library.JS_Call.argtypes = (c_void_p, _Value, _Value, c_int, POINTER(_Value))
_library.JS_Call.restype = _Value


def track_rejections(context: quickjs.Context, listener: quickjs.Object) -> object:
    """Call `listener(promise, reason, is_handled)` when a rejection has no handler, or gets one later.

    The caller must keep a reference to the returned callback.
    """

    def on_rejection(engine: int, promise: _Value, reason: _Value, is_handled: bool, _: int) -> None:
        function = _Object.from_address(id(listener) + object.__basicsize__).value
        arguments = (_Value * 3)(promise, reason, _Value(is_handled, _BOOLEAN))
        _library.JS_Call(engine, function, _Value(0, _UNDEFINED), len(arguments), arguments)

    tracker, runtime = (
        _Tracker(on_rejection),
        _QuickJSContext.from_address(id(context) + object.__basicsize__).runtime,
    )
    _library.JS_SetHostPromiseRejectionTracker(runtime, tracker, None)
    return tracker
