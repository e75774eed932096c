"""The board reads stop strings, reasoning and tool calls as the host does."""

import json
import random
import re
from itertools import count, product

import pytest

from skdeploy.deploy.language.options import read_options, rules_for
from skdeploy.deploy.language.question import offered
from skdeploy.deploy.text.call_formats import REASONING
from skdeploy.deploy.text.streaming import SettledText, StopStrings
from skdeploy.deploy.text.tables.calls import call_settings
from skdeploy.deploy.text.tool_calls import parse_reply
from skdeploy.deploy.text.tools import tool_names
from skdeploy.export.errors import SkdeployError
from tests.boards.runtime.library import DAMAGED, EFFORT, INVALID, NO_MEMORY, TOO_LONG
from tests.boards.runtime.reading import prompter, read_on_board
from tests.support import replies
from tests.support.replies import CALL, TYPED, tagged
from tests.support.text_cases import TOOLS

OPENERS = {closer: opener for opener, closer in REASONING.items()}


def read_on_host(request):
    tools, awaited = request.get("tools", []), REASONING.get(request.get("prompt", "").strip())
    stops, settled = StopStrings(request.get("stop", ())), SettledText(tool_names(tools), awaited)
    passed, shown, is_reasoning = [], [], []
    for piece in request["pieces"]:
        was_reasoning = settled.awaited is not None
        passed.append(
            ("" if passed else request.get("begin", "")) + stops.add(piece, is_last=False)
        )
        shown.append(settled.add(passed[-1]))
        is_reasoning.append(was_reasoning or settled.awaited is not None)
        if stops.has_stopped:
            break
    else:
        passed.append(stops.add("", is_last=True))
    parsed = parse_reply("".join(passed), tools, awaited)
    return {
        "shown": shown,
        "is_reasoning": is_reasoning,
        "text": parsed.text,
        "reasoning": parsed.reasoning,
        "answer": parsed.answer,
        "calls": json.dumps([[call.name, call.arguments] for call in parsed.calls]),
        "malformed": [call.text for call in parsed.malformed],
    }


def compare(requests):
    results = read_on_board(requests)
    for request, result in zip(requests, results, strict=True):
        expected = read_on_host(request)
        assert "error" not in result, request
        comparable = result | {
            "calls": json.dumps([[call["name"], call["arguments"]] for call in result["calls"]]),
            "malformed": [call["text"] for call in result["malformed"]],
        }
        assert {key: comparable[key] for key in expected} == expected, request
        assert "".join(result["shown"]) + result["rest"] == result["text"]
    return results


@pytest.mark.parametrize("name", replies.REPORTED)
def test_a_reported_reply_gives_its_right_value_in_any_pieces(name):
    reply, awaited, calls = replies.REPORTED[name]
    cuts = [[reply], list(reply), *([reply[:at], reply[at:]] for at in range(len(reply)))]
    prompt = OPENERS.get(awaited, "") + "\n"
    for result in read_on_board([{"tools": TYPED, "prompt": prompt, "pieces": x} for x in cuts]):
        assert [(call["name"], call["arguments"]) for call in result["calls"]] == calls
        assert "".join(result["shown"]) + result["rest"] == ("" if calls else reply)
        assert not result["malformed"]


def test_every_form_gives_its_call_with_an_id_of_its_own():
    forms = [*replies.FORMS, tagged(CALL) * 50]
    for result in compare([{"tools": TYPED, "pieces": list(form)} for form in forms]):
        ids = {call["id"] for call in result["calls"]}
        assert len(ids) == len(result["calls"]) > 0
        assert all(re.fullmatch("[0-9a-f]{9}", each) for each in ids)


def test_seeded_replies_are_read_as_on_the_host():
    pick, requests = random.Random(0), []
    for _ in range(3000 * EFFORT):
        reply = replies.generate(pick)
        request = {"pieces": [reply] if pick.random() < 0.3 else replies.cut(pick, reply)}
        request["tools"] = pick.choice([TYPED] * 6 + [TYPED[1:], []])
        request["prompt"] = pick.choice([""] * 8 + ["<think>\n", "[THINK]"])
        if pick.random() < 0.2:
            starts = pick.choices(range(len(reply) + 1), k=3)
            stops = [reply[at : at + pick.randint(1, 9)] + pick.choice(["", "é"]) for at in starts]
            request["stop"] = list(filter(None, stops))
        if pick.random() < 0.1:
            request["begin"] = pick.choice(["<tool_call>", "<think>", "<", "Hi "])
        requests.append(request)
    results = compare(requests)
    for key in ("calls", "malformed", "reasoning"):
        assert sum(bool(result[key]) for result in results) > len(results) / 8


