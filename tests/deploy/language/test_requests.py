"""Messages, stop strings, template arguments, a chat that is full, and batches."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from skdeploy.deploy import Chat, SkdeployError, connect, generate, stream
from skdeploy.deploy.cli.batch import read_lines
from skdeploy.deploy.text.detokenizer import Detokenizer
from skdeploy.deploy.text.streaming import StopStrings
from skdeploy.deploy.text.tokenizer import Tokenizer
from tests.support.bundles import tiny_bundle
from tests.support.command import skdeploy
from tests.support.talking import lossless_bundle, scripted_bundle
from tests.support.tiny_tokenizers import CHAT_TEMPLATE

SYSTEM = "You answer briefly and never guess. " * 2


def test_a_stop_string_ends_the_text_however_it_is_cut():
    pick = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(pick.choices("ab", k=n)) for n in (12, 3, 5))
        first = next((n for n in range(13) if text[:n].endswith(tuple(stops))), None)
        expected = (
            text if first is None else min((text[:first].removesuffix(x) for x in stops), key=len)
        )
        cuts, cutter, shown = [0, *sorted(pick.sample(range(12), 4)), 12], StopStrings(stops), ""
        for start, end in pairwise(cuts):
            if not cutter.has_stopped:
                shown += cutter.add(text[start:end], is_last=end == 12)
        assert shown == expected


def test_a_stop_string_stops_the_device_and_is_never_streamed():
    with connect(scripted_bundle()) as deployment, stream(deployment, "6", stop="k\ntock") as reply:
        assert [token.text for token in reply] == ["tic", ""]
        assert (reply.result().text, reply.result().finish_reason) == ("tic", "stop")


def test_bytes_that_make_no_character_are_streamed_as_they_come():
    tokenizer = Tokenizer(tiny_bundle("qwen3").folder)
    detokenizer, [lead, *rest] = Detokenizer(tokenizer), tokenizer.encode("🙂")
    pieces = [detokenizer.add(token) for token in [lead] * 50 + rest]
    assert "".join(pieces) == "\ufffd" * 49 + "🙂" and all(pieces[3:50])


def test_messages_give_the_prompt_of_their_text_and_share_its_prefix():
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": parts}]
    with connect(tiny_bundle()) as deployment:
        first = generate(deployment, messages, max_tokens=1)
        deployment.end_runtime()
        second = generate(deployment, "Hello", system=SYSTEM, max_tokens=1)
        assert second.prompt_ids == first.prompt_ids and second.cached_tokens > 40
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}]
        for bad, cause in [(image, "image_url"), ([messages], "no role"), (7, "must be a string")]:
            with pytest.raises(SkdeployError, match=cause):
                generate(deployment, bad)


def test_a_template_takes_arguments_and_may_open_the_reasoning(tmp_path):
    template = CHAT_TEMPLATE + "{{ mood }}{{ '<think>\n' if enable_thinking is not false }}"
    with connect(
        lossless_bundle("llama", tmp_path / "bundle", template), check=False
    ) as deployment:
        decode = Tokenizer(deployment.bundle.folder).decode
        thinking = generate(deployment, "Hi", max_tokens=5, begin="So")
        assert thinking.reasoning.startswith("So") and thinking.answer == ""
        result = generate(
            deployment, "Hi", max_tokens=5, think=False, template_args={"mood": "calm", "x1": 1}
        )
        assert decode(result.prompt_ids).endswith("calm") and result.answer == result.text
        assert result.warnings == ["The model's chat template does not read x1."]


def test_a_full_chat_can_drop_its_oldest_turns():
    with (
        connect(tiny_bundle()) as deployment,
        Chat(deployment, system=SYSTEM, max_tokens=2, drop_oldest=True) as chat,
    ):
        results = [chat.send(f"{number} " + "x" * 300) for number in range(20)]
    assert [x["role"] for x in chat.messages[:2]] == ["system", "user"]
    assert chat.messages[-2]["content"].startswith("19") and len(chat.messages) > 6
    assert 2 < sum(bool(result.warnings) for result in results) < 10


def test_a_batch_answers_each_good_line_and_reports_each_bad_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training = [{"role": "user", "content": "2"}, {"role": "assistant", "content": "Bye"}]
    lines = ['"2"', "", "{oops", {"messages": training, "id": 7}, {"prompt": "6", "stop": "tock"}]
    lines += [{"prompt": "2", "temprature": 1}, {"prompt": "7"}, {"prompt": "3"}]
    lines[4] |= {"max_tokens": 9.0, "seed": 7.0}
    text = "\r\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    Path("batch.jsonl").write_bytes(text.encode("utf-8-sig") + b'\n"caf\xe9"\n')
    Path("tools.json").write_text('{"name": "set_light"}')
    Path("skdeploy.toml").write_text('tools = "tools.json"\nlanguage = "de"\nlogprobs = 1\n')
    done = skdeploy("run", "--bundle", scripted_bundle().folder, "--batch", "batch.jsonl", status=1)
    results = {each["line"]: each for each in map(json.loads, done.stdout.splitlines())}
    assert [number for number, each in results.items() if "error" in each] == [3, 6, 7, 9]
    assert [results[number]["text"] for number in (1, 4, 5)] == ["Bye", "Bye", "tick\n"]
    assert results[4]["given"] == {"id": 7, "expected": training[1]}
    assert results[8]["tool_calls"][0]["arguments"] == {"room": "hall", "level": 2}
    assert results[1]["logprobs"][0]["alternatives"][0]["text"] == "Bye"


@pytest.mark.parametrize(
    ("text", "cause"), [("\n", "no requests"), (json.dumps(["1", "2"], indent=1), "indented JSON")]
)
def test_a_file_that_is_no_batch_is_refused_whole(tmp_path, text, cause):
    (tmp_path / "batch.jsonl").write_text(text)
    with pytest.raises(SkdeployError, match=cause):
        next(read_lines(tmp_path / "batch.jsonl"))
