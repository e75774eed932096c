"""What recurrent layers add to a build. Sessions, chat and speculation are tested with the rest."""

import re
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards import runtime
from skdeploy.boards.kernels.interface import DRAFT_ROWS
from skdeploy.boards.protocol import Request
from skdeploy.deploy import build, connect
from skdeploy.deploy.device.session import score
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from tests.boards.test_families import assert_equals_transformers, generate
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.targets import TARGETS, matrix

ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
SHAPES = {
    "only-convolutions": (
        "lfm2",
        {"num_hidden_layers": 1, "full_attn_idxs": [], "conv_L_cache": 32},
    ),
    "real-heads": (
        "qwen3_5_text",
        ONE_LAYER | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "odd-heads": (
        "qwen3_5_text",
        ONE_LAYER
        | {"linear_key_head_dim": 7, "linear_value_head_dim": 3, "linear_num_key_heads": 1},
    ),
    "largest-heads": (
        "qwen3_5",
        ONE_LAYER | {"linear_key_head_dim": 384, "linear_value_head_dim": 32},
    ),
}


def test_the_kernels_can_take_back_as_many_drafts_as_the_runtime_makes():
    header = (Path(runtime.__file__).parent / "engine/drafts.h").read_text()
    assert int(re.search(r"MOST_ROWS = (\d+)", header)[1]) <= DRAFT_ROWS


@pytest.mark.parametrize(
    ("shape", "target"), matrix(SHAPES, TARGETS, usually=[("only-convolutions", "host")])
)
def test_other_shapes_equal_numpy(tmp_path, shape, target):
    family, changes = SHAPES[shape]
    folder = checkpoints.write(tmp_path / "model", family, **changes)
    ids = np.random.RandomState(0).randint(256, size=80).tolist()
    expected = reference_logits(load_model(Checkpoint.open(folder)), ids, start=68)
    bundle = build(folder, target, weights="f32", output=tmp_path / "bundle")
    with connect(bundle, "emulator") as deployment:
        np.testing.assert_allclose(score(deployment, ids[:69], ids[69:]), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "target"),
    matrix(["lfm2", "qwen3_5_text"], TARGETS, usually=[("qwen3_5_text", "host")]),
)
def test_without_kernels(family, target):
    assert_equals_transformers(tiny_bundle(family, target, kernels=False), family)


def test_only_attention_grows_with_the_position():
    bundle = tiny_bundle("qwen3_5_text")
    short, long = (
        generate(bundle, Request([7] * length, 0, save_state=True))[0] for length in (128, 256)
    )
    keys_and_values_of_one_layer = 2 * checkpoints.CONFIGS["qwen3_5_text"]["head_dim"]
    assert long.size - short.size == 128 * keys_and_values_of_one_layer
