"""Gemma 4's markup, all of which its tokenizer calls special."""

import tokenizers

from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.tool_calls import ToolCall, parse_reply
from skdeploy.export.checkpoint import Checkpoint
from tests.support import checkpoints
from tests.support.text_cases import TOOLS

SPECIAL = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for turn in messages %}{% for call in turn.tool_calls %}"
    "<|tool_call>call:{{ call.function.name }}{}<tool_call|>{% endfor %}{% endfor %}"
)


def test_gemma4_reasons_calls_and_stops_for_the_result(tmp_path):
    path = str(checkpoints.write(tmp_path, "gemma4") / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_special_tokens(SPECIAL)
    backend.save(path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    prompter = Prompter(tmp_path)
    ids = prompter.encode(
        "<|channel>thought\nIt is dark.\n<channel|>"
        '<|tool_call>call:set_light{on:true,room:<|"|>a "b", c<|"|>}<tool_call|><|tool_response>'
    )
    parsed = parse_reply(prompter.tokenizer.decode(ids), TOOLS)
    assert (parsed.reasoning, parsed.answer) == ("It is dark.", "")
    assert parsed.calls == (ToolCall("set_light", {"on": True, "room": 'a "b", c'}),)
    assert ids[-1] in Checkpoint.open(tmp_path).stop_ids
    assert prompter.call_format(TOOLS).name == "Gemma 4"
