"""The fine part of the known-answer test, against faults that hide in a model's rounding."""

import subprocess

import numpy as np
import pytest

from benchmarks.self_test import FAULTS, MOST_USED, measure, planted
from skdeploy.boards.compile import compile_module, new_module
from skdeploy.boards.features import host_arch
from skdeploy.boards.profile import load_profile
from skdeploy.boards.runner import portable_runner
from skdeploy.deploy import connect
from skdeploy.deploy.bundles.bundle import MODULE
from skdeploy.deploy.bundles.known import ANSWERS, relative_error
from skdeploy.deploy.device.selftest import PROBE_TOLERANCE, SelfTestError
from skdeploy.export import TensorType, ops, trace, weight
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.quantize import WeightPlan
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.runners import run_module
from tests.support.shipping import with_file
from tests.support.targets import TARGETS, matrix


@pytest.mark.parametrize(
    ("family", "board", "weights"),
    matrix(
        checkpoints.ALL_FAMILIES,
        TARGETS,
        ["q8", "q4"],
        usually=[
            ("llama", "host", "q4"),
            ("qwen3", "valhall4", "q8"),
            ("gemma3_text", "arm32", "q8"),
        ],
    ),
)
def test_a_good_device_is_far_within_both_tolerances(family, board, weights):
    errors = measure(tiny_bundle(family, board, weights))
    assert 0 < errors.kernel < PROBE_TOLERANCE / 20 and errors.used < MOST_USED


def test_a_fault_that_the_logits_hide_is_caught_by_every_runner(tmp_path):
    """One of a norm's 72 weights is a tenth too large."""
    bundle, key = tiny_bundle(weights="q4"), "model.layers.0.post_attention_layernorm.weight"
    norm = Checkpoint.open(checkpoints.tiny()).parameter(key, (72,)).parameter.read()
    wrong = np.concatenate([norm[:1] * np.float32(1.1), norm[1:]])
    module = (bundle.folder / MODULE).read_bytes().replace(norm.tobytes(), wrong.tobytes())
    faulty = with_file(bundle, tmp_path / "faulty", MODULE, module)
    errors = measure(faulty)
    assert errors.logits < errors.tolerance
    for runner in (None, "iree"):
        with pytest.raises(SelfTestError, match=r"a kernel is off by .*0\.2% is allowed"):
            connect(faulty, runner=runner)
    command = [portable_runner(host_arch()), "check", "--bundle", faulty.folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "wrong results: a kernel is off by" in done.stderr


@pytest.mark.parametrize("fault", [name for name in FAULTS if "attention" not in name])
def test_a_kernel_with_a_small_fault_is_caught(tmp_path, fault):
    random = np.random.RandomState(1)
    stored = weight("matrix", random.normal(0, 0.1, (48, 96)).astype("f4"))
    norm = weight("norm", random.normal(1, 0.1, 96).astype("f4"))

    def layer(x):
        return ops.silu(ops.linear(ops.rms_norm(x, norm, 1e-5), stored))

    module = new_module(WeightPlan("q4"), profile := load_profile("host"), kernels=True)
    with planted(fault):
        module.prepare(trace(layer, TensorType([1, 96])))
        built = compile_module(module, profile, tmp_path)
    actual, expected, _ = run_module(built.module, "probe", [])
    assert 2 * PROBE_TOLERANCE < relative_error(expected, actual) < 0.03


def test_a_speech_model_s_tolerance_follows_its_own_kernels():
    """AVX2 rounds activations to 16 bits, which leaves almost no noise to allow for.

    Like a Raspberry Pi 5's, its kernels also size their buffers from the count of samples.
    """
    bundle = tiny_bundle("moonshine_streaming", "x86-64", "q8")
    with np.load(bundle.folder / ANSWERS) as answers:
        assert answers["tolerance"] == 0.02
    connect(bundle, "emulator").close()
