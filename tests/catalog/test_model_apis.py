"""What models' APIs and local model servers require of the schemas that a model sees."""

import asyncio
import json
import re
from typing import Annotated

import pytest
from pydantic import Field

from hermes_tasks import AsyncClient
from hermes_tasks.catalog.rewriting import without_large_bounds
from hermes_tasks.catalog.schema import Schema
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.toolsets.names import RESERVED_TOOL_NAMES
from support.catalog import code_of, ok, plain
from support.guarding import new_session
from support.waiting import eventually

PROFILES = {
    "default": {
        "mcp_servers": {"plain": plain()},
        "web": {"backend": "searxng", "base_url": "http://searxng.invalid"},
    }
}
pytestmark = pytest.mark.xdist_group(__name__)
LONG = {"type": "string", "maxLength": 2000}


def bounds_in(value):
    pattern = r'"(?:min|max)(?:Length|Items|Properties|Contains)": (\d+)'
    return [int(it) for it in re.findall(pattern, json.dumps(value))]


@pytest.mark.parametrize("form", ["openai", "openai-responses", "anthropic", "mcp"])
def test_no_definition_has_a_large_bound(client, form):
    definitions = new_session(client).session.definitions(form)
    assert len(definitions) == len(RESERVED_TOOL_NAMES)
    assert max(bounds_in(definitions)) <= 32
    assert 5 in bounds_in(definitions)


def test_a_built_in_tools_large_bounds_are_hidden_but_enforced(client):
    tools = new_session(client)
    assert bounds_in(ok(tools.tool_describe(name="web_search"))) == []
    assert "'query' must be at most 2000 characters long" in tools.web_search(query="x" * 2001).error.message
    assert "'path' must be at most 4096 characters long" in tools.read_file(path="x" * 4097).error.message


def test_a_deferred_tools_large_bounds_are_described_in_words_and_enforced(client):
    def post(text: Annotated[str | None, Field(max_length=2000)] = None) -> int:
        """Posts a text."""
        return len(text)

    tools = new_session(client, gateway_tools=[post])
    schema = {"type": "object", "properties": {"text": LONG}}
    ok(tools.mcp__plain__add(name="post", inputSchema=schema, outputSchema=schema))
    eventually(lambda: tools.tool_describe(name="mcp__plain__post").status == "ok", "the new tool")
    for name in ("post", "mcp__plain__post"):
        described = tools.tool_describe(name=name)
        assert (bounds_in(ok(described)), "At most 2000 characters." in described.text) == ([], True)
        ok(tools.tool_call(name=name, arguments={"text": "x" * 2000}))
        refused = tools.tool_call(name=name, arguments={"text": "x" * 2001})
        assert code_of(refused) == "invalid_arguments"
        assert "'text' must be at most 2000 characters long" in refused.error.message
    assert "At most 2000" in tools.tool_describe(name="mcp__plain__post", format="typescript").text


@pytest.mark.parametrize(
    "place",
    [
        lambda it: {"properties": {"a": {"items": {"properties": {"b": it}}}}},
        lambda it: {"properties": {"default": it, "maxLength": it, "enum": it}},
        lambda it: {"$defs": {"const": it}, "definitions": {"a": it}, "components": {"schemas": {"a": it}}},
        lambda it: {"anyOf": [it, True], "prefixItems": [it], "additionalProperties": it},
    ],
)
def test_bounds_are_removed_from_every_kind_of_subschema(place):
    schema = place(LONG)
    assert without_large_bounds(schema, describe_bounds=False) == place({"type": "string"})
    assert set(bounds_in(schema)) == {2000}


def test_data_small_bounds_and_negations_are_left_alone():
    schema = {
        "default": LONG,
        "enum": [LONG],
        "not": LONG,
        "maxItems": 32,
        "maximum": 9999,
        "pattern": "a{2,8}",
    }
    assert without_large_bounds(schema, describe_bounds=True) == schema


@pytest.mark.parametrize(
    ("bound", "given", "words", "violation"),
    [
        ({"minLength": 500}, "x" * 499, "At least 500 characters.", "must be at least 500 characters long"),
        ({"minItems": 500}, [0] * 499, "At least 500 items.", "must have at least 500 items"),
        ({"maxItems": 500}, [0] * 501, "At most 500 items.", "must have at most 500 items"),
        ({"maxProperties": 99}, dict.fromkeys(map(str, range(100))), "At most 99 keys.", "at most 99 keys"),
        ({"pattern": "^.{1,2000}$"}, "x" * 2001, "expression ^.{1,2000}$", "expression ^.{1,2000}$"),
    ],
    ids=lambda it: next(iter(it))[:13] if isinstance(it, dict) else "",
)
def test_each_kind_of_bound_is_put_in_words_and_named_when_broken(bound, given, words, violation):
    shown = without_large_bounds({"description": "A thing.", **bound}, describe_bounds=True)
    assert list(shown) == ["description"]
    assert shown["description"].startswith("A thing. ")
    assert shown["description"].endswith(words)
    schema = Schema("tool", {"properties": {"a": bound}}, is_external=True)
    with pytest.raises(CallFailedError, match=re.escape(violation)):
        schema.accept(schema.check({"a": given}), lambda _: ())


def test_the_form_for_the_responses_api_is_flat_and_not_strict(client, served):
    async def from_the_async_client():
        async with AsyncClient(served.redis.url) as other:
            return await (await other.session("responses")).definitions("openai-responses")

    session = new_session(client).session
    flat = [{"type": "function", **it["function"], "strict": False} for it in session.definitions("openai")]
    assert session.definitions("openai-responses") == asyncio.run(from_the_async_client()) == flat
