"""`skd serve`'s completions under ASan, through OpenAI's SDK and beside the host's replies."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from skdeploy.deploy import connect, generate
from tests.support.bundles import tiny_bundle
from tests.support.servers import wait_until
from tests.support.serving import CHAT, chat_body, post, skd_serve, user
from tests.support.talking import scripted_bundle

LIGHT = {"type": "object", "properties": {"room": {"type": "string"}, "level": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "set_light", "parameters": LIGHT}},
    {"type": "function", "function": {"name": "get_time"}},
]
ENDLESS = "6"


@pytest.fixture(scope="module")
def tiny():
    with skd_serve([tiny_bundle()]) as server:
        yield server


@pytest.fixture(scope="module")
def scripted():
    with skd_serve([scripted_bundle()], "--queue=2") as server:
        yield server


def whole_and_streamed(server, messages, **options):
    """Returns the response, once the SDK has put the same together from a stream."""

    def essence(completion):
        [choice], usage = completion.choices, completion.usage
        message = choice.message
        calls = [(x.function.name, x.function.arguments) for x in message.tool_calls or []]
        said = message.content or None, getattr(message, "reasoning_content", None), calls
        scores = choice.logprobs and choice.logprobs.content
        return said, scores, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens

    create, state = server.sdk().chat.completions.create, ChatCompletionStreamState()
    whole = create(model="any", messages=messages, **options)
    usage = {"include_usage": True}
    chunks = list(
        create(model="any", messages=messages, stream=True, stream_options=usage, **options)
    )
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in chunks[:-1]) == 1
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert essence(state.current_completion_snapshot) == essence(whole)
    return whole


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7, "top_p": 0.9, "seed": 5}, {"frequency_penalty": 1.5, "stop": ["e"]}],
)
def test_a_reply_equals_the_host_s(tiny, options):
    messages = [{"role": "developer", "content": "Be brief."}, user("Héllo 🙂")]
    with connect(tiny_bundle()) as deployment:
        expected = generate(deployment, messages, max_tokens=20, **options)
    reply = whole_and_streamed(tiny, messages, max_completion_tokens=20, **options)
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == expected.finish_reason
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert usage == (len(expected.prompt_ids), len(expected.token_ids))
    assert (reply.model, reply.system_fingerprint) == (
        tiny_bundle().manifest.model,
        tiny_bundle().id,
    )


def test_log_probabilities_equal_the_host_s(tiny):
    with connect(tiny_bundle()) as deployment:
        expected = generate(deployment, "Hi", max_tokens=5, logprobs=2).logprobs
    reply = whole_and_streamed(tiny, [user("Hi")], max_tokens=5, logprobs=True, top_logprobs=2)
    scores = reply.choices[0].logprobs.content
    assert [x.logprob for x in scores] == pytest.approx([x.logprob for x in expected])
    assert all(len(x.top_logprobs) == 2 and x.top_logprobs[0].token == x.token for x in scores)
    assert all(x.bytes in (None, list(x.token.encode())) for x in scores)


def test_plain_completions_take_a_list_of_prompts(tiny):
    prompts, create = ["Once", "upon a time"], tiny.sdk().completions.create
    with connect(tiny_bundle()) as deployment:
        expected = [generate(deployment, x, raw=True, max_tokens=16).text for x in prompts]
    reply = create(model="any", prompt=prompts, logprobs=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert len(reply.choices[1].logprobs.tokens) == len(reply.choices[1].logprobs.top_logprobs) > 0
    # The SDK's own type wants a finish_reason in every chunk, which OpenAI's chunks lack too.
    lenient = openai.OpenAI(base_url=tiny.url, api_key="none").completions
    texts = ["", ""]
    for chunk in lenient.create(model="any", prompt=prompts, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_calls_reasoning_and_split_characters(scripted):
    def message(prompt, **options):
        [choice] = whole_and_streamed(scripted, [user(prompt)], **options).choices
        assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
        return choice.message

    assert message("1").content == "Hello🙂"
    called = message("3", tools=TOOLS)
    assert called.content is None
    assert json.loads(called.tool_calls[0].function.arguments) == {"room": "hall", "level": 2}
    called = message("4", tools=TOOLS)
    assert (called.content, called.tool_calls[0].function.arguments) == ("Sure.", "{}")
    thought = message("8")
    assert (thought.reasoning_content, thought.content) == ("Hm.", "Yes")


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_before_any_streaming(tiny, stream):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as raised:
        tiny.sdk().chat.completions.create(model="any", messages=[user("x " * 9999)], stream=stream)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        tiny.sdk().completions.create(model="any", prompt=["a", "x " * 9999], stream=stream)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON"),
        (b"[]", "object"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "UTF-8"),
        (b"{}", "no messages"),
        (chat_body("Hi", n=2), "n must be 1"),
        (chat_body("Hi", stream="yes"), "stream must be"),
        (chat_body([{"type": "image_url", "image_url": {"url": "x"}}]), "text"),
        (chat_body("Hi", tools=TOOLS, tool_choice={"function": {"name": "fly"}}), "fly"),
    ],
)
def test_bad_input_gets_400_and_its_cause(tiny, body, cause):
    status, _, answer = tiny.request("POST", CHAT, body)
    error = json.loads(answer)["error"]
    assert status == 400 and error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"]


def test_null_is_absent_and_a_limit_is_clamped(tiny):
    nulls = dict.fromkeys(["tools", "stop", "stream", "stream_options", "logprobs", "seed"])
    body = chat_body("Hi", max_tokens=10**6, ignore_eos=True, warm=True, unknown=1, **nulls)
    usage = json.loads(tiny.request("POST", CHAT, body)[2])["usage"]
    assert usage["total_tokens"] == tiny_bundle().manifest.max_positions


def test_a_reply_that_breaks_its_schema_or_the_model_is_an_error(scripted):
    create = scripted.sdk().chat.completions.create
    schema = {"name": "x", "schema": {"enum": [4, 5], "multipleOf": 3}}
    with pytest.raises(openai.UnprocessableEntityError):
        format = {"type": "json_schema", "json_schema": schema}
        create(model="any", messages=[user("1")], response_format=format)
    parameters = {"properties": {"a": schema["schema"]}, "required": ["a"]}
    with pytest.raises(openai.UnprocessableEntityError):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        create(model="any", messages=[user("1")], tools=tools, tool_choice="required")
    with pytest.raises(openai.InternalServerError, match="NaN"):
        create(model="any", messages=[user("7")])
    stream = create(model="any", messages=[user("7")], stream=True)
    with pytest.raises(openai.APIError, match="NaN"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_queue_up_to_a_bound_and_a_hang_up_cancels(scripted, stream):
    hang_ups, links = scripted.metric("hang_ups_total"), []
    for prompt in ("x" * 30_000 + ENDLESS, ENDLESS, "2"):
        links.append(scripted.connect())
        links[-1].sendall(post(CHAT, chat_body(prompt, stream=stream), "Connection: close"))
        wait_until(lambda: scripted.active == len(links), "the request has joined the queue")
    status, headers, _ = scripted.request("POST", CHAT, chat_body("2"))
    assert (status, headers["Retry-After"]) == (429, "1")
    assert scripted.request("GET", "/health")[0] == 200 and scripted.sdk().models.list().data
    links[1].close()
    wait_until(lambda: scripted.active == 2, "the waiting request has left")
    links[0].close()
    with links[2], links[2].makefile("rb") as answer:
        assert b"Bye" in answer.read()
    assert scripted.metric("hang_ups_total") == hang_ups + 2


@pytest.mark.parametrize("streamed", [False, True])
def test_side_requests_leave_a_chat_s_cache(tiny, streamed):
    def usage(messages, stream=False):
        options = {"stream": stream, "stream_options": {"include_usage": True}, "max_tokens": 2}
        answer = tiny.request("POST", CHAT, json.dumps({"messages": messages} | options))[2]
        return json.loads(answer.split(b"data: ")[-2] if stream else answer)["usage"]

    messages = [user(f"{streamed}: a long question")]
    last = usage(messages, stream=True)
    for turn in range(2):
        for side in range(9):
            usage([user(f"Title {side}")], stream=streamed and turn == 1)
        messages += [{"role": "assistant", "content": "Yes"}, user("Why?")]
        now = usage(messages)
        assert now["prompt_tokens_details"]["cached_tokens"] >= last["prompt_tokens"] - 1
        last = now


def test_sigterm_ends_a_reply_with_an_error_and_no_prompt_is_logged():
    log = []
    with skd_serve([scripted_bundle()], log=log) as server:
        server.request("POST", CHAT, chat_body("secret", tool_choice="secret"))
        messages = [user(f"secret{ENDLESS}")]
        stream = server.sdk().chat.completions.create(model="any", messages=messages, stream=True)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
    assert "secret" not in "".join(log)
