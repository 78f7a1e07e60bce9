"""How scripts are put together and called, and the rules that hold for all of them."""

import re
import uuid

import pytest

from hermes_tasks.model.errors import StoreError
from hermes_tasks.store import scripts
from hermes_tasks.store.scripts import list_files, load_script
from support.machine import ROOT
from support.store import LUA

NAMES = sorted(file.stem for file in (LUA / "scripts").glob("*.lua"))
ECHO = """---@param text string
---@param pairs_of_strings {left, right}[]
---@param optional string?
---@param strings string[]
---@param count number?
---@param flag boolean
return cjson.encode({text, pairs_of_strings, optional or 'nil', strings, count or 'nil', flag})
"""


def read(file):
    return (LUA / f"{file}.lua").read_text()


@pytest.fixture
def add_script(monkeypatch):
    """Return a function that makes a script of some source, and returns its name."""
    added, read_file = {}, scripts._read_file
    monkeypatch.setattr(scripts, "_read_file", lambda file: added.get(file) or read_file(file))

    def add(source):
        name = uuid.uuid4().hex
        added[f"scripts/{name}"] = source
        return name

    return add


def test_every_script_is_named_by_a_test_that_checks_its_effect():
    tests = "".join(file.read_text() for file in (ROOT / "tests/store").glob("test_*.py"))
    marks = re.findall(r"^@(?:pytest\.mark\.)?scripts\(([^)]*)\)", tests, re.MULTILINE)
    assert sorted(set(re.findall(r"\w+", " ".join(marks)))) == NAMES


def test_every_library_is_used_and_every_file_has_a_header():
    used = {file for name in NAMES for file in list_files(name)}
    assert used == {f"{file.parent.name}/{file.stem}" for file in LUA.rglob("*.lua")}
    assert [file for file in used if not re.match(r"-- [A-Z].*\n$", read(file), re.DOTALL)] == []
    assert [name for name in NAMES if "\n---@return " not in read(f"scripts/{name}")] == []


def test_every_script_that_can_free_a_slot_admits_waiting_calls_on_every_path():
    """Such a script ends in `admit_pending()`, and can return early only from a function of its own."""

    def admits_last(source):
        top_level = re.sub(r"(?ms)^local function .*?^end$", "", re.sub(r"--.*", "", source))
        before, call, after = top_level.rpartition("\nadmit_pending()\n")
        ends_there = re.fullmatch(r"(return [^(\n]+\n)?", after)
        return call and ends_there and not re.search(r"\breturn\b", before)

    assert not admits_last("\nif x then\n  return 0\nend\nadmit_pending()\n")
    assert not admits_last("\nadmit_pending()\nreturn cancel_call()\n")
    can_free_a_slot = [name for name in NAMES if "lib/admission" in list_files(name)]
    assert "finish" in can_free_a_slot
    assert [name for name in can_free_a_slot if not admits_last(read(f"scripts/{name}"))] == []


def test_no_name_hides_one_from_a_library():
    """All of a script's files share one scope, in which Lua would silently let the later name win."""
    for name in NAMES:
        source = "".join(map(read, list_files(name)))
        declared = re.findall(r"^(?:local function|---@param) (\w+)|^local ([\w, ]+)", source, re.MULTILINE)
        names = re.findall(r"\w+", " ".join(map(" ".join, declared)))
        assert (name, sorted({it for it in names if names.count(it) > 1})) == (name, [])


@pytest.mark.parametrize("is_full", [False, True])
def test_every_script_compiles(store_redis, is_full):
    """Lua allows a function 200 local variables and 60 upvalues, and a script's libraries count."""
    for script in (load_script(name, is_full) for name in NAMES):
        assert store_redis.admin.script_load(script.source) == script.digest


def test_arguments_arrive_by_name_and_type(broker, add_script):
    name = add_script(ECHO)
    full = broker.store.run(
        name, flag=True, count=1.5, strings=["a", ""], optional="b", pairs_of_strings=[("l", 1)], text=b"t"
    )
    assert full.replace('"right":"1","left":"l"', '"left":"l","right":"1"') == (
        '["t",[{"left":"l","right":"1"}],"b",["a",""],1.5,true]'
    )
    empty = broker.store.run(
        name, flag=False, count=None, strings=[], optional=None, pairs_of_strings=[], text=""
    )
    assert empty == '["",{},"nil",{},"nil",false]'


def test_a_list_may_be_longer_than_luas_stack(broker, add_script):
    assert broker.store.run(add_script("---@param ids string[]\nreturn #ids\n"), ids=["a"] * 10_000) == 10_000


def test_a_large_argument_is_passed_on_as_it_is():
    data = b"x" * 100_000
    values = load_script("report", False).order_arguments(
        {"call_id": "c", "lease": "l", "reports": [(1, "stdout", data)]}
    )
    assert values[-1] is data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"call_id": "c", "reports": []}, r"missing \['lease'\]"),
        ({"call_id": "c", "lease": "l", "reports": [], "laese": "l"}, r"unknown \['laese'\]"),
        ({"call_id": "c", "lease": "l", "reports": [(1, "stdout")]}, "must have the fields"),
    ],
)
def test_wrong_arguments_are_refused(broker, arguments, message):
    with pytest.raises(TypeError, match=message):
        broker.store.run("report", **arguments)


def test_a_parameter_of_an_unknown_type_is_refused(add_script):
    with pytest.raises(ValueError, match="unknown type table"):
        load_script(add_script("---@param ids table\n"), False)


def test_an_error_names_its_file_and_line(broker, add_script):
    name = add_script("-- A comment.\n---@uses reaper\n---@param ids string[]\n\nreturn undeclared\n")
    with pytest.raises(StoreError, match=rf"scripts/{name}\.lua:5: .*'undeclared'"):
        broker.store.run(name, ids=[])
    broker.damage("grants")
    with pytest.raises(StoreError, match=r"lib/grants\.lua:\d+") as error:
        broker.store.run(add_script("---@uses grants\nreturn read_grant('id')\n"))
    line = int(re.search(r"grants\.lua:(\d+)", str(error.value))[1])
    assert "redis.call('HGET', key('grants'), id)" in read("lib/grants").splitlines()[line - 1]


def test_a_failure_to_admit_is_logged_and_does_not_fail_the_script(broker, worker, session, caplog):
    call_id = worker.start(session)
    broker.damage("profile", "default", "turns")
    assert worker.finish(call_id)
    assert "A step of the script finish failed" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("redis.call('SET', key('lock', 'a'), 1)\n", "has no expiry"),
        ("redis.call('SET', key('unlisted'), 1, 'EX', 60)\n", "not in the key map"),
        ("redis.call('SET', key('leases'), 1, 'EX', 60)\n", "not in the key map"),
    ],
)
def test_these_tests_notice_a_key_that_breaks_the_rules(broker, add_script, source, message):
    with pytest.raises(AssertionError, match=message):
        broker.store.run(add_script(source))
