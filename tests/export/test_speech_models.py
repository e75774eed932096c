"""The speech families in NumPy, against what transformers computes."""

import json

import numpy as np
import pytest

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.evaluation import evaluate
from skdeploy.export.speech import allowed_tokens, forward_graph, load_speech_model
from skdeploy.export.speech_languages import language_id
from tests.support import speech_checkpoints as speech

CASES = [
    pytest.param(family, case, id=f"{family}-{index}")
    for family in speech.FAMILIES
    for index, case in enumerate(speech.reference(family))
]


def load(folder):
    return load_speech_model(Checkpoint.open(folder))


@pytest.mark.parametrize(("family", "case"), CASES)
def test_logits_and_tokens_are_those_of_transformers(family, case, tmp_path):
    model = load(speech.write(tmp_path, family, **case["changes"]))
    ids = case["prompt_ids"] + case["token_ids"]
    (logits,) = evaluate(forward_graph(model, ids[:-1]), speech.babble(case["samples"]))

    # The restrictions make the model write its own prompt, unless a language was asked for.
    first = 2 if case.get("language") else 1
    restricted = np.where(allowed_tokens(model, 0, len(logits)), logits, -np.inf)
    assert restricted.argmax(-1).tolist()[first - 1 :] == ids[first:]
    expected = np.array(case["logits"])
    actual = logits[-len(expected) :, : expected.shape[1]]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_generation_settings_that_spell_out_their_defaults_are_accepted(tmp_path):
    defaults = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
    model = load(speech.write(tmp_path, "whisper", defaults))
    assert model.usage == load(speech.tiny("whisper")).usage


@pytest.mark.parametrize("name", ["de", "DE", "German", "<|de|>", "de_AT", "de-CH"])
def test_a_language_has_many_names(name):
    assert language_id(name, {"en": 1, "de": 2}) == 2


def test_an_unknown_language_lists_the_known_ones():
    with pytest.raises(SkdeployError, match=r"'klingon'.*de, en"):
        language_id("klingon", {"en": 1, "de": 2})


@pytest.mark.parametrize(
    ("family", "file", "changes", "message"),
    [
        ("whisper", "config.json", {"activation_function": "relu6"}, "activation_function"),
        ("whisper", "config.json", {"encoder_attention_heads": 5}, "multiple"),
        ("whisper", "config.json", {"num_mel_bins": 80}, "conv1.weight"),
        ("whisper", "preprocessor_config.json", {"hop_length": 80}, "hop_length"),
        ("whisper", "generation_config.json", {"no_timestamps_token_id": 999}, "token 999"),
        ("whisper", "generation_config.json", {"lang_to_id": {}}, "how to prompt"),
        ("whisper", "generation_config.json", {"forced_decoder_ids": [[2, 7]]}, "positions 1"),
        ("whisper", "generation_config.json", {"bad_words_ids": [[7]]}, "bad_words_ids"),
        ("whisper", "generation_config.json", {"no_repeat_ngram_size": 3}, "no_repeat_ngram"),
        ("moonshine_streaming", "generation_config.json", {"repetition_penalty": 1.2}, "penalty"),
        ("moonshine_streaming", "config.json", {"num_key_value_heads": 1}, "num_key_value_heads"),
        ("moonshine_streaming", "config.json", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("moonshine_streaming", "preprocessor_config.json", {"do_normalize": True}, "normalize"),
        (
            "moonshine_streaming",
            "processor_config.json",
            {"feature_extractor": {"sampling_rate": 8000}},
            "sampling_rate",
        ),
    ],
)
def test_settings_that_would_give_other_tokens_are_refused(
    family, file, changes, message, tmp_path
):
    path = speech.write(tmp_path, family) / file
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(settings | changes))
    with pytest.raises(SkdeployError, match=message):
        load(tmp_path)
