"""Exported language models, driven step by step from one module, against transformers."""

import numpy as np
import pytest

from skdeploy.export import export_model
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from tests.support import checkpoints
from tests.support.exports import LoadedExport, compile_stablehlo
from tests.support.runners import run_module
from tests.support.speech_checkpoints import cosines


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


def test_smollm2(tmp_path):
    exported = export_model(checkpoints.SMOLLM2, tmp_path / "m.mlir", weights="f32")
    assert exported.module.stat().st_size < 5_000_000
    assert "tensor<1x3x?x64xf32>" in exported.module.read_text()
    case = checkpoints.reference("smollm2")[0]
    logits = LoadedExport(exported, tmp_path).decode(case.prompt_ids, case.token_ids[:-1])
    assert logits.argmax(-1).tolist() == case.token_ids
    assert cosines(logits, numpy_logits(checkpoints.SMOLLM2, case)).min() >= 0.99999
