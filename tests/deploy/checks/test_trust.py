"""The self test, `verify` and `bench`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from skdeploy.deploy.bundles.building import build_functions
from skdeploy.deploy.bundles.bundle import MODULE, FileEntry
from skdeploy.deploy.bundles.known import ANSWERS, centred, relative_error
from skdeploy.deploy.bundles.reference import known_answer
from skdeploy.deploy.checks.benchmarking import bench
from skdeploy.deploy.checks.verification import Comparison, compare_logits, judge, verify
from skdeploy.deploy.device.selftest import SelfTestError, self_test
from skdeploy.deploy.device.session import score
from skdeploy.deploy.release.connection import connect
from skdeploy.export import TensorType, ops, trace, weight
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.quantize import WeightPlan
from tests.support import checkpoints
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import skdeploy
from tests.support.needs import need


@pytest.fixture
def miscomputing(tmp_path):
    """A bundle whose hashes are right, and whose module has a few signs flipped."""
    bundle = copy_of(tiny_bundle(), tmp_path / "wrong")
    stored = Checkpoint.open(checkpoints.tiny()).parameter("model.norm.weight", (72,))
    norm = stored.parameter.read()
    module = bundle.folder / MODULE
    flipped = np.concatenate([-norm[:8], norm[8:]])
    assert norm.tobytes() in module.read_bytes()
    module.write_bytes(module.read_bytes().replace(norm.tobytes(), flipped.tobytes()))
    files = bundle.manifest.files | {MODULE: FileEntry.of(module)}
    bundle.manifest.model_copy(update={"files": files}).write(bundle.folder)
    return bundle.folder


@pytest.mark.parametrize("weights", ["f32", "q8", "q4"])
def test_a_good_device_passes_with_room_to_spare(weights):
    bundle = tiny_bundle(weights=weights)
    with connect(bundle, check=False) as deployment, np.load(bundle.folder / ANSWERS) as answers:
        self_test(deployment)
        assert verify(deployment, steps=12, model=checkpoints.tiny()).passed
        logits = score(deployment, answers["prompt"].tolist(), answers["forced"].tolist())
        assert relative_error(answers["logits"], centred(logits)) < answers["tolerance"] / 1.8


def test_a_matrix_kept_in_floats_does_not_widen_the_tolerance():
    """Rounding these activations would lose all but the first, which the matrix ignores."""
    x = np.full((1, 32), 1e-3, np.float32)
    x[0, 0] = 1
    matrix = weight("matrix", np.tile(x < 1, (4, 1)).astype(np.float32))
    graph = trace(lambda x: ops.linear(x, matrix), TensorType([1, 32]))
    assert known_answer(graph, WeightPlan("q8"), x).tolerance == 0.5
    assert known_answer(graph, WeightPlan("q8", formats={"matrix": "f32"}), x).tolerance == 0.05


def test_the_known_answer_is_the_references():
    model = load_model(Checkpoint.open(checkpoints.tiny()))
    with np.load(tiny_bundle().folder / ANSWERS) as answers:
        ids = [*answers["prompt"], *answers["forced"]]
        expected = centred(reference_logits(model, ids)[-3:])
        np.testing.assert_allclose(answers["logits"], expected, atol=1e-4)


def test_wrong_logits_stop_a_run_and_fail_verify(miscomputing, tmp_path):
    with pytest.raises(SelfTestError, match=r"local failed the self test.*off by [\d.]+%"):
        connect(miscomputing)
    result = skdeploy("verify", "--bundle", miscomputing, "--json", cwd=tmp_path, status=1)
    report = json.loads(result.stdout)
    assert not report["passed"] and len(report["failures"]) == 3
    assert report["overall"]["first_divergence"] is not None


def test_the_self_test_alone_catches_valhall4_on_subgroup_8(monkeypatch, tmp_path):
    """IREE's own sums give wrong results there, and exit with 0. Our runtime refuses to start."""
    need("lavapipe")
    # Older Mesa would reuse at subgroup 8 the code that it compiled for 16.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    matrix = weight("matrix", np.random.RandomState(0).standard_normal((32, 512)).astype("f4"))
    graph = trace(lambda x: ops.linear(x, matrix), TensorType([1, 512]))
    bundle = build_functions({"f": graph}, "valhall4", kernels=False, output=tmp_path / "bundle")
    for runner in ("iree", None):
        with connect(bundle, "emulator", runner=runner, check=False) as deployment:
            self_test(deployment)
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")
    with (
        connect(bundle, "emulator", runner="iree", check=False) as deployment,
        pytest.raises(SelfTestError, match="needs subgroup size 16"),
    ):
        self_test(deployment)
    with (
        pytest.raises(SkdeployError, match=r"requires subgroup size 16, and .* has 8"),
        connect(bundle, "emulator", check=False) as deployment,
    ):
        self_test(deployment)


