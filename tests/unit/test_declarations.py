import ast
import inspect
import json
import re
import subprocess
from typing import Any, Literal, get_args, get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.catalog.declarations.declared import ToolDeclaration
from hermes_tasks.catalog.declarations.python import render_python
from hermes_tasks.catalog.declarations.typescript import render_typescript
from support.machine import need

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
AWKWARD = 'a */ b """ c \\ d\u2028e\u2029f\rg\nh\0i\ud800 \'j\' \U000e0001 \\N{x} "'


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def tool(parameters, returns=None, description="", name="run"):
    return ToolDeclaration(name, ("run",), description, parameters, returns)


def load(declared):
    """Run the stub, evaluate every quoted annotation in it, and return the names that it defines."""
    defined = {}
    exec(render_python(declared).encode(), defined)
    for value in list(defined.values()):
        if getattr(value, "__annotations__", None):
            get_type_hints(value, defined, {**defined})
    return defined


def hints(defined, name="run"):
    return get_type_hints(defined[name], defined, {**defined})


FORMS = [
    (True, "unknown", "Any"),
    (False, "never", "Never"),
    ({}, "unknown", "Any"),
    ({"type": "file"}, "unknown", "Any"),
    ({"type": ["integer", "null", "integer"]}, "number | null", "int | None"),
    ({**STRING, "nullable": True}, "string | null", "str | None"),
    ({"enum": ["a", 1, True, None]}, '"a" | 1 | true | null', 'Literal["a", 1, True] | None'),
    ({"const": -1.5}, "-1.5", "float"),
    ({"const": float("inf")}, "unknown", "Any"),
    ({"const": [1, "a"]}, '[1, "a"]', 'tuple[Literal[1], Literal["a"]]'),
    ({**STRING, "oneOf": [{"const": "a"}, {"const": "b"}]}, '"a" | "b"', 'Literal["a", "b"]'),
    ({"anyOf": [STRING, {}]}, "unknown", "Any"),
    ({"allOf": [STRING, {"minLength": 1}]}, "string", "str"),
    ({"type": "array"}, "unknown[]", "list[Any]"),
    ({"items": {"anyOf": [STRING, INTEGER]}}, "(string | number)[]", "list[str | int]"),
    ({"prefixItems": [STRING, INTEGER], "minItems": 2, "maxItems": 2}, "[string, number]", "tuple[str, int]"),
    ({"prefixItems": [STRING, INTEGER], "items": False}, "[string?, number?]", "list[str | int]"),
    (
        {"items": [STRING], "additionalItems": INTEGER, "minItems": 1},
        "[string, ...number[]]",
        "tuple[str, *tuple[int, ...]]",
    ),
    ({"type": "object"}, "{ [key: string]: unknown }", "dict[str, Any]"),
    ({"additionalProperties": INTEGER}, "{ [key: string]: number }", "dict[str, int]"),
    ({"patternProperties": {"^x": STRING}}, "{ [key: string]: string }", "dict[str, str]"),
    ({**record(a=STRING), "additionalProperties": INTEGER}, "{ a?: string; [key: string]: unknown }", '"X"'),
    ({"allOf": [record("a"), record(b=STRING)]}, "{ a: unknown } & { b?: string }", '"X"'),
    ({"$ref": "https://example.invalid/schema#/properties"}, "unknown", "Any"),
    ({"$ref": "#/$defs/absent"}, "unknown", "Any"),
    ({"$ref": "http://["}, "unknown", "Any"),
    ({"type": 7, "enum": "a", "anyOf": {}, "description": []}, "unknown", "Any"),
]


@pytest.mark.parametrize(("schema", "in_typescript", "in_python"), FORMS)
def test_each_form_of_schema_has_its_type(schema, in_typescript, in_python):
    declared = tool(record("x", x=schema))
    assert f"run(args: {{ x: {in_typescript} }})" in render_typescript([declared])
    assert f"def run(*, x: {in_python}) -> Any:" in render_python(declared)
    assert list(hints(load(declared))) == ["x", "return"]


STATUS = ToolDeclaration(
    "mcp__git__status",
    ("git", "status"),
    "Shows the tree.\nIt changes nothing.",
    record("path", path={**STRING, "description": "The folder."}, depth={**INTEGER, "default": 2}),
    record("clean", clean={"type": "boolean"}),
)


def test_typescript_reads_as_one_would_write_it():
    assert render_typescript(
        [ToolDeclaration("todo", ("todo",), "Lists tasks.", record(), None), STATUS]
    ) == (
        """\
declare const api: {
  /** Lists tasks. */
  todo(args?: {}): Promise<unknown>;
  git: {
    /** Shows the tree.
     * It changes nothing. */
    status(args: {
      /** The folder. */
      path: string;
      /** @default 2 */
      depth?: number;
    }): Promise<{ clean: boolean }>;
  };
};
"""
    )


def test_python_reads_as_one_would_write_it():
    assert render_python(STATUS) == (
        '''\
from typing import TypedDict

class Result(TypedDict):
    clean: bool

# Call it as tool_call("mcp__git__status", {"path": ...})
def mcp__git__status(*, path: str, depth: int = 2) -> "Result":
    """Shows the tree.
    It changes nothing.

    Args:
        path: The folder.
    """
'''
    )


