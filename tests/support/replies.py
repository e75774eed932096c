"""Replies with tool calls: the forms that models write, and seeded mixtures of their parts."""

import re
from itertools import pairwise

NAMES = ["set_light", "get_time"]
PROPERTIES = {"room": {"type": "STRING", "required": True}, "on": {"type": "bool"}}
TYPED = [
    {"function": {"name": "set_light", "parameters": {"type": "dict", "properties": PROPERTIES}}},
    {"function": {"name": "get_time"}},
]
ARGUMENTS = '{"room": "hall", "on": true}'
CALL = f'{{"name": "set_light", "arguments": {ARGUMENTS}}}'
LIGHT, TIME = ("set_light", {"room": "hall", "on": True}), ("get_time", {})


def gemma(body):
    return f"<start_function_call>{body}<end_function_call>"


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


_CODER = tagged(
    "<function=set_light>\n<parameter=room>\nhall\n</parameter>\n"
    "<parameter=on>\ntrue\n</parameter>\n</function>"
)
_MINICPM = '<function name="set_light"><param name="room">hall</param>{}</function>'

# Each of these is the call LIGHT.
FORMS = [
    CALL,
    f"```json\n{CALL}\n```",
    f" [{CALL}]\n",
    tagged(CALL),
    tagged(f"```json\n{CALL}\n```"),
    tagged(f"{{{CALL}}}"),
    tagged(f"{{{CALL}"),
    tagged(CALL.replace("{", "{{").replace("}", "}}")),
    tagged("{'name': 'set_light', 'arguments': {'room': 'hall', 'on': True}}"),
    tagged('{name: "set_light", arguments: {room: "h\\u0061ll", on: true,},}'),
    tagged('{"name": "set_light", "arguments": "{\\"room\\": \\"hall\\", \\"on\\": true}"}'),
    _CODER,
    tagged(
        "set_light\n<arg_key>room</arg_key>\n<arg_value>hall</arg_value>"
        "<arg_key>on</arg_key><arg_value>true</arg_value>"
    ),
    _MINICPM.format('<param name="on">True</param>'),
    f"<function=set_light>{ARGUMENTS}</function>",
    f"[TOOL_CALLS][{CALL}]",
    f"[TOOL_CALLS]set_light[ARGS]{ARGUMENTS}",
    f"<|tool_call|>[{CALL}]",
    f"set_light{ARGUMENTS}",
    '[set_light(room="hall", on=True)]',
    "set_light(room='hall', on=true)",
    '<|tool_call_start|>[set_light(room="hall", on=True)]<|tool_call_end|>',
    '```tool_code\nprint(default_api.set_light(room="""hall""", on=(True)))\n```',
    gemma("call:set_light{on:true,room:<escape>hall<escape>}"),
    '<|tool_call>call:set_light{on:true,room:<|"|>hall<|"|>}<tool_call|>',
    '{"name": "set_light", "parameters": {"room": "hall", "on": "true"}}',
    f'{{"tool_calls": [{{"id": "1", "type": "function", "function": {CALL}}}]}}',
    f'{{"action": "set_light", "action_input": {ARGUMENTS}}}',
    f'{{"tool_name": "functions.set_light", "args": {ARGUMENTS}}}',
]

# Faults that users of other runtimes have reported: the reply, the closer of reasoning that the
# prompt has opened, and the calls. A reply with calls has no text, and any other is all text.
REPORTED = {
    "think-prefilled-call": (
        f"I could send {tagged(CALL)} but it is on.\n</think>\n\nIt is already on.",
        "</think>",
        [],
    ),
    "xml-call-stripped": (_MINICPM.format(""), None, [("set_light", {"room": "hall"})]),
    "xml-call-unparsed": (_CODER, None, [LIGHT]),
    "bare-json-arguments": (CALL, None, [LIGHT]),
    "fenced-json": (f"```json\n{CALL}\n```", None, [LIGHT]),
    "array-of-calls": (f'[{CALL}, {{"name": "get_time", "arguments": {{}}}}]', None, [LIGHT, TIME]),
    "pythonic-call": ('[set_light(room="hall", on=True)]', None, [LIGHT]),
    "functiongemma-call-space": (
        gemma("call set_light{on:true,room:<escape>hall<escape>}"),
        None,
        [LIGHT],
    ),
    "doubled-braces": (tagged(f"{{{CALL}}}"), None, [LIGHT]),
    "boolean-as-string": (
        '{"name": "set_light", "parameters": {"room": "hall", "on": "false"}}',
        None,
        [("set_light", {"room": "hall", "on": False})],
    ),
    "json-that-is-no-call": ('{"name": "oak", "height_m": 20}', None, []),
}

