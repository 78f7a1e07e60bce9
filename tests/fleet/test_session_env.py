"""`env` on a session."""

import asyncio

import pytest

from hermes_tasks import AsyncClient, ConfigError, ScopeError
from hermes_tasks.config.session_env import resolve_session_env
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.protocol.known_secrets import MAX_SECRET_CHARS, MAX_SECRETS, merge_secrets
from support.guarding import install
from support.masks import untagged
from support.sessions import Tools, profile
from support.waiting import TIMEOUT

FIRST, SECOND = "correct-horse-battery", "staple-7-lantern-river"
MASK = "[redacted-secret:BANK_TOKEN]"
ODD = "a b\n'$(é)\\"
HOOK = """
def pre_call(call):
    if "fail" in call.arguments.get("command", ""):
        raise ValueError(call.arguments["command"])
"""


def test_variables_reach_everything_in_one_session_and_follow_it(fleet):
    (fleet.folder / "hook.py").write_text(HOOK)
    profiles = profile(confine=None, warm_pool=1, env_passthrough=["REGION"])
    profiles["fixed"] = {"terminal": {"session_overrides": ["cwd"]}}
    options = {"env": {"REGION": "eu", **install(fleet.folder, "hermes_tasks.hooks", mine="hook")}}
    first, client = fleet.worker("first", profiles=profiles, **options), fleet.client()
    env = {"ODD": ODD, "REGION": "us", "KEPT": "1", "BANK_TOKEN": FIRST}
    tools = Tools(client.session("mine", env=env))
    child = Tools(tools.session.delegate("child"))
    show = 'echo "$REGION|$KEPT|$BANK_TOKEN"'

    assert tools.sh('echo "$ODD"') == ODD
    assert untagged(tools.sh(show)) == untagged(child.sh(show)) == f"us|1|{MASK}"
    assert tools.run("import os; print(os.environ['ODD'])").rstrip("\n") == ODD
    tools.start(show, notify_on_complete=True)
    assert untagged(next(tools.session.events(timeout=TIMEOUT)).text.strip()) == f"us|1|{MASK}"
    assert Tools(client.session("other")).sh(show) == "eu||"
    assert tools.terminal(command=f"fail {FIRST}").status == "denied"
    with pytest.raises(ScopeError, match="its env"):
        client.session("mine", profile="fixed", env=env)

    # Only what has changed is applied, and the replaced secret stays masked on the next worker too.
    tools.sh("export KEPT=edited; echo $BANK_TOKEN > old")
    client.session("mine", env={"KEPT": "1", "BANK_TOKEN": SECOND})
    show += "; echo ${#BANK_TOKEN}; cat old"
    assert untagged(tools.sh(show)) == f"eu|edited|{MASK}\n{len(SECOND)}\n{MASK}"
    assert untagged(child.sh(show)) == f"eu|1|{MASK}\n{len(SECOND)}\n{MASK}"
    assert first.stop() == 0
    second = fleet.worker("second", profiles=profiles, **options)
    tools = Tools(client.session("mine"))
    assert untagged(tools.sh(show)) == f"eu|edited|{MASK}\n{len(SECOND)}\n{MASK}"

    audit = str(fleet.redis.admin.xrange("hermes:audit:default"))
    for text in (audit, first.log):
        assert ("fail [redacted-secret:BANK_TOKEN" in text, FIRST in text) == (True, False)
    assert SECOND not in second.log

    # A client that resumed without `env` restores it, and the new environment gets it.
    fleet.redis.admin.delete(f"hermes:session:{tools.session._core.record.key}")
    assert tools.sh("echo ${KEPT:+set} ${#BANK_TOKEN}") == f"set {len(SECOND)}"

    async def clear():
        async with AsyncClient(fleet.redis.url) as other:
            await other.session("mine", env={})

    asyncio.run(clear())
    assert tools.sh('echo "[$KEPT$BANK_TOKEN]"') == "[]"


def test_invalid_variables_are_refused_without_quoting_a_value(fleet):
    cases = [
        ([f"A={FIRST}"], "must be a mapping"),
        ({f"A={FIRST}": ""}, "starts with 'A'"),
        ({"": FIRST}, "invalid"),
        ({1: FIRST}, "invalid"),
        ({"BASH_FUNC_ls%%": FIRST}, "invalid"),
        ({"BASH_ENV": FIRST}, "how bash starts"),
        ({"HERMES_TASKS_BROKER_URL": FIRST}, "reserves"),
        ({"A": 1}, "must be a str, not int"),
        ({"A": FIRST + "\0"}, "NUL"),
        ({"A": FIRST + "\udc80"}, "UTF-8"),
        ({"A": "é" * 33_000}, "64 KiB"),
        ({f"A{n}": "" for n in range(501)}, "500 variables"),
    ]
    client = fleet.client()
    for env, message in cases:
        with pytest.raises(ConfigError, match=message) as raised:
            client.session("s", env=env)
        assert FIRST not in str(raised.value)
    assert not fleet.keys("session:*")


def test_the_worker_applies_the_policy_and_the_profile():
    pool = {"policy": {"terminal": {"docker_env": {"PROXY": "ours"}}}}
    profiles = profile(backend="docker", docker_env={"A": "1"})
    profiles["default"]["security"] = {"secret_variables": ["PLAIN"]}
    profiles["fixed"] = {"terminal": {"session_overrides": []}}
    served = load_worker_config({"profiles": profiles}, pool).served
    env = resolve_session_env(served["default"], '{"PROXY": "mine", "A": "2", "PLAIN": "sunflower"}')
    assert (env.variables, env.secrets) == ({"A": "2", "PLAIN": "sunflower"}, {"sunflower": "PLAIN"})
    assert env.notices == ("The session's PROXY is ignored, because the pool's policy sets it.",)
    with pytest.raises(CallFailedError, match="its env"):
        resolve_session_env(served["fixed"], '{"A": "2"}')


def test_a_guest_keeps_a_bounded_number_of_the_latest_secrets():
    known = merge_secrets({f"old{n}": "A" for n in range(MAX_SECRETS)}, {"old0": "A", "new": "B"})
    assert (len(known), next(iter(known)), list(known)[-2:]) == (MAX_SECRETS, "old2", ["old0", "new"])
    assert list(merge_secrets({"x" * MAX_SECRET_CHARS: "A"}, {"new": "B"})) == ["new"]
