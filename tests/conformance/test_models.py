"""Exported language models, driven step by step from one module, against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from skdeploy.export import export_model
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from tests.support import checkpoints
from tests.support.exports import LoadedExport, compile_stablehlo
from tests.support.runners import run_module
from tests.support.speech_checkpoints import cosines
from tests.support.targets import matrix

ALL_LAYERS = 30


def numpy_logits(source, case):
    model = load_model(Checkpoint.open(source))
    ids = case.prompt_ids + case.token_ids[:-1]
    return reference_logits(model, ids, start=len(case.prompt_ids) - 1)


@pytest.mark.parametrize(
    ("family", "target"),
    [("qwen2", "host"), ("qwen3", "arm32"), ("gemma3_text", "valhall4")],
)
def test_tiny_model(tmp_path, family, target):
    source = checkpoints.tiny(family)
    exported = export_model(source, tmp_path / "m.mlir", weights="f32", composites=True)
    vmfb = compile_stablehlo(exported.module.read_text(), target, tmp_path / "m.vmfb")
    for case in checkpoints.reference(family)[:1]:
        logits, *caches = run_module(vmfb, "prefill", [np.int32(case.prompt_ids)], target)
        np.testing.assert_allclose(logits[0], case.logits, atol=1e-3)
        for step, expected in enumerate(numpy_logits(source, case)[1:3]):
            token = np.int32([case.token_ids[step]])
            logits, *caches = run_module(vmfb, "with_past", [token, *caches], target)
            np.testing.assert_allclose(logits[0], expected, atol=1e-3)
            assert logits.argmax() == case.token_ids[step + 1]
            assert {x.shape[2] for x in caches} == {len(case.prompt_ids) + step + 1}


def first_layers(folder, count):
    """SmolLM2 without its later layers, which repeat the first and take most of the compile."""
    whole = Checkpoint.open(checkpoints.SMOLLM2)
    config = json.loads(whole.file("config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    kept = {
        key: values
        for key, values in load_file(whole.file("model.safetensors")).items()
        if ".layers." not in key or int(key.split(".")[2]) < count
    }
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layers", [count for [count] in matrix([ALL_LAYERS], usually=[(2,)])])
def test_smollm2(tmp_path, layers):
    source, case = first_layers(tmp_path, layers), checkpoints.reference("smollm2")[0]
    exported = export_model(source, tmp_path / "m.mlir", weights="f32")
    assert exported.module.stat().st_size < 5_000_000 * layers / ALL_LAYERS
    assert "tensor<1x3x?x64xf32>" in exported.module.read_text()
    logits = LoadedExport(exported, tmp_path).decode(case.prompt_ids, case.token_ids[:-1])
    assert cosines(logits, numpy_logits(source, case)).min() >= 0.99999
    assert layers < ALL_LAYERS or logits.argmax(-1).tolist() == case.token_ids
