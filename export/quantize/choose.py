"""Plan a language model's weights."""

from importlib.resources import files
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..checkpoint import Checkpoint
from ..checkpoint.files import read_start
from ..errors import SkdeployError
from ..language import LanguageModel
from ..progress import Progress, silent
from .calibrate import calibrate
from .plan import WeightFormat, WeightPlan

_PASSAGE_TOKENS = 256
_MOST_PASSAGES = 10


def plan_weights(
    model: LanguageModel,
    checkpoint: Checkpoint,
    format: WeightFormat,
    *,
    progress: Progress = silent,
) -> WeightPlan:
    """The plan that keeps the model closest to f32 in this format. Only q4 takes any time."""
    if format != "q4":
        return WeightPlan(format)
    passages = _passages(_tokenizer(checkpoint), model)
    return WeightPlan(format, calibrated=calibrate(model, passages, progress))


def _tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.folder / "tokenizer.json"
    content = read_start(path)
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise SkdeployError(
            f"{path} is not a tokenizer ({error}). Save the tokenizer again."
        ) from error
    # Training scripts leave these settings in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _passages(tokenizer: Tokenizer, model: LanguageModel) -> NDArray[np.int32]:
    """The calibration text, cut into rows that each start as the model's prompts do."""
    encoded = tokenizer.encode((files(__package__) / "calibration.txt").read_text("utf-8"))
    start = len(list(takewhile(bool, encoded.special_tokens_mask)))
    bos, text = encoded.ids[:start], [id_ for id_ in encoded.ids[start:] if id_ < model.vocab_size]
    length = max(1, min(_PASSAGE_TOKENS - start, model.max_positions - start, len(text)))
    count = min(_MOST_PASSAGES, -(-len(text) // length))
    offsets = np.linspace(0, len(text) - length, count).astype(int)
    rows = [text[offset : offset + length] for offset in offsets]
    # One row of arbitrary tokens stands for all the subjects and languages that the text lacks.
    rows.append(np.random.RandomState(0).randint(model.vocab_size, size=length).tolist())
    return np.array([bos + row for row in rows], np.int32)
