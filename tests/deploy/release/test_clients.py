"""The clients that people have, against real SmolLM2 and whisper-tiny behind `serve`."""

import asyncio
from typing import Literal

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info

from skdeploy.deploy import ServerSettings, connect, generate, serve
from tests.support.bundles import smollm2_bundle, whisper_tiny_bundle
from tests.support.needs import need
from tests.support.recordings import encode
from tests.support.serving import Endpoint, user
from tests.support.speech_checkpoints import RATE, speak

QUESTION = "What is the capital of France?"
ORDER = "Turn on the light in the kitchen."


class Light(BaseModel):
    """Switches a room's light."""

    room: Literal["kitchen", "hall"]
    level: int = Field(ge=0, le=9)


@pytest.fixture(scope="module")
def server():
    settings = ServerSettings(listen="127.0.0.1:0", wyoming="127.0.0.1:0", threads=1)
    with serve([smollm2_bundle(), whisper_tiny_bundle()], "local", settings) as running:
        yield Endpoint.of(running)


@pytest.fixture(scope="module")
def expected():
    with connect(smollm2_bundle()) as deployment:
        return generate(deployment, QUESTION, max_tokens=12).text


def test_openai_s_sdk(server, expected):
    need("ffmpeg")
    sdk = server.sdk()
    language, speech = (model.id for model in sdk.models.list())
    asking = {"model": language, "messages": [user(QUESTION)], "max_tokens": 12}
    assert sdk.chat.completions.create(**asking).choices[0].message.content == expected
    parsed = sdk.chat.completions.parse(
        model=language, messages=[user(ORDER)], response_format=Light
    )
    assert isinstance(parsed.choices[0].message.parsed, Light)
    # Home Assistant's probe.
    tool = {"type": "function", "function": {"name": "test", "parameters": {}}}
    assert sdk.chat.completions.create(**asking | {"max_tokens": 3}, tools=[tool]).choices
    heard = sdk.audio.transcriptions.create(model=speech, file=encode(speak(ORDER), "MP3"))
    assert "in the kitchen" in heard.text


def test_langchain(server, expected):
    settings = {"base_url": server.url, "api_key": "none", "model": "any", "max_retries": 0}
    chat = ChatOpenAI(**settings, max_tokens=12)
    assert (
        chat.invoke(QUESTION).content
        == "".join(x.content for x in chat.stream(QUESTION))
        == expected
    )
    longer = ChatOpenAI(**settings, max_tokens=99)
    for method in ("function_calling", "json_schema"):
        assert isinstance(longer.with_structured_output(Light, method=method).invoke(ORDER), Light)
    with pytest.raises(ContextOverflowError):
        chat.invoke("word " * 9000)
    plain = OpenAI(**settings, max_tokens=4, temperature=0)
    assert "Paris" in plain.batch(["One, two,", "The capital of France is"])[1]


def test_pydantic_ai(server, expected):
    async def converse():
        model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=server.url, api_key="none"))
        said = await Agent(model, model_settings={"max_tokens": 12}).run(QUESTION)
        agent = Agent(model, output_type=Light)
        first = await agent.run(ORDER)
        async with agent.run_stream(
            "Now the hall.", message_history=first.all_messages()
        ) as second:
            return said.output, first.output, await second.get_output()

    said, *lights = asyncio.run(converse())
    assert said == expected and all(isinstance(light, Light) for light in lights)


def test_wyoming(server):
    async def converse():
        async with AsyncTcpClient("127.0.0.1", server.wyoming_port) as client:
            await client.write_event(Describe().event())
            info = Info.from_event(await client.read_event())
            chunks = (AudioChunk(RATE, 2, 1, pcm[at : at + 640]) for at in range(0, len(pcm), 640))
            for each in (Transcribe(language="en"), AudioStart(RATE, 2, 1), *chunks, AudioStop()):
                await client.write_event(each.event())
            return info, Transcript.from_event(await client.read_event())

    pcm = encode(speak(ORDER), "RAW", "PCM_16")
    info, transcript = asyncio.run(converse())
    assert len(info.asr[0].models[0].languages) == 99 and "in the kitchen" in transcript.text