def test_relative_error():
    expected = np.array([3.0, 4.0, -np.inf])
    assert relative_error(expected, np.array([3.0, 4.5, 0.0])) == pytest.approx(0.1)
    assert relative_error(expected, np.array([3.0, np.nan, 0.0])) == np.inf
    assert relative_error(expected, np.zeros(2)) == np.inf
    assert relative_error(np.zeros(4), np.full(4, 1e-7)) < 0.01


def test_the_figures_on_a_worked_example():
    reference = np.log([[0.5, 0.3, 0.2], [0.75, 0.125, 0.125]])
    device = np.log([[0.5, 0.3, 0.2], [0.25, 0.5, 0.25]])
    case = compare_logits("example", reference, device)
    assert (case.steps, case.top1, case.first_divergence) == (2, 0.5, 1)
    assert case.kl == pytest.approx((0.75 * np.log(3) - 0.375 * np.log(2)) / 2)
    assert case.min_cosine == pytest.approx(4.72289 / (2.95481 * 2.07944), abs=1e-5)
    assert not judge([replace(case, cosine=1, kl=float("nan"))], "q4").passed


@pytest.mark.parametrize(
    ("steps", "kl", "passed"),
    [(32, 0.019, True), (32, 0.03, False), (8, 0.03, True), (8, 0.05, False)],
)
def test_a_short_run_gets_a_wider_margin(steps, kl, passed):
    case = Comparison("example", steps, 1, 1, top1=steps / 32, kl=kl, first_divergence=None)
    assert judge([case], "q8").passed == passed


def test_verify_takes_prompts_and_needs_the_right_checkpoint(tmp_path):
    moved = copy_of(tiny_bundle(), tmp_path / "bundle", source=str(tmp_path / "gone"))
    with connect(moved, check=False) as deployment:
        with pytest.raises(SkdeployError, match="name it with --model"):
            verify(deployment)
        with pytest.raises(SkdeployError, match="not the checkpoint"):
            verify(deployment, model=checkpoints.tiny("qwen2"))
    options = ["--bundle", moved.folder, "--model", checkpoints.tiny(), "--steps", 5]
    lines = skdeploy("verify", "it's [b]", *options, cwd=tmp_path).stdout.splitlines()
    assert lines[1].split()[:3] == ["it's", "[b]", "5"] and lines[1].endswith("none")
    assert lines[-1] == "Passed."


def test_bench_reports_each_depth(tmp_path):
    bundle = tiny_bundle()
    options = ["--bundle", bundle.folder, "--depth", 900, "--depth", 8, "--tokens", 400]
    report = json.loads(skdeploy("bench", *options, "--repeats", 1, "--json", cwd=tmp_path).stdout)
    assert [row["depth"] for row in report["depths"]] == [8, 900] and not report["emulated"]
    assert report["first_token_s"] > 0 and report["load_s"] >= 0
    assert report["peak_memory_bytes"] > bundle.manifest.weight_bytes
    row = report["depths"][1]
    read = bundle.manifest.bytes_per_token + 1100 * bundle.manifest.cache_bytes_per_position
    assert row["decode_gb_per_s"] == pytest.approx(row["decode_tokens_per_s"] * read / 1e9)
    with connect(bundle) as deployment, pytest.raises(SkdeployError, match="limit of 2048"):
        bench(deployment, depths=[2040])
