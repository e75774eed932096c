"""Replies that are held to a schema or to a tool call, on real modules."""

import json
import random
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from skdeploy.deploy import Chat, SkdeployError, connect, generate, stream
from skdeploy.deploy.language.question import prompter_of
from skdeploy.deploy.text.schemas import parameters_of
from tests.support import schemas
from tests.support.bundles import smollm2_bundle, tiny_bundle
from tests.support.command import skdeploy
from tests.support.needs import need
from tests.support.talking import scripted_bundle

LIGHT = {
    "name": "set_light",
    "description": "Turn a room's light on or off.",
    "parameters": {
        "type": "object",
        "properties": {"room": {"enum": ["hall", "kitchen", "attic"]}, "on": {"type": "boolean"}},
        "required": ["room", "on"],
    },
}
CLOCK = {"name": "get_time", "description": "Tell the time."}


class Tree(BaseModel):
    kind: Literal["oak", "elm"]
    height: Annotated[int, Field(gt=0, le=40)]
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}\d$")]
    parent: "Tree | None" = None


@pytest.fixture
def tiny():
    with connect(tiny_bundle()) as deployment:
        yield deployment


@pytest.mark.parametrize(
    ("family", "target", "count"),
    [
        ("llama", "host", 150),
        ("qwen3", "host", 150),
        ("llama", "arm32", 8),
        ("llama", "valhall4", 4),
    ],
)
def test_every_finished_reply_is_valid_with_or_without_speculation(family, target, count):
    need(*{"arm32": ["qemu-arm"], "valhall4": ["lavapipe"]}.get(target, []))
    finished = 0
    with connect(tiny_bundle(family, target), "emulator", check=False) as deployment:
        for seed in range(count):
            schema = schemas.document(random.Random(seed))[0]
            options = {
                "schema": schema,
                "temperature": [5, 0][seed % 4 == 3],
                "seed": seed,
                "max_tokens": count + 40,
            }
            result = generate(deployment, "Hi", **options)
            assert (
                generate(deployment, "Hi", speculation=False, **options).token_ids
                == result.token_ids
            )
            if result.finish_reason == "length":
                assert result.parsed is None and "cut off" in result.schema_error
                continue
            jsonschema.validate(json.loads(result.text), schema)
            assert (result.parsed, result.schema_error) == (json.loads(result.text), None)
            finished += 1
    assert finished >= count // 4


def test_a_pydantic_model_comes_back_and_a_reply_can_be_begun(tiny):
    result = generate(tiny, "A tree", schema=Tree, begin='{"kind":"el', temperature=1, seed=1)
    assert isinstance(result.parsed, Tree) and result.parsed.kind == "elm"
    assert result.steps < len(result.token_ids)
    with pytest.raises(SkdeployError, match="begins with the given text"):
        generate(tiny, "A tree", schema=Tree, begin="Sure")


def test_what_is_not_enforced_is_checked_afterwards_and_fails_the_command(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    schema = {"enum": [4, 5], "multipleOf": 3}
    result = generate(tiny, "Hi", schema={"json_schema": {"name": "n", "schema": schema}})
    assert result.parsed is None and "not a multiple of 3" in result.schema_error
    Path("schema.json").write_text(json.dumps(schema), "utf-8-sig")
    done = skdeploy(
        "run", "Hi", "--bundle", tiny.bundle.folder, "--schema", "schema.json", status=1
    )
    assert "does not satisfy the schema" in done.stderr
    with pytest.raises(SkdeployError, match=r"not valid JSON Schema.*type"):
        generate(tiny, "Hi", schema={"type": "text"})


def test_auto_leaves_text_alone_and_mends_a_call_that_has_opened():
    with connect(scripted_bundle()) as deployment:
        options = {"tools": [LIGHT, CLOCK], "temperature": 0}
        assert generate(deployment, "5", **options).malformed_tool_calls
        mended = generate(deployment, "5", tool_choice="auto", max_tokens=200, **options)
        assert mended.tool_calls and not mended.malformed_tool_calls
        assert generate(deployment, "2", tool_choice="auto", **options).text == "Bye"
        [call] = generate(deployment, "2", tool_choice="get_time", **options).tool_calls
        assert (call.name, call.arguments, len(call.id)) == ("get_time", {}, 9)
        assert not generate(deployment, "4", tool_choice="none", **options).tool_calls
        with pytest.raises(SkdeployError, match="set_light, get_time"):
            generate(deployment, "2", tool_choice="set_lights", **options)


def test_smollm2_makes_valid_calls_and_reads_their_results():
    """benchmarks/replies.py makes a hundred."""
    with connect(smollm2_bundle()) as deployment:
        for seed in range(8):
            options = {
                "tools": [LIGHT, CLOCK],
                "tool_choice": "required",
                "seed": seed,
                "temperature": seed % 2,
            }
            result = generate(deployment, f"Turn the light on, for guest {seed}.", **options)
            assert len(result.tool_calls) == 1 and (result.text, result.finish_reason) == (
                "",
                "stop",
            )
            assert (
                generate(
                    deployment,
                    f"Turn the light on, for guest {seed}.",
                    speculation=False,
                    **options,
                ).token_ids
                == result.token_ids
            )
        with Chat(deployment, tools=[CLOCK], max_tokens=40) as chat:
            [call] = chat.send("What time is it?", tool_choice="required").tool_calls
            result = chat.send({"role": "tool", "tool_call_id": call.id, "content": "09:41"})
        assert chat.messages[2]["name"] == "get_time"
        assert "09:41" in prompter_of(deployment.bundle).tokenizer.decode(result.prompt_ids)


@pytest.mark.parametrize(
    ("given", "mended"),
    [
        ({"properties": {"properties": {"type": "foo"}}}, {"properties": {"properties": {}}}),
        ({"anyOf": [5, {"type": "null"}]}, {"anyOf": [{"type": "null"}]}),
        ({"required": [1, 2, "a"]}, {"required": ["a"]}),
        ({"properties": {"a": "string"}}, {"properties": {"a": {}}}),
    ],
)
def test_a_loosely_written_tool_loses_only_what_is_no_schema(given, mended):
    assert parameters_of({"function": {"name": "f", "parameters": given}}) == mended


def test_a_union_s_tag_is_written_even_if_it_has_a_default(tiny):
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"

    class Owner(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")

    for seed in range(6):
        assert generate(tiny, "Hi", schema=Owner, temperature=5.0, seed=seed).parsed.pet


@pytest.mark.parametrize("value", ["use <think> tags", {"action": "f"}])
def test_nothing_in_a_value_is_a_tag_or_a_call(tiny, value):
    action = {"type": "object", "properties": {"action": {"const": "f"}}, "required": ["action"]}
    schema = action if isinstance(value, dict) else {"const": value}
    begin = json.dumps(value)[0]
    with stream(tiny, "Hi", schema=schema, tools=[{"name": "f"}], begin=begin) as reply:
        assert not any(token.is_reasoning for token in reply)
        assert (reply.result().parsed, reply.result().tool_calls) == (value, [])


def test_an_earlier_draft_s_keyword_is_checked(tiny):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    result = generate(tiny, "Hi", schema=schema | {"dependencies": {"a": ["b"]}})
    assert "'b' is a dependency" in result.schema_error