def test_seeded_values_are_read_as_on_the_host():
    pick = random.Random(0)
    texts = [f"get_time(a={replies.loose_value(pick)})" for _ in range(1500 * EFFORT)]
    results = compare([{"tools": TYPED, "pieces": [text]} for text in texts])
    assert len(results) / 4 < sum(bool(result["calls"]) for result in results) < len(results)


def test_long_hostile_replies_are_read_to_their_end():
    texts = [start + part * (20_000 // len(part)) for start, part in replies.HOSTILE]
    compare([{"tools": TYPED, "pieces": [text]} for text in texts])


@pytest.mark.parametrize("family", ["qwen2", "function_gemma", "llama3", "smollm2"])
def test_the_rules_are_those_of_the_host(family):
    schema = {"type": "array", "items": {"enum": ["é", 1.5]}}
    choices = [None, "auto", "none", "required", tool_names(TOOLS)[0], "other"]
    cases = list(
        product([[], TOOLS], choices, [None, {"schema": schema}], [None, *REASONING.values()])
    )
    requests = [
        {"tools": tools, "schema": schema, "prompt": OPENERS.get(awaited, "<think>.")}
        | ({"tool_choice": choice} if choice else {})
        for tools, choice, schema, awaited in cases
    ]
    for case, result in zip(cases, read_on_board(requests, family), strict=True):
        tools, choice, schema, awaited = case
        options = read_options({"tool_choice": choice, "schema": schema})
        try:
            rules = rules_for(options, prompter(family), offered(tools, options), awaited)
        except SkdeployError:
            assert result["status"] == INVALID and "tool choice" in result["error"]
            continue
        for key in ("schema", "reply_form"):
            expected = json.loads(getattr(rules, key) or "null")
            assert json.loads(result.get(key, "null")) == expected, case


def test_parallel_calls_can_be_forbidden():
    request = {"tools": TYPED, "tool_choice": "required"}
    results = read_on_board([request, request | {"forbids_parallel_calls": True}])
    assert [json.loads(result["reply_form"])["parallel"] for result in results] == [True, False]


def test_input_past_a_limit_is_refused_with_its_cause():
    many = [{"function": {"name": f"f{number}"}} for number in range(513)]
    cases = [
        ({"stop": ["a"] * 65}, TOO_LONG, "limit of 64"),
        ({"stop": "é" * 257}, TOO_LONG, "limit of 256"),
        ({"stop": [""]}, INVALID, "not empty"),
        ({"stop": 1}, INVALID, "a string"),
        ({"tools": many}, TOO_LONG, "limit of 512"),
        ({"tools": [{"function": {"name": "f" * 257}}]}, TOO_LONG, "limit of 256"),
        ({"pieces": ["a", "a" * 2**20]}, TOO_LONG, "limit of 1 MiB"),
        ({"pieces": [[0xC3]]}, INVALID, "UTF-8"),
        ({"pieces": [[0xED, 0xA0, 0x80]]}, INVALID, "UTF-8"),
        ({"settings": None}, DAMAGED, "call formats"),
    ]
    results = read_on_board([request for request, _, _ in cases])
    for (_, status, cause), result in zip(cases, results, strict=True):
        assert result["status"] == status and cause in result["error"]


def test_damaged_settings_do_no_harm():
    pick, requests = random.Random(0), []
    for _ in range(200 * EFFORT):
        settings = call_settings(prompter())
        for key in pick.sample([key for key in settings if key != "format"], 2):
            texts, at = settings[key], pick.randrange(len(settings[key]) + 1)
            others = ["", "", "<", "{", " ", "`", "</think>", "<tool_call>", None]
            texts[at : at + pick.choice([0, 1, 1, 1, 99])] = [pick.choice(others)]
        pieces = replies.cut(pick, replies.generate(pick))
        requests.append({"settings": settings, "tools": TYPED, "pieces": pieces})
    assert {result.get("status") for result in read_on_board(requests)} == {None, DAMAGED}


def test_any_allocation_may_fail():
    schema = {"items": {"pattern": "^a+$"}, "uniqueItems": True}
    both = [
        {"tools": TYPED, "stop": "!", "pieces": [*replies.FORMS[11:14], "<tool_call>oops"]},
        {"schema": schema, "pieces": ['["a", "aa"]']},
    ]
    for request in both:
        *failed, last = read_on_board([request | {"allocations": n} for n in range(500)])
        first = next(n for n in count() if "error" not in failed[n])
        assert {result["status"] for result in failed[:first]} == {NO_MEMORY}
        assert all(result == last for result in failed[first:])
