"""On every tiny model, the portable runner and iree-run-module give the same bytes.

On Vulkan, `run_module` also compares them for each family in test_families.py.
"""

import numpy as np
import pytest

from skdeploy.boards.protocol import GENERATE, Request
from skdeploy.boards.speech_protocol import TRANSCRIBE, encode_request
from skdeploy.deploy.bundles.bundle import MODULE, PARAMETERS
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
    check_language_model(tiny_bundle(family, "host", weights, kernels), family, "host")


def test_external_weights_on_vulkan():
    check_language_model(tiny_bundle("llama", "valhall4", external=True), "llama", "valhall4")


def check_language_model(bundle, family, target):
    parameters = bundle.folder / PARAMETERS if bundle.manifest.external_weights else None
    request = request_for(checkpoints.reference(family)[-1].prompt_ids)
    inputs = [np.zeros(1, np.float32), np.frombuffer(request.encode(), np.int32)]
    _, logits = run_module(bundle.folder / MODULE, GENERATE, inputs, target, parameters=parameters)
    assert len(logits) == STEPS and np.isfinite(logits).all() and logits.std() > 0


@pytest.mark.parametrize(
    ("family", "target", "weights"),
    [
        *((family, "host", "f32") for family in speech.FAMILIES),
        # test_speech_targets.py builds these two as well.
        ("whisper", "valhall4", "q8"),
        ("moonshine_streaming", "valhall4", "f32"),
    ],
)
def test_speech_model(family, target, weights):
    bundle, case = tiny_bundle(family, target, weights), speech.reference(family)[0]
    words = encode_request(request_for(case["prompt_ids"]), speech.babble(case["samples"]))
    state = [np.zeros((1, width), np.float32) for width in bundle.manifest.details["state_widths"]]
    [logits] = run_module(bundle.folder / MODULE, TRANSCRIBE, [words, *state], target, only=[0])
    expected = case["logits"][0]
    if weights == "f32":
        np.testing.assert_allclose(logits[0, : len(expected)], expected, atol=2e-3)
    assert np.corrcoef(logits[0, : len(expected)], expected)[0, 1] > 0.99
