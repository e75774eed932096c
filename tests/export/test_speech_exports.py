"""The speech models' portable StableHLO, compiled with IREE's plain flags, against transformers."""

import re

import numpy as np
import pytest

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.entries import export_model
from skdeploy.export.evaluation import evaluate
from skdeploy.export.graph import trace
from skdeploy.export.shapes import Dim, TensorType
from skdeploy.export.speech import load_speech_model
from tests.support import exports
from tests.support import speech_checkpoints as speech
from tests.support.command import skdeploy


def steps(export, case):
    """Each step's results. After the prompt, the export's own choice is fed back."""
    heard = export.call("encode", {"samples": speech.babble(case["samples"])})
    results = export.call("prefill", heard | {"tokens": np.array(case["prompt_ids"], np.int32)})
    yield results
    for _ in case["token_ids"][1:]:
        past = {name.replace("present", "past"): value for name, value in results.items()}
        results = export.call("with_past", heard | past | {"tokens": results["token"]})
        yield results


@pytest.fixture(scope="module")
def moonshine_tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moonshine")
    return speech.write(folder, "moonshine_streaming", **speech.MOONSHINE_TINY)


def test_moonshine_at_its_real_size_has_both_caches_dynamic(moonshine_tiny, tmp_path):
    exported = export_model(moonshine_tiny, tmp_path / "moonshine.mlir", weights="f32")
    [arguments] = re.findall(r"func.func .*@with_past\((.*)\) ->", exported.module.read_text())
    assert arguments.count("tensor<1x8x?x40xf32>") == 6 * 4
    export = exports.LoadedExport(exported, tmp_path)
    for case in speech.reference("moonshine_tiny"):
        results = list(steps(export, case))
        caches = [[x.shape for name, x in each.items() if "present" in name] for each in results]
        assert caches == [[(1, 8, length, 40)] * 12 for length in range(1, 13)]
        logits, expected = np.concatenate([x["logits"] for x in results]), np.array(case["logits"])
        assert logits.argmax(-1).tolist() == case["token_ids"]
        kept = logits[:, :: logits.shape[1] // expected.shape[1]]
        assert speech.cosines(kept, expected).min() >= 0.99999


def test_moonshine_at_its_real_size_encodes_pieces_as_the_whole(moonshine_tiny):
    model, sound = load_speech_model(Checkpoint.open(moonshine_tiny)), speech.babble(32_000)
    reach = model.usage.reach

    def extend(samples, kept, skip, recent):
        def traced(samples, *recent):
            encoded, seen = model.extend(samples, skip, recent)
            return [encoded, *seen]

        inputs = [samples, *(rows[: min(kept, reach.back)] for rows in recent)]
        return evaluate(trace(traced, *(TensorType(x.shape) for x in inputs)), *inputs)

    encoded, recent = np.zeros((0, 320)), []
    for frames in (15, 30, 33, 100):
        kept = max(len(encoded) - reach.ahead, 0)
        skip = min(kept, reach.front_end)
        new = sound[(kept - skip) * reach.frame_samples : frames * reach.frame_samples]
        added, *seen = extend(new, kept, skip, recent)
        encoded = np.concatenate([encoded[:kept], added])
        recent = [rows[-reach.back - reach.ahead :] for rows in seen]
    [whole] = evaluate(trace(model.encode, TensorType([Dim("samples")])), sound)
    np.testing.assert_allclose(encoded, whole, atol=1e-4)


def test_whisper_gives_the_tokens_of_transformers_and_detects_the_language(tmp_path):
    exported = export_model(speech.tiny("whisper"), tmp_path / "whisper.mlir", weights="f32")
    export = exports.LoadedExport(exported, tmp_path)
    detected, longest, german = speech.reference("whisper")[:3]
    start, *rest = detected["prompt_ids"]
    detected |= {"prompt_ids": [start], "token_ids": rest + detected["token_ids"]}
    for case in (detected, longest, german):
        results, expected = list(steps(export, case)), np.array(case["logits"])
        assert [each["token"].item() for each in results] == case["token_ids"]
        logits = np.concatenate([each["logits"] for each in results])
        np.testing.assert_allclose(logits[-len(expected) :, :64], expected, atol=2e-3)


@pytest.mark.parametrize("family", speech.FAMILIES)
def test_the_command_writes_stablehlo_that_another_parser_accepts(family, tmp_path):
    skdeploy("export", speech.tiny(family), "--composites", "-o", tmp_path / "model.mlir")
    module = exports.parse_with_jaxlib((tmp_path / "model.mlir").read_text())
    assert "stablehlo.composite" in exports.operation_names(module)
    names = exports.operation_names(exports.without_composites(module))
    assert {name.partition(".")[0] for name in names} == {"builtin", "func", "stablehlo"}
