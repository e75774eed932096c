"""skd_start_text and skd_start_chat: OpenAI's requests, their events, and bad input."""

import json
import random
import shutil
from ctypes import byref, string_at

import pytest

from skdeploy.deploy import connect, generate
from skdeploy.deploy.bundles.bundle import MODULE
from tests.boards.runtime import library as skd
from tests.boards.runtime.library import EFFORT, Refusal, Session, open_model, output
from tests.boards.runtime.test_library import checks_program
from tests.support.bundles import tiny_bundle
from tests.support.shipping import with_file

ROOM = {"type": "object", "properties": {"room": {"enum": ["hall"]}}, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": x, "parameters": ROOM}} for x in ("on", "off")]
CALL = {"id": "a", "type": "function", "function": {"name": "on", "arguments": '{"room": "hall"}'}}
MESSAGES = [
    {"role": "developer", "content": "You switch the lights, and never guess."},
    {"role": "user", "content": [{"type": "text", "text": "Héllo"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "done"},
]
NAMED = {"type": "function", "function": {"name": "off"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": ROOM}}


@pytest.fixture
def session():
    with open_model(tiny_bundle("qwen3").folder) as model:
        yield Session(model)


def events(session):
    while session.event.kind != skd.END:
        skd.call("next", session.handle, byref(session.event))
        yield session.event


def start_chat(session, **request):
    session.event = skd.Event()
    skd.call("start_chat", session.handle, json.dumps({"messages": MESSAGES} | request).encode())


def chat(session, **request):
    start_chat(session, **request)
    return json.loads([*events(session)][-1].result)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_completion_tokens": 5, "max_tokens": 9, "n": 1, "user": "x"}, {"max_tokens": 5}),
        ({"tools": None, "stop": None, "stream": True, "logit_bias": {}, "logprobs": False}, {}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        ({"response_format": FORMAT}, {"schema": ROOM}),
        ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        ({"response_format": {"type": "text"}, "stop": "e"}, {"stop": ["e"]}),
        ({"tools": TOOLS, "tool_choice": NAMED}, {"tools": TOOLS, "tool_choice": "off"}),
        ({"chat_template_kwargs": {"bos_token": "!"}}, {"template_args": {"bos_token": "!"}}),
    ],
)
def test_openai_s_keys_mean_what_the_host_s_options_do(session, theirs, ours):
    result = chat(session, **{"max_tokens": 90} | theirs)
    with connect(tiny_bundle("qwen3"), check=False) as deployment:
        expected = generate(deployment, MESSAGES, **{"max_tokens": 90} | ours)
    for key in ("prompt_ids", "token_ids", "text", "finish_reason", "parsed"):
        assert result[key] == getattr(expected, key)
    assert [len(x["alternatives"]) for x in result["logprobs"]] == [
        len(x.alternatives) for x in expected.logprobs
    ]


def test_events_add_up_to_the_result(session):
    start_chat(session, temperature=3, seed=1, max_tokens=60, ignore_eos=True)
    *pieces, whole = (string_at(x.text, x.text_size).decode() for x in events(session) if x.text)
    assert "".join(pieces) == whole == json.loads(session.event.result)["text"]

    start_chat(session, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    calls = [
        {"name": x.call_name.decode(), "arguments": json.loads(x.call_arguments)}
        | {"id": x.call_id.decode()}
        for x in events(session)
        if x.kind == skd.TOOL_CALL
    ]
    result = json.loads(session.event.result)
    assert len(calls) == 1 and calls == result["tool_calls"]
    assert session.event.prompt_count == len(result["prompt_ids"])
    with pytest.raises(Refusal, match="has no request"):
        skd.call("next", session.handle, byref(session.event))


def test_a_cancelled_reply_has_its_result_and_ids_may_follow(session):
    skd.call("start_text", session.handle, b"Hello", None)
    for count, _ in enumerate(x for x in events(session) if x.kind == skd.TOKEN):
        if count == 2:
            session.cancel()
    result = json.loads(session.event.result)
    assert (result["finish_reason"], len(result["token_ids"])) == ("interrupted", 3)
    assert session.run(result["prompt_ids"], 3).tokens == result["token_ids"]
    assert not session.event.text


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"messages": None}, skd.INVALID, "no messages"),
        ({"n": 2}, skd.INVALID, "n must be 1"),
        ({"logit_bias": {"1": 5}}, skd.INVALID, "logit_bias is not supported"),
        ({"temperature": "1"}, skd.INVALID, "temperature must be a number"),
        ({"max_tokens": 0}, skd.INVALID, "max_tokens must be a whole number, at least 1"),
        ({"seed": 1.5}, skd.INVALID, "seed must be a whole number"),
        ({"top_logprobs": 21}, skd.INVALID, "top_logprobs must be at most 20"),
        ({"response_format": {"type": "xml"}}, skd.INVALID, "json_object or json_schema"),
        ({"tool_choice": {}}, skd.INVALID, "tool_choice must be"),
        ({"raw": True}, skd.INVALID, "which raw skips"),
        ({"system": "x" * 3000}, skd.TOO_LONG, "prompt is too long"),
        ({"system": "x" * 2**20}, skd.TOO_LONG, "limit of 1 MiB"),
    ],
)
def test_a_bad_request_is_named_and_ends_the_one_before(session, request_, status, message):
    start_chat(session)
    with pytest.raises(Refusal, match=message) as refusal:
        start_chat(session, **request_)
    assert refusal.value.status == status
    with pytest.raises(Refusal, match="has no request"):
        next(events(session))


def test_missing_or_damaged_tables_refuse_text_but_not_ids(tmp_path):
    folder = shutil.copytree(tiny_bundle("qwen3").folder, tmp_path / "bundle")

    def assert_refused(path, message):
        with open_model(path) as model:
            with pytest.raises(Refusal, match=message):
                start_chat(Session(model))
            assert len(Session(model).run([5, 6], 2).tokens) == 2

    assert_refused(folder / MODULE, "a bare module has no tables")
    for name, data, message in [
        ("template.table", b"?", "template.table is truncated or damaged"),
        ("settings.table", b'{"version": 99}', "another version of skdeploy; build it again"),
    ]:
        assert_refused(with_file(tiny_bundle("qwen3"), tmp_path / name, name, data).folder, message)
    (folder / "template.table").write_bytes(b"?")
    with pytest.raises(Refusal, match="another size than its manifest"), open_model(folder):
        pass


FULL_REQUESTS = [
    {"messages": MESSAGES, "tools": TOOLS, "tool_choice": NAMED, "think": False, "max_tokens": 80},
    {"messages": "Hi", "system": "Be brief", "response_format": FORMAT, "begin": "{", "top_k": 3}
    | {"seed": 1, "logprobs": True, "top_logprobs": 1, "stop": ["l"], "max_tokens": 12},
    {"messages": MESSAGES[:2], "drop_oldest": True, "repetition_penalty": 1.5, "max_tokens": 2},
    {"messages": MESSAGES[:3], "warm": True, "template_args": {"a": [1]}, "prefix_cache_mb": 0},
]


def run_requests(check, requests, tmp_path):
    (tmp_path / "requests").write_bytes(b"".join(request + b"\0" for request in requests))
    bundle = tiny_bundle("gemma3_text")
    return output(checks_program("address"), check, bundle.folder, tmp_path, 0).split()


def test_each_allocation_of_a_reply_may_fail_and_the_next_try_is_right(tmp_path):
    requests = [json.dumps(request).encode() for request in FULL_REQUESTS]
    assert min(map(int, run_requests("text-allocations", requests, tmp_path))) > 50


def test_fuzzed_requests_never_crash_it(tmp_path):
    pick = random.Random(0)
    values = [None, True, False, 0, -1, 1.5, 2**70, 1e308, "", "é\0", "none", [], [[]], {}, [{}]]
    values += [MESSAGES, TOOLS, ROOM, FORMAT, CALL]
    keys = sorted({key for request in FULL_REQUESTS for key in request} | {"raw", "schema", "n"})

    def changed(value):
        if not value or not isinstance(value, dict | list) or pick.random() < 0.15:
            return pick.choice(values)
        if isinstance(value, list):
            at = pick.randrange(len(value))
            return [*value[:at], changed(value[at]), *value[at + pick.randrange(2) :]]
        key = pick.choice([*value, pick.choice(keys)])
        return value | {key: changed(value.get(key))}

    requests = []
    for _ in range(1500 * EFFORT):
        text = bytearray(json.dumps(changed(pick.choice(FULL_REQUESTS))).encode())
        if pick.random() < 0.2:
            text[pick.randrange(len(text))] = pick.choice(b'\xff\xc3"\\{[,0 ')
        requests.append(bytes(text))
    statuses = run_requests("requests", requests, tmp_path)
    assert len(statuses) == len(requests) and statuses.count("0") > len(requests) // 10
    assert set(map(int, statuses)) <= {0, skd.INVALID, skd.UNSUPPORTED, skd.TOO_LONG}
