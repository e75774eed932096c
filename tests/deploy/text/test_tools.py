"""Tool files, and the calls in a reply."""

import json
import random
from itertools import pairwise

import pytest

from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.streaming import SettledText
from skdeploy.deploy.text.tool_calls import ToolCall, parse_reply
from skdeploy.deploy.text.tools import load_tools
from skdeploy.export.errors import SkdeployError
from tests.support import text_cases
from tests.support.text_cases import TOOLS

NAMES = ["set_light", "get_time"]
OFFERED = [{"function": {"name": name}} for name in NAMES]
PROPERTIES = {"room": {"type": "STRING", "required": True}, "on": {"type": "bool"}}
TYPED = [
    {"function": {"name": "set_light", "parameters": {"type": "dict", "properties": PROPERTIES}}},
    OFFERED[1],
]
ARGUMENTS = '{"room": "hall", "on": true}'
CALL = f'{{"name": "set_light", "arguments": {ARGUMENTS}}}'


def gemma(body):
    return f"<start_function_call>{body}<end_function_call>"


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        (gemma("call:set_light{}"), {}),
        (gemma("call:set_light{a:<escape>x,y:}{\n<escape>}"), {"a": "x,y:}{\n"}),
        (gemma("call:set_light{a:<escape>12<escape>,b:-1.5e2}"), {"a": "12", "b": -150.0}),
        (gemma("call:set_light{ a b : [true, None], c:{} }"), {"a b": [True, None], "c": {}}),
        (gemma("call:set_light{a:{<escape>k<escape>:<escape><escape>}}"), {"a": {"k": ""}}),
        (
            tagged('{"name": "set_light", "arguments": {"a": "</tool_call>"}}'),
            {"a": "</tool_call>"},
        ),
        (tagged('{"arguments": "{\\"a\\": 1}", "name": "set_light"}'), {"a": 1}),
        (tagged('{"name": "set_light"}'), {}),
        ('{"name": "set_light", "parameters": {"a": "é"}}', {"a": "é"}),
    ],
)
def test_a_call_is_parsed(reply, arguments):
    parsed = parse_reply(reply, OFFERED)
    assert (parsed.text, parsed.malformed) == ("", ())
    assert parsed.calls == (ToolCall("set_light", arguments),)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("<start_function_call>call:set_light{a:<escape>cut", "does not end"),
        (gemma("call:set_light{a:kitchen}"), "expected a value"),
        (gemma("call:set_light{a:1 b:2}"), "expected `,`"),
        (gemma("call:set_light{a:007}"), "expected `,`"),
        (gemma("call:set_light{}}"), "follows"),
        (gemma("call:open_door{}"), "no tool called 'open_door'"),
        pytest.param(gemma("call:set_light{a:" + "[" * 5000), "recursion", id="deep"),
        (tagged("{name: set_light}"), "double quotes"),
        ("[set_light('hall')]", "has no name"),
        ("[set_light(room=open('/x'))]", "not a plain value"),
        ("I will call set_light(room='hall') now.", "not a call alone"),
        (f"Sure: {CALL}", "not a call alone"),
        ("Action: set_light\nAction Input: hall", "not a call alone"),
        ('{"set_light": {"room": "hall"}}', "with a name"),
        ("<function=set_light><parameter=room>hall</function>", "whole tag"),
        (tagged(""), "empty"),
        (tagged('{"name": "set_light", "arguments": [1]}'), "not an object"),
        (tagged('{"name": "set_light", "room": "hall"}'), "expected `arguments`"),
        (tagged('{"name": "set_light", "arguments": {"a": NaN}}'), "JSON"),
        ('{"name": "set_light", "parameters": {"a": ', "Expecting value"),
    ],
)
def test_a_malformed_call_comes_back_as_flagged_text(reply, reason):
    parsed = parse_reply(reply, OFFERED)
    assert (parsed.text, parsed.calls) == (reply, ())
    assert [call.text for call in parsed.malformed] == [reply]
    assert reason in parsed.malformed[0].reason


def test_good_calls_survive_beside_text_and_a_bad_one():
    good, bad = tagged('{"name": "get_time", "arguments": {}}'), "<tool_call>oops"
    parsed = parse_reply(f"Sure. {good}\n{good}\n{bad}{good}", OFFERED)
    assert parsed.calls == (ToolCall("get_time", {}),) * 3
    assert parsed.text == f"Sure. {bad}"


def streamed(reply, cuts, awaited=None):
    settled = SettledText(NAMES, awaited)
    return "".join(settled.add(reply[a:b]) for a, b in pairwise([0, *sorted(cuts), len(reply)]))


