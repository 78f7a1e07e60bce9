"""Whatever leaves a worker is masked, and a mask is never written to a file."""

import re

import pytest

from hermes_tasks.config.profiles import CodeMode
from support.catalog import ok, plain
from support.guarding import ASKS, audit, new_session
from support.masks import untagged
from support.waiting import TIMEOUT

SECRET, PASSWORD, OTHER = "correct-horse-battery", "Vq83kzTn4w", "Zp19xWcc2e"
KEY_LINE = "Xq7Lm2Zp9Rt4" * 5
FILE = (
    f"url = mysql://shop:{PASSWORD}@db/shop\nspare = mysql://shop:{OTHER}@db/shop\nbank = {SECRET}\n"
    f"-----BEGIN PRIVATE KEY-----\n{KEY_LINE}\n-----END PRIVATE KEY-----\npool = 5\n"
)
ENV = {"BANK_TOKEN": SECRET}
PROFILES = {
    "default": {"approvals": ASKS, "terminal": {"env_passthrough": ["BANK_TOKEN"]}},
    "proposing": {"approvals": {"tools": {"write_file": "propose"}}},
    "served": {"mcp_servers": {"plain": plain(env={"API_TOKEN": "${BANK_TOKEN}"})}},
}


@pytest.fixture
def tools(client):
    tools = new_session(client, on_approval=lambda _: "once")
    ok(tools.write_file(path="db.ini", content=FILE))
    return tools


def shown(tools, path="db.ini"):
    return re.sub(r"(?m)^\d+\|", "", ok(tools.read_file(path=path))["content"]) + "\n"


def leaks(*things):
    return [it for it in (SECRET, PASSWORD, OTHER, KEY_LINE) if it in str(things)]


@pytest.mark.parametrize(
    ("tool", "code"),
    [
        ("execute_code", "open('copy', 'w').write(read_file('db.ini')['text'])"),
        ("execute_code", "write_file('copy', read_file('db.ini')['text'])"),
        ("execute_code", "print(terminal('cat db.ini')['output'].strip(), file=open('copy', 'w'))"),
        (
            "execute_code",
            "write_file('copy', ''.join(it['content'] + '\\n' for it in search_files('.')['matches']))",
        ),
        (
            "run_code",
            "await api.write_file({path: 'copy', content: (await api.read_file({path: 'db.ini'})).text})",
        ),
    ],
)
def test_a_program_copies_secrets_as_they_are(tools, tool, code):
    assert ok(tools.session.call(tool, {"code": code}, timeout=TIMEOUT))
    assert tools.get("copy").decode() == FILE


@pytest.mark.parametrize(
    ("tool", "code"),
    [
        (
            "execute_code",
            "it = read_file('db.ini'); word = it['text'].split(':')[2].split('@')[0]\n"
            "print(it['content'], word); terminal(f'mktemp -p . # {word}'); raise ValueError(it['text'])",
        ),
        (
            "run_code",
            "const it = await api.read_file({path: 'db.ini'}), word = it.text.split(':')[2].split('@')[0];"
            "it.content.split('\\n').forEach((line) => console.log(line));"
            "await api.terminal({command: `mktemp -p . # ${word}`}); return {[word]: it}",
        ),
    ],
    ids=["python", "javascript"],
)
def test_what_a_program_passes_on_is_masked(guarded, tools, tool, code):
    call = tools.session.submit(tool, {"code": code})
    events, result = list(call.events(timeout=TIMEOUT)), call.result(TIMEOUT)
    assert [it.decision for it in result.calls] == ["allow", "approve"]
    assert "5|[redacted-secret:private_key]" in untagged(str(result.value))
    assert leaks(events, result.model_dump(), audit(guarded, "--session", tools.session.id)) == []


def test_a_log_that_is_cut_inside_a_secret_shows_none_of_it(tools):
    code = (
        "const {text} = await api.read_file({path: 'db.ini'});console.log('.'.repeat(LIMIT - 25) + text)"
    ).replace("LIMIT", str(CodeMode().max_log_bytes))
    assert ok(tools.run_code(code=code))["logs"].endswith("url = mysql://shop:\n[The log is cut here.]")


def test_a_deferred_tools_secret_stays_masked_for_a_program(client):
    code = "return [...(await api.tool_call({name: 'mcp__plain__who'})).result].reverse().join('')"
    seen = ok(new_session(client, profile="served").run_code(code=code))["result"][::-1]
    assert ("[redacted-secret:" in seen, leaks(seen)) == (True, [])


def test_a_proposal_is_shown_masked_and_applied_whole(client):
    tools = new_session(client, profile="proposing", on_proposals=lambda _: "Later.")
    tools.put("db.ini", FILE.replace(SECRET, ""))
    result = tools.execute_code(code="write_file('copy', read_file('db.ini')['text'])")
    assert leaks(result.model_dump()) == []
    ok(client.apply(result.proposals[0].id).result(TIMEOUT))
    assert tools.get("copy") == tools.get("db.ini")


