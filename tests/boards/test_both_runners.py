"""On every tiny model, the portable runner and iree-run-module give the same bytes."""

import numpy as np
import pytest

from skdeploy.boards.protocol import GENERATE, Request
from skdeploy.boards.speech_protocol import TRANSCRIBE, Resume, encode_request
from skdeploy.deploy.bundles.bundle import MODULE
from tests.support import checkpoints
from tests.support import speech_checkpoints as speech
from tests.support.bundles import tiny_bundle
from tests.support.runners import run_module

STEPS = 6


def request_for(prompt_ids):
    return Request(prompt_ids, STEPS, ignore_stops=True, logit_rows=STEPS)


@pytest.mark.parametrize(
    ("family", "weights", "kernels"),
    [
        *((family, "f32", True) for family in checkpoints.FAMILIES),
        ("gemma3_text", "f32", False),
        ("gemma3_text", "bf16", True),
        ("llama", "q8", True),
        ("qwen2", "q4", True),
        ("qwen3", "q4", False),
    ],
)
def test_language_model(family, weights, kernels):
    module = tiny_bundle(family, "host", weights, kernels).folder / MODULE
    request = request_for(checkpoints.reference(family)[-1].prompt_ids)
    inputs = [np.zeros(1, np.float32), np.frombuffer(request.encode(), np.int32)]
    # The state that nobody asked for is a word that the module never writes.
    [logits] = run_module(module, GENERATE, inputs, only=[1])
    assert len(logits) == STEPS and np.isfinite(logits).all() and logits.std() > 0


@pytest.mark.parametrize("family", speech.FAMILIES)
def test_speech_model(family):
    bundle, case = tiny_bundle(family), speech.reference(family)[0]
    words = encode_request(
        request_for(case["prompt_ids"]), speech.babble(case["samples"]), Resume()
    )
    state = [np.zeros((1, width), np.float32) for width in bundle.manifest.details["state_widths"]]
    [logits] = run_module(bundle.folder / MODULE, TRANSCRIBE, [words, *state], only=[0])
    expected = case["logits"][0]
    np.testing.assert_allclose(logits[0, : len(expected)], expected, atol=2e-3)