@pytest.mark.parametrize(
    ("parameters", "is_needed"),
    [
        ({}, False),
        (record(a=STRING), False),
        ({"anyOf": [record("a"), record(b=STRING)]}, False),
        ({**record(a=STRING, b=STRING), "anyOf": [record("a"), record("b")]}, True),
        ({**ref("a"), "$defs": {"a": record("a")}}, True),
    ],
)
def test_the_argument_is_optional_when_nothing_is_required(parameters, is_needed):
    assert ("run(args: " if is_needed else "run(args?: ") in render_typescript([tool(parameters)])


def test_a_path_can_be_a_number_a_reserved_word_or_both_a_tool_and_a_namespace():
    paths = [("new",), ("12306", "delete"), ("git",), ("git", "3d")]
    text = render_typescript([ToolDeclaration("x", path, "", record(), None) for path in paths])
    keys = re.findall(r'(?m)^ +([\w"]*)[(:]', text)
    assert keys == ['"new"', '"12306"', "delete", "git", "", '"3d"']


def test_parameters_that_python_cannot_name_are_unpacked():
    awkward = ["from", "a-b", "__x", "__debug__", "ﬁle", ""]
    parameters = record("from", others=STRING, **dict.fromkeys(awkward, INTEGER))
    defined = load(tool(parameters, name="3-d"))
    assert list(inspect.signature(defined["tool_3_d"]).parameters) == ["others", "others_"]
    assert list(hints(defined, "Others")) == awkward
    assert defined["Others"].__required_keys__ == {"from"}


def test_python_merges_the_parts_of_its_parameters():
    base = record("kind", kind=STRING, size=INTEGER)
    choice = [record("mode", "a", mode={"const": 1}, a=STRING), record("mode", mode={"const": 2})]
    defined = load(tool({"allOf": [ref("base"), record("size")], "oneOf": choice, "$defs": {"base": base}}))
    assert hints(defined) == {"kind": str, "size": int, "mode": Literal[1, 2], "a": str, "return": Any}
    parameters = inspect.signature(defined["run"]).parameters.values()
    assert [it.name for it in parameters if it.default is it.empty] == ["kind", "size", "mode"]


@pytest.mark.parametrize(
    ("pointer", "rest"),
    [
        ("#/definitions/a", {"definitions": {"a": INTEGER}}),
        ("#/$defs/a~1b~0%20c", {"$defs": {"a/b~ c": INTEGER}}),
        ("#/x-parts/1", {"x-parts": [STRING, INTEGER]}),
        ("#/$defs/default", {"$defs": {"default": ref("b"), "b": INTEGER}}),
        ("#here", {"$defs": {"a": {"$anchor": "here", **INTEGER}}}),
        ("#here", {"definitions": {"a": {"id": "#here", **INTEGER}}}),
        ("b.json", {"$id": "https://example.invalid/a.json", "$defs": {"b": {"$id": "b.json", **INTEGER}}}),
    ],
)
def test_a_local_reference_is_followed(pointer, rest):
    declared = tool({**record(x={"$ref": pointer}), **rest})
    assert hints(load(declared))["x"] is int
    assert re.search(r"type Run_\w+ = number;", render_typescript([declared]))


def test_a_schema_can_refer_to_its_root():
    declared = tool(record("name", name=STRING, children={"items": {"$ref": "#"}}))
    assert "type Run_Root = { name: string; children?: Run_Root[] };" in render_typescript([declared])
    defined = load(declared)
    root = defined["Root"]
    assert hints(defined)["children"] == hints(defined, "Root")["children"] == list[root]


def test_a_reference_in_an_embedded_resource_stays_in_it():
    output = {"$id": "urn:output", **record(a=ref("it"), next={"$ref": "#"}), "$defs": {"it": INTEGER}}
    defined = load(tool({}, {**record(result=ref("it"), structuredContent=output), "$defs": {"it": STRING}}))
    assert hints(defined, "Result") == {"result": str, "structuredContent": defined["Root"]}
    assert hints(defined, "Root") == {"a": int, "next": defined["Root"]}


def test_a_recursive_union_can_be_part_of_another():
    tree = {"anyOf": [STRING, {"items": ref("tree")}]}
    declared = tool({**record("x", x={**ref("tree"), "nullable": True}), "$defs": {"tree": tree}})
    assert "type Run_Tree = string | Run_Tree[];" in render_typescript([declared])
    assert {str, type(None)} < set(get_args(hints(load(declared))["x"]))


def test_a_circular_alias_is_unknown():
    declared = tool({**record(x=ref("a")), "$defs": {"a": {"anyOf": [STRING, ref("b")]}, "b": ref("a")}})
    assert "type Run_A = unknown;" in render_typescript([declared])
    assert hints(load(declared))["x"] is Any