@pytest.mark.parametrize("way", ["write_file", "replace", "v4a", "v4a anew"])
def test_an_edit_that_quotes_its_files_masks_keeps_the_secrets(tools, way):
    text = shown(tools)
    line = text.split("\n")[0]
    new = line.replace("@db", "@replica")
    if way == "write_file":
        result = tools.write_file(path="db.ini", content=text.replace(line, new))
    elif way == "replace":
        result = tools.patch(path="db.ini", old_string=line, new_string=new)
    else:
        rows = "".join(f"+{it}\n" for it in text.replace(line, new).splitlines())
        anew = f"*** Delete File: db.ini\n*** Add File: db.ini\n{rows}"
        body = anew if way == "v4a anew" else f"*** Update File: db.ini\n-{line}\n+{new}\n"
        result = tools.patch(mode="patch", patch=f"*** Begin Patch\n{body}*** End Patch")
    assert leaks(text, ok(result)) == []
    assert tools.get("db.ini").decode() == FILE.replace("@db", "@replica", 1)


def test_a_mask_is_refused_anywhere_else(tools):
    mask = re.search(r"\[redacted.*?\]", shown(tools))[0]
    process = tools.start("cat > typed")
    tools.put("other", "a\n")
    results = [
        tools.write_file(path="new", content=mask),
        tools.write_file(path=mask, content="a"),
        tools.write_file(path="db.ini", content=f"{mask[:-2]}]"),
        tools.patch(path="other", old_string="a", new_string=mask),
        tools.patch(mode="patch", patch=f"*** Begin Patch\n*** Add File: new\n+{mask}\n*** End Patch"),
        tools.terminal(command=f"echo '{mask}' > new"),
        tools.terminal(command=f"echo \\{mask[:-1]}\\] > new"),
        tools.execute_code(code=f"open('new', 'w').write('{mask}')"),
        tools.process(action="submit", session_id=process, data=mask),
    ]
    assert [it.error and it.error.code for it in results] == ["blocked"] * len(results)
    assert tools.run_code(code=f"await api.write_file({{path: 'new', content: '{mask}'}})").status == "error"
    assert tools.sh("grep -rl redacted . | wc -l") == "0"
    tools.session.close()


def test_a_file_that_mentions_masks_can_be_edited_and_copied(tools):
    manual = "It becomes [redacted-secret:password:0123abcd].\n"
    tools.put("manual", manual)
    edited = f"{manual}In general it is [redacted-secret:NAME].\n"
    ok(tools.patch(path="manual", old_string=manual, new_string=edited))
    tools.run("write_file('copy', read_file('manual')['text'])")
    assert tools.get("copy").decode() == edited


def test_a_secret_has_one_mask_in_a_session_and_another_in_the_next(client, tools):
    masks = re.findall(r"\[redacted.*?\]", shown(tools))
    assert len(set(masks)) == 4
    assert re.findall(r"\[redacted.*?\]", tools.sh("cat db.ini")) == masks
    assert new_session(client).sh("echo $BANK_TOKEN") != tools.sh("echo $BANK_TOKEN") == masks[2]


def test_a_value_with_a_secret_name_is_in_no_record(guarded, tools):
    command = f"export STRIPE_KEY={PASSWORD}; mktemp -p . > /dev/null"
    calls = [
        tools.session.submit("terminal", {"command": command}),
        tools.session.submit("execute_code", {"code": f"import os; os.environ['DB_PASS'] = '{OTHER}'"}),
    ]
    events = [it for call in calls for it in call.events(timeout=TIMEOUT)]
    entries = audit(guarded, "--session", tools.session.id)
    assert "approval_requested" in [it.type for it in events]
    assert command.replace(PASSWORD, "[redacted-secret:STRIPE_KEY]") in untagged(str(entries))
    assert leaks(events, entries, guarded.workers[0].log) == []
    assert tools.sh("echo $STRIPE_KEY | rev") == PASSWORD[::-1]


def test_an_environment_masks_a_secret_that_its_profile_no_longer_lists(fleet):
    profile = {"terminal": {"env_passthrough": ["DSN"]}}
    listed = {"default": {**profile, "security": {"secret_variables": ["DSN"]}}}
    worker, tools = fleet.worker(profiles=listed, env={"DSN": SECRET}), new_session(fleet.client())
    mask = tools.sh("export KEPT=1; echo $DSN")
    fleet.site.write_config(worker.config, {"default": profile})
    assert new_session(fleet.client()).sh("echo $DSN") == SECRET
    call = tools.session.submit("terminal", {"command": "echo $KEPT $DSN"})
    assert leaks(list(call.events(timeout=TIMEOUT))) == []
    assert call.result().value["output"].strip() == f"1 {mask}"