@pytest.mark.parametrize(
    "reply",
    [
        CALL,
        f"```json\n{CALL}\n```",
        f" [{CALL}]\n",
        tagged(f"{{{CALL}}}"),
        tagged(f"{{{CALL}"),
        tagged("{'name': 'set_light', 'arguments': {'room': 'hall', 'on': True}}"),
        tagged(
            "<function=set_light>\n<parameter=room>\nhall\n</parameter>\n<parameter=on>\ntrue\n</parameter>\n</function>"
        ),
        tagged(
            "set_light\n<arg_key>room</arg_key><arg_value>hall</arg_value><arg_key>on</arg_key><arg_value>true</arg_value>"
        ),
        '<function name="set_light"><param name="room">hall</param><param name="on">True</param></function>',
        f"<function=set_light>{ARGUMENTS}</function>",
        f"[TOOL_CALLS][{CALL}]",
        f"[TOOL_CALLS]set_light[ARGS]{ARGUMENTS}",
        f"<|tool_call|>[{CALL}]",
        '[set_light(room="hall", on=True)]',
        "set_light(room='hall', on=true)",
        '<|tool_call_start|>[set_light(room="hall", on=True)]<|tool_call_end|>',
        '```tool_code\nprint(default_api.set_light(room="hall", on=True))\n```',
        gemma("call set_light{on:true,room:<escape>hall<escape>}"),
        '{"name": "set_light", "parameters": {"room": "hall", "on": "true"}}',
        f'{{"tool_calls": [{{"id": "1", "type": "function", "function": {CALL}}}]}}',
        f'{{"action": "set_light", "action_input": {ARGUMENTS}}}',
    ],
)
def test_every_form_gives_the_call_and_none_does_inside_reasoning(reply):
    for before, awaited in [("", None), ("<think>No.</think>", None), ("No.</think>", "</think>")]:
        parsed = parse_reply(before + reply, TYPED, awaited)
        assert parsed.calls == (ToolCall("set_light", {"room": "hall", "on": True}),)
        assert (parsed.text, parsed.malformed, parsed.answer) == (before, (), "")
        assert streamed(before + reply, range(len(before + reply)), awaited) == before
    for before, awaited in [("<think>", None), ("Hm. <think>", None), ("", "</think>"), ("", None)]:
        text = f"{before}{reply} is wrong.</think>\n\nIt is on."
        parsed = parse_reply(text, TYPED, awaited)
        assert (parsed.text, parsed.calls, parsed.malformed) == (text, (), ())
        assert parsed.reasoning.endswith("is wrong.") and parsed.answer.endswith("It is on.")


def test_arguments_are_checked_against_their_schema():
    [fault] = parse_reply(
        tagged('{"name": "set_light", "arguments": {"on": "maybe"}}'), TYPED
    ).malformed
    assert fault.reason == "on: 'maybe' is not of type 'boolean'"
    first, second = parse_reply(f'[{CALL}, {{"name": "get_time"}}]', TYPED).calls
    assert first.id != second.id


def test_ordinary_json_is_not_a_call():
    parsed = parse_reply('{"name": "Ada", "born": 1815}', OFFERED)
    assert (parsed.calls, parsed.malformed) == ((), ())


def random_value(seeded, depth):
    text = "".join(seeded.choices(["a", " ", '"', "\\", "{", "}", ",", ":", "\n", "é", "<"], k=5))
    choices = [text, seeded.randint(-99, 99), seeded.uniform(-1, 1) * 1e-5, True, False, None]
    if depth:
        items = [random_value(seeded, depth - 1) for _ in range(seeded.randint(0, 3))]
        choices += [items, {f"k{index}": item for index, item in enumerate(items)}] * 2
    return seeded.choice(choices)


@pytest.mark.parametrize("name", ["function_gemma", "qwen2"])
def test_what_a_template_writes_is_parsed_back(name, tmp_path):
    prompter, seeded = Prompter(text_cases.write(name, tmp_path)), random.Random(0)
    for _ in range(100):
        call = {"name": "set_light", "arguments": {"a": random_value(seeded, 3)}}
        message = {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}
        text = prompter.tokenizer.decode(prompter.conversation_ids([message]))
        assert parse_reply(text, OFFERED).calls == (ToolCall(**call),)


def test_streamed_text_is_never_taken_back():
    seeded = random.Random(0)
    parts = ["Hi", " ", "\n", "<", "{", "<tool_call>", "</tool_call>", gemma("call:get_time{}")]
    parts += ['{"name": "get_time", "parameters": {}}', "<think>", "</think>"]
    for _ in range(300):
        reply = "".join(seeded.choices(parts, k=4))
        shown = streamed(reply, range(len(reply)))
        assert parse_reply(reply, OFFERED).text.startswith(shown)
        assert streamed(reply, seeded.choices(range(len(reply)), k=2)) == shown
    assert streamed("Hi <b>, [a] `b`", range(15)) == "Hi <b>, [a] `b`"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        TOOLS,
        {"tools": TOOLS},
        [tool["function"] for tool in TOOLS],
        [{"type": "function"} | tool["function"] for tool in TOOLS],
        [
            {"inputSchema" if key == "parameters" else key: value for key, value in f.items()}
            for f in (tool["function"] for tool in TOOLS)
        ],
    ],
)
def test_tool_files_as_people_save_them(tmp_path, content, encoding):
    text = json.dumps(content, indent=2, ensure_ascii=False)
    (tmp_path / "tools.json").write_text(text, encoding=encoding, newline="\r\n")
    assert json.dumps(load_tools(tmp_path / "tools.json")) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b'[\n{"name": "a",}]', "line 2"),
        ('[{"name": "é"}]'.encode("cp1252"), "not UTF-8"),
        (b"[]", "must hold a list"),
        (b'["set_light"]', "Tool 1 .* not an object"),
        (b'[{"name": "a"}, {"function": {}}]', "Tool 2 .* no name"),
        (b'[{"name": "a"}, {"name": "a"}]', "Two tools"),
        (b'{"name": "a", "parameters": ["room"]}', "must be a JSON schema"),
        pytest.param(b" " * (2 << 20), "1 MB", id="huge"),
    ],
)
def test_a_bad_tool_file_is_named_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tools.json").write_bytes(content)
    with pytest.raises(SkdeployError, match=message) as error:
        load_tools(tmp_path / "tools.json")
    assert "tools.json" in str(error.value)
