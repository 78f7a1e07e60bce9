"""An operator's hook for the tests. It decides by the name of the file that a call is about."""

import hashlib


def pre_call(call):
    path = call.arguments.get("path", "")
    if path == "digest":
        return "deny", hashlib.sha256(call.arguments["content"].encode()).hexdigest()
    call.arguments.clear()  # which must not change what runs
    if path == "who":
        return "deny", f"{call.profile} {call.session} {call.call_id} {call.parent_id}."
    if path == "raise":
        raise RuntimeError("broken")
    return {"ask": "ask", "allow": "allow", "nonsense": 42}.get(path)


def post_call(call, result):
    return "deny" if "confidential" in result.text else None
