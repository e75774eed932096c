"""The longest context that a GPU can bind, against the bindings that IREE's runtime records."""

import numpy as np

from skdeploy.boards.compile import compile_language_model
from skdeploy.boards.protocol import Request
from skdeploy.export.language import reference_logits
from skdeploy.export.quantize import WeightPlan
from tests.boards.test_vulkan_loop import prompt_of, record, with_limit, write_model

# A whole number of cache positions, so that one position too many would pass it.
LIMIT = 128 << 10


def test_a_request_that_fills_the_default_context_stays_within_the_limit(tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=4096)
    compiled = compile_language_model(model, WeightPlan("f32"), [], with_limit(LIMIT), tmp_path)
    prompt = prompt_of(compiled.max_positions)
    recording = record(compiled.module, Request(prompt, 1, logit_rows=1), tmp_path)
    expected = reference_logits(model, prompt, start=len(prompt) - 1)
    np.testing.assert_allclose(recording.logits, expected, atol=1e-3)
    assert 0.9 * LIMIT < max(recording.binding_sizes) <= LIMIT


def test_without_kernels_the_attention_scores_set_the_context(tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    compiled = compile_language_model(
        model, WeightPlan("f32"), [], with_limit(LIMIT), tmp_path, kernels=False
    )
    bytes_per_position = 4 * model.attention[0].heads * compiled.prefill_chunk
    assert compiled.max_positions == LIMIT // bytes_per_position - 1