# What a slow reader would go over again and again: a beginning, and what repeats after it.
HOSTILE = [
    *(("", part) for part in (" ", "[", "<", "</think>", "<think></think>", "<tool_call>", "to=")),
    ("set_light", " "),
    ("name", " "),
    ("<tool_call>", ':"\\"'),
    ("<tool_call>", ": "),
    ("", "<tool_call>:'<escape>"),
    ("[TOOL_CALLS]get_time", "<parameter=a>"),
    ("[TOOL_CALLS]get_time", "<parameter=a></parameter>"),
    ("[TOOL_CALLS]call:get_time{", "a:1,"),
    ("[TOOL_CALLS]", "a "),
    ("get_time(a=", "1"),
    ('{"name":', '"get_time"'),
]

_WHOLE = [*FORMS, *(reply for reply, _, _ in REPORTED.values()), tagged("get_time")]
_PART = re.compile(r"</?[\w|]+[>=]|\[/?[A-Z_]+\]|```|\w+|.", re.DOTALL)
_PARTS = sorted({part for reply in _WHOLE for part in _PART.findall(reply)})
_PARTS += ["é", "🙂", "\t", "\r", "\0", ";", "-", "1.50", "-0", "1e999", "null", "None", "TO", "<t"]
_PARTS += ["\\ud83d", "\\ude42", "\\x41", "\\U0001f642", "\\n", "\\d", "\\0", "'''", "[1, [2]]"]
_BETWEEN = ["Hi", " ", "\n", "\n\n", "<think>", "</think>", "[THINK]", "[/THINK]", "<", "[", "{"]
_BETWEEN += ["<|channel>thought\n", "<channel|>"]


def _damaged(pick, reply):
    parts = _PART.findall(reply)
    for _ in range(pick.choice([0, 0, 1, 1, 2, 4])):
        at = pick.randrange(len(parts) + 1)
        parts[at : at + pick.choice([0, 0, 1, 1, 3, 99])] = pick.choices(
            _PARTS, k=pick.randrange(3)
        )
    return "".join(parts)


def generate(pick):
    """Returns a reply of whole calls, damaged ones, text and reasoning."""
    return "".join(
        _damaged(pick, pick.choice(_WHOLE)) if pick.random() < 0.6 else pick.choice(_BETWEEN)
        for _ in range(pick.choice([1, 1, 2, 3, 5]))
    )


def cut(pick, reply):
    """Returns the reply in pieces: a few, or many, and some of them empty."""
    cuts = pick.choices(range(len(reply) + 1), k=pick.choice([1, 3, len(reply)]))
    return [reply[a:b] for a, b in pairwise([0, *sorted(cuts), len(reply)])]


_SCALARS = ["0", "-0", "12", "1.50", "1e3", "-2E-400", "1" * 30, "1.", "01", "None", "true", "x"]
_IN_STRINGS = [
    *"ab é🙂\"'\n\0<",
    *("\\" + x for x in "\"'\\/bnda0\n"),
    "\\u00e9",
    "\\ud83d",
    "\\x4",
]
_IN_STRINGS += ["\\ud83d\\ude42", "\\xe9", "\\U0001f642", "\\U00110000", "</think>"]


def loose_value(pick, depth=3):
    """Returns a value in a mixture of JSON, Python and FunctionGemma's syntax, or nearly one."""
    kind = pick.randrange(5 if depth else 2)
    if kind == 0:
        return pick.choice(_SCALARS)
    if kind == 1:
        quote = pick.choice(['"', "'", '"""', "'''", "<escape>"])
        return quote + "".join(pick.choices(_IN_STRINGS, k=pick.randrange(4))) + quote
    items = [loose_value(pick, depth - 1) for _ in range(pick.randrange(3))]
    opener, closer = pick.choice(["[]", "()", "{}", "{}", ("{{", "}}")])
    if "{" in opener:
        items = [pick.choice(["a", "b c ", '"a"', "'é'", "1"]) + ":" + item for item in items]
    return opener + pick.choice([",", " , "]).join(items) + pick.choice(["", "", " ", ","]) + closer
