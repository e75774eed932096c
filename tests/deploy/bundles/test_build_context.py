"""`build --context`, and the context that a GPU build takes without it."""

import json

import numpy as np
import pytest

from skdeploy.deploy import build, build_language_model, connect, verify
from skdeploy.deploy.bundles.building import REUSED
from skdeploy.deploy.device.session import score
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from tests.support import checkpoints, speech_checkpoints
from tests.support.command import skdeploy

QWEN3_CACHE = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}


def test_a_gpu_build_with_the_cache_of_qwen3_says_how_long_a_context_fits(tmp_path):
    model = checkpoints.write(tmp_path / "model", "qwen3", num_hidden_layers=1, **QWEN3_CACHE)
    # A position is f32 keys and values, and a request allocates one more than it uses.
    longest = (128 << 20) // (2 * 8 * 128 * 4) - 1
    command = ["build", model, "--board", "valhall4", "--weights", "f32", "--json"]
    first, again = (skdeploy(*command, cwd=tmp_path) for _ in range(2))
    assert REUSED in again.stderr
    for result in (first, again):
        assert json.loads(result.stdout)["max_positions"] == longest
        assert f"context is {longest:,} of the model's 40,960 positions" in result.stderr

    (tmp_path / "skdeploy.toml").write_text(f"context = {longest + 1}")
    assert f"--context {longest}." in skdeploy(*command, cwd=tmp_path, status=1).stderr
    chosen = skdeploy(*command, "--context", 500, cwd=tmp_path)
    assert json.loads(chosen.stdout)["max_positions"] == 500
    assert "can bind" not in chosen.stderr


def test_a_context_caps_the_positions_and_leaves_the_rope_scaling_alone(tmp_path):
    # With no original_max_position_embeddings, this scaling depends on the model's own limit.
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    folder = checkpoints.write(tmp_path / "model", num_hidden_layers=1, rope_scaling=scaling)
    model, ids = load_model(Checkpoint.open(folder)), list(range(40))
    bundle = build_language_model(model, output=tmp_path / "out", weights="f32", context=40)
    with connect(bundle) as deployment:
        expected = reference_logits(model, ids, start=39)
        np.testing.assert_allclose(score(deployment, ids), expected, atol=1e-3)
        with pytest.raises(SkdeployError, match="limit is 40"):
            score(deployment, [*ids, 0])


@pytest.mark.parametrize(("context", "steps"), [(1, 1), (6, 4)])
def test_a_very_short_context_passes_the_self_test_and_verify(tmp_path, context, steps):
    model = checkpoints.write(tmp_path / "model", num_hidden_layers=1)
    bundle = build(model, output=tmp_path / "out", weights="f32", context=np.int64(context))
    with connect(bundle) as deployment:
        verification = verify(deployment)
        with pytest.raises(SkdeployError, match="Shorten it"):
            verify(deployment, ["The user's own prompt is never cut."])
    assert verification.passed
    assert max(case.steps for case in verification.cases) == steps


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (2049, "longer than the model's own limit. Give --context 2048 or less"),
        *((wrong, "be a whole number") for wrong in (0, -1, 64.5, "64", True)),
    ],
)
def test_a_wrong_context_is_refused(tmp_path, context, message):
    with pytest.raises(SkdeployError, match=message):
        build(checkpoints.tiny(), output=tmp_path / "out", context=context)
    assert not list(tmp_path.iterdir())


def test_a_speech_model_takes_no_context(tmp_path):
    with pytest.raises(SkdeployError, match=r"is a speech model\. Leave out --context"):
        build(speech_checkpoints.tiny("whisper"), output=tmp_path / "out", context=64)
