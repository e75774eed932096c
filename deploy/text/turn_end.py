"""Finds the token with which a chat template ends the model's turn, whatever it is called."""

from pathlib import Path

from ...export.errors import SkdeployError
from .prompt import Prompter

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Good day"}


def turn_end_ids(folder: Path) -> list[int]:
    """Returns the special token that follows an answer, or nothing if plain text follows it.

    A base model that was tuned for chat often keeps its old stop token, and would go on to invent
    the user's next turn.
    """
    try:
        prompter = Prompter(folder)
        conversation = prompter.render([_QUESTION, _ANSWER, _QUESTION])
    except SkdeployError:  # A run says what is wrong with the template, if it needs one.
        return []
    after = conversation.partition(_ANSWER["content"])[2].lstrip()
    return [token for token in prompter.encode(after)[:1] if prompter.tokenizer.is_hidden(token)]
