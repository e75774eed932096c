"""Weight formats: error bounds, awkward values, and what calibration gains."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.formats import FORMATS
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.primitives import Parameter
from skdeploy.export.quantize import BLOCK, WeightPlan, plan_weights
from skdeploy.export.quantize.blocks import round_to_blocks, split_blocks
from skdeploy.export.quantize.compensate import Rounder, round_with_search
from tests.support import checkpoints


def parameter(values):
    values = np.asarray(values, np.float32)
    return Parameter("layer.weight", values.shape, lambda: values)


def random_matrix(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 3000 if seed == 0 else 40), random.integers(1, 130)
    return (random.standard_t(4, shape) * 10.0 ** random.integers(-2, 3)).astype(np.float32)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("format", "steps"), [("q8", 0.57), ("q6", 1.01), ("q4", 1.01)])
def test_blocks_stay_within_a_step(seed, format, steps):
    matrix = random_matrix(seed)
    rows, columns = matrix.shape
    blocks = WeightPlan(format).blocks(parameter(matrix))
    low, *_, high = FORMATS[format].codes
    assert (blocks.codes.dtype, blocks.scales.dtype) == (np.int8, np.float16)
    assert blocks.codes.shape == (rows, -(-columns // BLOCK), BLOCK)
    assert low <= blocks.codes.min() and blocks.codes.max() <= high
    assert not blocks.codes.reshape(rows, -1)[:, columns:].any()
    step = np.abs(split_blocks(matrix)).max(-1, keepdims=True) / -low
    error = np.abs(split_blocks(blocks.dequantize(columns) - matrix))
    assert (error <= steps * step + 4e-6).all()  # Tiny scales are subnormal in f16.


@pytest.mark.parametrize("format", ["q8", "q4"])
def test_zero_and_vanishing_blocks_give_zeros(format):
    matrix = np.zeros((2, 64), np.float32)
    matrix[1] = 1e-30
    assert not WeightPlan(format).blocks(parameter(matrix)).dequantize(64).any()


@pytest.mark.parametrize(
    ("format", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16), ("f32", np.float32)]
)
def test_floats_round_to_their_type(format, dtype):
    matrix = random_matrix(1)
    stored = WeightPlan(format).floats(parameter(matrix))
    assert stored.dtype == dtype
    rtol = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(stored.astype(np.float32), matrix, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize(
    ("format", "value", "message"),
    [
        ("f16", -7e4, "overflows f16"),
        ("q8", 1e8, "overflows q8"),
        ("q4", 1e6, "overflows q4"),
        ("q8", np.nan, "NaN"),
        ("f32", -np.inf, "NaN or infinite"),
    ],
)
def test_weights_out_of_range_are_refused(format, value, message):
    plan = WeightPlan(format)
    convert = plan.blocks if FORMATS[format].is_quantised else plan.floats
    with pytest.raises(SkdeployError, match=f"layer.weight.*{message}"):
        convert(parameter([[1, value]]))


def test_unknown_format_is_refused():
    with pytest.raises(SkdeployError, match=r"'int8'.*q8, q6, q4"):
        WeightPlan("int8")


@pytest.mark.parametrize("seed", range(5))
def test_searching_scales_beats_covering_them(seed):
    matrix = random_matrix(seed)
    searched, plain = (
        np.square(blocks.dequantize(matrix.shape[1]) - matrix).sum()
        for blocks in (round_with_search(matrix, "q4"), round_to_blocks(matrix, "q4"))
    )
    assert searched < plain


@pytest.mark.parametrize(("rows", "columns"), [(50, 100), (4100, 33)])
def test_compensation_halves_the_output_error_for_correlated_inputs(rows, columns):
    random = np.random.default_rng(0)
    matrix = random.standard_normal((rows, columns), np.float32)
    mixing = random.standard_normal((columns, columns)) / np.arange(1, columns + 1)[:, None]
    x = (random.standard_normal((1000, columns)) @ mixing).astype(np.float32)
    blocks = Rounder(x.T @ x + np.eye(columns, dtype=np.float32)).round(matrix, "q4")
    compensated, plain = (
        np.square(x @ (each.dequantize(columns) - matrix).T).sum()
        for each in (blocks, round_to_blocks(matrix, "q4"))
    )
    assert compensated < plain / 2
    assert blocks.codes.min() >= -8 and blocks.codes.max() <= 7
    assert not blocks.codes.reshape(rows, -1)[:, columns:].any()


def logits_with(plan, family, folder, ids):
    """The model's logits with its matrices replaced by what `plan` stores for them."""
    rounded = checkpoints.write_rounded(folder, family, plan)
    return reference_logits(load_model(Checkpoint.open(rounded)), ids)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_calibration_beats_rounding_on_other_text(tmp_path, family):
    checkpoint, steps = Checkpoint.open(checkpoints.tiny(family)), []
    plan = plan_weights(
        load_model(checkpoint), checkpoint, "q4", progress=lambda *step: steps.append(step)
    )
    assert steps[-1][1] == steps[-1][2] == len(plan.calibrated)

    text = "".join(case.prompt for case in checkpoints.reference("smollm2"))[:400]
    ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    plans = WeightPlan("f32"), plan, WeightPlan("q4")
    exact, calibrated, rounded = (logits_with(each, family, tmp_path, ids) for each in plans)
    assert np.square(calibrated - exact).mean() < 0.8 * np.square(rounded - exact).mean()


def test_calibration_names_the_layer_after_a_damaged_norm(tmp_path):
    path = checkpoints.write(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.input_layernorm.weight"][3] = np.nan
    save_file(tensors, path)
    checkpoint = Checkpoint.open(tmp_path)
    with pytest.raises(SkdeployError, match=r"layers\.1\.self_attn.* is NaN"):
        plan_weights(load_model(checkpoint), checkpoint, "q4")