def test_types_of_one_name_are_kept_apart():
    declared = tool(
        {**record(a=ref("Any"), b=ref("any"), none=record("c")), "$defs": {"Any": {}, "any": STRING}}
    )
    found = hints(load(declared))
    assert (found["a"], found["b"], found["none"].__required_keys__) == (Any, str, {"c"})
    assert len(set(re.findall(r"type (\w+)", render_typescript([declared, declared])))) == 4


def chain(size, link):
    return {**record(x=ref(0)), "$defs": {str(it): link(ref(it + 1)) for it in range(size)}}


def doubling(size):
    return chain(size, lambda then: record(left=then, right=then))


def aliased(size):
    return chain(
        size, lambda then: {"anyOf": [{"allOf": [then, record("a")]}, {"allOf": [then, record("b")]}]}
    )


def extended(size):
    base = record(**{f"field{it}": STRING for it in range(size)})
    users = {f"user{it}": {"allOf": [ref("base"), record("more")]} for it in range(size)}
    return {**record(**users), "$defs": {"base": base}}


def nested(size):
    schema = value = STRING
    for _ in range(size):
        schema, value = {**record(x=schema), "type": ["object", "object"]}, [value]
    return record(x=schema, y={"const": value, "default": value})


def wide(size):
    return record(x={"anyOf": [{"items": {"const": it}} for it in range(size)]})


@pytest.mark.parametrize("make", [doubling, aliased, extended, nested, wide])
def test_output_grows_no_faster_than_the_schema(make):
    small, large = tool(make(300)), tool(make(1200))
    assert len(render_typescript([large])) < 5 * len(render_typescript([small]))
    assert len(render_python(large)) < 5 * len(render_python(small))
    assert "run" in load(large)


def awkward_tool(text):
    field = {"enum": [text], "description": text, "default": text}
    inner = {**record(text, **{f"-{text}": field}), "description": text}
    return tool({**record(a=field, b=ref("b")), "$defs": {"b": inner}}, description=text)


@pytest.mark.parametrize("text", [AWKWARD, '""""', "\\", "*/*/", "x\n/ y", "@ts-expect-error"], ids=ascii)
def test_text_from_a_schema_cannot_inject_code(text):
    declared = awkward_tool(text)
    defined = load(declared)
    assert get_args(hints(defined)["a"]) == (defined["run"].__kwdefaults__["a"],) == (text,)
    assert set(hints(defined, "B")) == {text, f"-{text}"}
    assert len(ast.parse(render_python(declared._replace(name=text))).body) == 3

    def skeleton(declared):
        source = render_typescript([declared]).encode().decode()
        assert source.replace("\n", "").isprintable()
        assert " @ts-" not in source
        code = re.sub(r'/\*(?s:.*?)\*/|"(?:[^"\\\n]|\\.)*"', "", source)
        return re.sub(r"\s", "", code)

    assert skeleton(declared) == skeleton(awkward_tool("plain text"))
    assert json.loads(re.search(r"a\?: (.*);", render_typescript([declared]))[1]) == text


def test_the_compiler_accepts_the_declarations_and_checks_calls_against_them(tmp_path):
    tree = {"anyOf": [STRING, {"items": ref("tree")}]}
    awkward = [
        *(tool(record("x", x=schema), schema) for schema, _, _ in FORMS),
        *(tool(make(5)) for make in (doubling, aliased, extended, nested, wide)),
        *map(awkward_tool, [AWKWARD, "*/*/", "@ts-expect-error"]),
        tool({**record("x", x=ref("tree"), again={"$ref": "#"}), "$defs": {"tree": tree}}),
        tool({**record(x=ref("a")), "$defs": {"a": {"anyOf": [STRING, ref("b")]}, "b": ref("a")}}),
    ]
    paths = [("new",), ("12306", "delete"), ("git",), ("git", "3d"), ("a-b", "constructor")]
    paths += [("awkward", f"tool{index}") for index in range(len(awkward) - len(paths))]
    declared = [it._replace(path=path) for it, path in zip(awkward, paths, strict=True)]
    (tmp_path / "api.ts").write_text(render_typescript([STATUS, *declared]), "utf-8")
    (tmp_path / "program.ts").write_text(
        """
        api.git.status({ path: "." }).then((status): boolean => status.clean);
        api.new({ x: 1 });
        // @ts-expect-error
        api.git.status({ depth: 1 });
        """
    )
    command = [need("tsc"), "--noEmit", "--strict", "--lib", "es2022", "api.ts", "program.ts"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


WORDS = st.sampled_from(["a", "b", "class", "object", "array", "null", "string", "#", "#/$defs/a", "#/items"])
KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "default", "description", "required", "nullable", "$ref", "$id", "a"),
        *(
            "properties",
            "additionalProperties",
            "items",
            "prefixItems",
            "minItems",
            "anyOf",
            "allOf",
            "$defs",
        ),
    ]
)
ANYTHING = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3),
    lambda it: st.lists(it, max_size=3) | st.dictionaries(KEYWORDS, it, max_size=4),
    max_leaves=15,
)


@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=5))
def test_a_malformed_schema_still_gives_declarations(schema):
    assert callable(load(tool(schema, schema))["run"])
    assert "run(args" in render_typescript([tool(schema, schema)])
