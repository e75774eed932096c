"""The published models' settings, traced at their real sizes over weights that are never read.

The values in published.jsonl are those of each publisher's config.json. SmolLM3's come from the
Hub. The others are as public projects quote them, MLC LLM's presets among them.
"""

import json
import math

import pytest

from skdeploy.boards.compile import new_module
from skdeploy.boards.decoder import Decoder
from skdeploy.boards.footprint import bindable_context
from skdeploy.boards.gaps import large_operations
from skdeploy.boards.head import Head
from skdeploy.boards.profile import load_profile
from skdeploy.export.models import load_model
from skdeploy.export.opening import open_supported
from skdeploy.export.progress import NOTE, silent
from skdeploy.export.quantize import WeightPlan
from tests.support import checkpoints
from tests.support.targets import matrix

CONFIGS = {
    row["name"]: row["config"]
    for row in map(
        json.loads, (checkpoints.REFERENCE_FOLDER / "published.jsonl").read_text().splitlines()
    )
}
# What Gemma 3's config.json leaves to transformers' defaults, and its tensors show.
GEMMA3 = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
GEMMA3 |= {"head_dim": 256}


def write_hollow(folder, config):
    """The weights are a hole in a sparse file."""
    family, text = config["model_type"], config | config.get("text_config", {})
    prefix, _ = checkpoints._MULTIMODAL.get(family, ("model.", None))
    header, end = {}, 0
    for key, shape in checkpoints._shapes(GEMMA3 | text if family == "gemma3" else text).items():
        start, end = end, end + 2 * math.prod(shape)
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        header[key.replace("model.", prefix, 1)] = entry
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "context", "windows", "note"),
    [
        ("gemma-2-2b", 8192, {0, 4096}, None),
        ("gemma-3-4b-it", 131_072, {0, 1024}, "images"),
        ("gemma-4-E2B", 131_072, {0, 512}, "images"),
        ("granite-3-8b", 131_072, {0}, None),
        ("LFM2-1.2B", 128_000, {0}, None),
        ("Mistral-7B-v0.3", 32_768, {0}, None),
        ("Phi-3.5-mini", 4096, {0}, "LongRoPE"),
        ("Phi-4-mini", 4096, {0}, "LongRoPE"),
        ("Qwen3.5-9B", 262_144, {0}, "images"),
        ("SmolLM3-3B", 65_536, {0}, None),
    ],
)
def test_it_opens_and_says_what_is_left_out(tmp_path, name, context, windows, note):
    said = []
    folder = write_hollow(tmp_path, CONFIGS[name])
    model = load_model(open_supported(folder, None, None, None, lambda x, *_: said.append(x)))
    assert (model.max_positions, {x.window for x in model.attention}) == (context, windows)
    assert [note in x for x in said if x.startswith(NOTE)] == [True] * bool(note)


@pytest.mark.parametrize(
    ("name", "target"),
    matrix(CONFIGS, ["arm64-dotprod", "valhall4"], usually=[("gemma-4-E2B", "arm64-dotprod")]),
)
def test_every_product_and_sum_is_a_kernels(tmp_path, name, target):
    folder, profile = write_hollow(tmp_path, CONFIGS[name]), load_profile(target)
    model = load_model(open_supported(folder, None, None, None, silent))
    module = new_module(WeightPlan("q8"), profile, kernels=True)
    decoder = Decoder(module, model.attention, model.hidden)
    graphs = [decoder.prefill, decoder.decode, Head(decoder, model.logits).exact]
    assert large_operations(graphs) == [] and decoder.checks_drafts
    limits = {"shortest": decoder.chunk, "longest": model.max_positions}
    assert bindable_context(graphs, decoder.largest_extents, profile, **limits) >= 4096
