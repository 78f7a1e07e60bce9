"""The file tools do potentially costly work in child processes. These tests use a real worker."""

import time

import pytest

from support.child_jobs import child_jobs, fork_servers, peak_megabytes
from support.machine import is_alive
from support.masks import untagged
from support.sessions import Tools, outcome_of
from support.waiting import TIMEOUT, eventually

# Checking this takes far longer than the limit on a check.
F_STRING = {"path": "a.py", "content": 'f"' + "{a}" * 300_000 + '"'}
TOML_KEY = "a." * 20_000 + "a=1"
LONG_KEY = "'-----BEGIN PRIVATE KEY-----\\n' + base64.b64encode(os.urandom(15_000)).decode()"


def busy_child(worker):
    return eventually(lambda: [it for it in child_jobs(worker) if it.cpu_times().user > 0.2], "a busy child")[
        0
    ]


@pytest.fixture
def tools(module_fleet, request):
    """Fails the test if the worker's peak memory grows by more than a few small calls explain."""
    [worker], tools = module_fleet.workers, Tools(module_fleet.client().session(request.node.name))
    tools.sh("true")
    before = peak_megabytes(worker)
    yield tools
    assert peak_megabytes(worker) < before + 25
    tools.session.close()


def test_a_check_that_reaches_a_limit_is_skipped_and_the_file_is_written(tools):
    result = tools.write_file(path="a.toml", content=TOML_KEY)
    assert (result.status, result.value["lint"]["status"]) == ("ok", "skipped")
    assert tools.sh("wc -c < a.toml") == str(len(TOML_KEY))


def test_a_large_file_is_still_checked_and_kept_from_broken_content(tools):
    good = "[" + "1,\n" * 50_000 + "1]"
    assert tools.write_file(path="a.json", content=good).value["lint"]["status"] == "ok"
    assert "does not parse" in tools.write_file(path="a.json", content=good[:-1]).error.message
    report = tools.patch(path="a.json", old_string="1]", new_string="1").value["lint"]
    assert report["status"] == "error"


@pytest.mark.parametrize("mode", ["replace", "patch"])
def test_a_large_file_is_patched_and_keeps_its_secret(tools, mode):
    lines = "seq 1000000; echo 'db://me:hunter22x@{}'"
    tools.sh(f"{{ {lines.format('old')}; }} > f")
    old = tools.read_file(path="f", offset=1_000_001).value["content"].partition("|")[2]
    new = old.replace("@old", "@new")
    if mode == "replace":
        result = tools.patch(path="f", old_string=old, new_string=new)
    else:
        result = tools.patch(patch=f"*** Begin Patch\n*** Update File: f\n-{old}\n+{new}\n*** End Patch")
    assert untagged(result.value["diff"]).endswith("+db://me:[redacted-secret:password]@new\n")
    tools.sh(f"{{ {lines.format('new')}; }} | cmp - f")


def test_a_patch_whose_paths_are_past_the_limit_changes_nothing(tools):
    folder = "/".join(["d" * 200] * 15)
    rows = "".join(f"*** Add File: {folder}/{number}\n+a\n" for number in range(200))
    result = tools.patch(patch=f"*** Begin Patch\n{rows}*** End Patch")
    assert (result.error.code, tools.sh("ls -A")) == ("limit_exceeded", "")


def test_a_secret_that_a_program_read_through_a_child_stays_masked(tools):
    tools.sh("{ echo db://me:hunter22x@h; yes \"$(printf '%0999d')\" | head -n 400; } > f")
    output = tools.run("print(read_file('f')['text'].split(':')[2].split('@')[0])")
    assert untagged(output).strip() == "[redacted-secret:password]"


def test_the_secrets_that_a_program_reads_cost_the_worker_little(tools):
    tools.run(f"import base64, os\nfor n in range(3):\n open('f', 'w').write({LONG_KEY}); read_file('f')")


def test_a_programs_search_remembers_a_password_in_every_row(tools):
    tools.sh("seq -f 'db://me:%gcXy7@h' 1000 1899 > f")
    rows = "search_files('db:', limit=900)['matches']"
    output = tools.run(f"print(*[it['content'][8:-2] for it in {rows}][::100])")
    assert untagged(output).split() == ["[redacted-secret:password]"] * 9


def test_a_cancel_ends_the_check_of_a_file_that_was_written(tools, module_fleet):
    call = tools.session.submit("write_file", F_STRING)
    child = busy_child(module_fleet.workers[0])
    assert tools.write_file(path="b.py", content="a =").value["lint"]["status"] == "error"
    call.cancel()
    assert (outcome_of(call), is_alive(child)) == (("ok", None), False)
    assert call.result(TIMEOUT).value["lint"]["status"] == "skipped"


def test_good_data_is_not_replaced_while_no_child_is_free_to_check_the_content(tools, module_fleet):
    good = "".join(f"key{number}: 1\n" for number in range(600))  # only its check needs a child
    assert tools.write_file(path="a.yaml", content=good).value["lint"]["status"] == "ok"
    [server] = fork_servers(module_fleet.workers[0].process.pid)
    server.suspend()
    try:
        # A check that gave up would do so after half of this, and then wait for its child's end.
        call = tools.session.submit("write_file", {"path": "a.yaml", "content": good + "["}, timeout=3)
        time.sleep(2)
    finally:
        server.resume()
    assert call.result(TIMEOUT).status in ("error", "timeout")
    assert tools.get("a.yaml").decode() == good


def test_children_do_not_outlive_a_killed_worker(fleet):
    worker = fleet.worker()
    fleet.client().session("s").submit("write_file", F_STRING)
    child, [server] = busy_child(worker), fork_servers(worker.process.pid)
    worker.process.kill()
    eventually(lambda: not is_alive(server), "the fork server to end")
    eventually(lambda: not is_alive(child), "the child to end", seconds=3)
