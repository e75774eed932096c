"""The host's answers, with which the board's tokenizer and template are compared.

Each is a line of JSON. boards/runtime/engine/text_answers.c reads them.
"""

import json
from typing import Any

from ...export.errors import SkdeployError
from ..text.detokenizer import Detokenizer
from ..text.messages import read_messages
from ..text.prompt import Prompter
from ..text.tables.template import fixed_clock
from ..text.tables.template_samples import sample_conversations
from ..text.tables.tokenizer_samples import sample_texts
from ..text.tokenizer import Tokenizer
from ..text.tools import check_tools

_SEED = 0
_TIME = 1_700_000_000
"""What a template that prints the date is told, in seconds after 1970."""
_GREETING = {"messages": [{"role": "user", "content": "Hello"}], "tools": [], "arguments": {}}


def tokenizer_answers(tokenizer: Tokenizer, count: int) -> list[str]:
    texts = sample_texts(tokenizer, count, _SEED)
    return [_line(_tokenised(tokenizer, text, n % 2 == 0)) for n, text in enumerate(texts)]


def template_answers(prompter: Prompter, count: int) -> list[str]:
    """The first is a plain greeting, which the board may not refuse."""
    if not prompter.template.exists:
        return []
    samples = [_GREETING, *sample_conversations(count - 1, _SEED)]
    return [_line({**x, "time": _TIME, "prompt": _rendered(prompter, x)}) for x in samples]


def _tokenised(tokenizer: Tokenizer, text: str, special: bool) -> dict[str, Any]:
    ids, stream = tokenizer.encode(text, add_special_tokens=special), Detokenizer(tokenizer)
    return {
        "text": text,
        "special": special,
        "ids": ids,
        "decoded": tokenizer.decode(ids),
        "streamed": "".join(map(stream.add, ids)) + stream.finish(),
    }


def _rendered(prompter: Prompter, sample: dict[str, Any]) -> str | None:
    """Returns None for a conversation that the template refuses."""
    try:
        messages, tools = read_messages(sample["messages"]), check_tools(sample["tools"] or ())
        return prompter.render(messages, tools, (sample["arguments"] or {}) | fixed_clock(_TIME))
    except SkdeployError:
        return None


def _line(answer: dict[str, Any]) -> str:
    return json.dumps(answer, separators=(",", ":")) + "\n"
