"""Tool files, and the calls in a reply."""

import ast
import json
import pickle
import random

import pytest

from skdeploy.deploy.text.call_values import Reader
from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.streaming import SettledText
from skdeploy.deploy.text.tool_calls import ToolCall, parse_reply
from skdeploy.deploy.text.tools import load_tools
from skdeploy.export.errors import SkdeployError
from tests.support import replies, text_cases
from tests.support.replies import CALL, NAMES, TYPED, gemma, tagged
from tests.support.text_cases import TOOLS

OFFERED = [{"function": {"name": name}} for name in NAMES]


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
        ('{"name": "set_light", "parameters": {"a": "</think>"}}', {"a": "</think>"}),
        (f"set_light(a={tagged('get_time')!r})", {"a": tagged("get_time")}),
        ('<function=set_light><parameter=a>5"</parameter></function>', {"a": '5"'}),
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
        (gemma("call:set_light{}}"), "expected a call"),
        (gemma("call:open_door{}"), "no tool called 'open_door'"),
        pytest.param(gemma("call:set_light{a:" + "[" * 5000), "limit of 60", id="deep"),
        (tagged("{name: set_light}"), "expected a value"),
        ("[set_light('hall')]", "expected `=`"),
        ("[set_light(room=open('/x'))]", "expected a value"),
        ("I will call set_light(room='hall') now.", "not a call alone"),
        (f"Sure: {CALL}", "not a call alone"),
        ("Action: set_light\nAction Input: hall", "not a call alone"),
        ('{"set_light": {"room": "hall"}}', "with a name"),
        ("<function=set_light><parameter=room>hall</function>", "does not end with </parameter>"),
        (tagged(""), "empty"),
        (tagged('{"name": "set_light", "arguments": [1]}'), "not an object"),
        (tagged('{"name": "set_light", "room": "hall"}'), "expected `arguments`"),
        (tagged('{"name": "set_light", "arguments": {"a": NaN}}'), "expected a value"),
        ('{"name": "set_light", "parameters": {"a": ', "expected a value"),
        ("[TOOL_CALLS]set_light", "expected arguments"),
        ('[set_light(room="hall")', "expected `]`"),
        ('{"command": "set_light", "room": "hall"}', "with a name"),
        ('<invoke name="set_light"></invoke>', "not a call alone"),
        ('set_light\n```json\n{"room": "hall"}\n```', "not a call alone"),
        ("get_time(a=1e999)", "too large"),
        ('get_time(a="\\ud83d")', "surrogate"),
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


def streamed(pieces, awaited=None):
    return "".join(map(SettledText(NAMES, awaited).add, pieces))


@pytest.mark.parametrize("name", replies.REPORTED)
def test_a_reported_reply_gives_its_right_value_in_any_pieces(name):
    reply, awaited, calls = replies.REPORTED[name]
    parsed = parse_reply(reply, TYPED, awaited)
    assert [(call.name, call.arguments) for call in parsed.calls] == calls
    assert (parsed.text, parsed.malformed) == ("" if calls else reply, ())
    shown = streamed(reply, awaited)
    assert parsed.text.startswith(shown)
    assert {streamed([reply[:at], reply[at:]], awaited) for at in range(len(reply))} == {shown}


@pytest.mark.parametrize("reply", replies.FORMS)
def test_every_form_gives_the_call_and_none_does_inside_reasoning(reply):
    closed = [("No.</think>", "</think>"), ("No.</think>", None)]
    for before, awaited in [("", None), ("<think>No.</think>", None), *closed]:
        parsed = parse_reply(before + reply, TYPED, awaited)
        assert parsed.calls == (ToolCall("set_light", {"room": "hall", "on": True}),)
        assert (parsed.text, parsed.malformed, parsed.answer) == (before, (), "")
        assert streamed(before + reply, awaited) == before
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


def test_values_are_read_as_json_and_python_read_them():
    seeded = random.Random(0)
    for _ in range(300):
        value = [random_value(seeded, 3), "🙂\x7f\U000e0001'", (), (1,), (1, 2)]
        for text, read in [(json.dumps(value), json.loads), (repr(value), ast.literal_eval)]:
            assert json.dumps(Reader(text).value()) == json.dumps(read(text))


def test_streamed_text_is_never_taken_back():
    seeded = random.Random(0)
    for _ in range(1000):
        reply, awaited = replies.generate(seeded), seeded.choice([None, None, "</think>"])
        shown = streamed(reply, awaited)
        assert parse_reply(reply, OFFERED, awaited).text.startswith(shown), reply
        assert streamed(replies.cut(seeded, reply), awaited) == shown, reply
    assert streamed("Hi <b>, [a] `b`") == "Hi <b>, [a] `b`"


@pytest.mark.parametrize(("start", "repeated"), replies.HOSTILE)
def test_a_long_hostile_reply_is_read_to_its_end(start, repeated):
    reply = start + repeated * (50_000 // len(repeated))
    parsed = parse_reply(reply, OFFERED)
    assert parsed.calls or parsed.text == reply
    assert parsed.text.startswith(streamed([reply]))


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


@pytest.mark.parametrize("opening", ["<think>", "Text", "<tool_call>"])
def test_streaming_keeps_none_of_a_long_reply_to_scan_again(opening):
    settled, sizes = SettledText(NAMES, None), set()
    settled.add(opening)
    for _ in range(8):
        for _ in range(1000):
            settled.add(" a <b")
        sizes.add(len(pickle.dumps(settled)))
    assert len(sizes) == 1
