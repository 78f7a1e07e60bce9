"""Shorthands for deferred tools."""

import json
import sys

from hermes_tasks.store import fleet_status
from support.machine import ROOT

SDK_SERVER = [sys.executable, "-P", str(ROOT / "tests/support/sdk_server.py")]


def plain(*arguments, **settings):
    script = str(ROOT / "tests/support/plain_server.py")
    return {"command": sys.executable, "args": ["-I", "-S", script, *map(str, arguments)], **settings}


def ok(result):
    assert result.status == "ok", result
    return result.value


def code_of(result):
    return result.error and result.error.code


def names(result):
    return [it["name"] for it in ok(result)["matches"]]


def who(tools, server="plain"):
    return json.loads(ok(tools.tool_call(name=f"mcp__{server}__who"))["result"])


def source(client, toolset, profile="default"):
    rows = fleet_status.status(client._context.store)["sources"]
    return next((it for it in rows if (it["profile"], it["toolset"]) == (profile, toolset)), {})
