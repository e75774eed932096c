"""Each family, compiled and run on each target, against values that transformers computed."""

import numpy as np
import pytest

from skdeploy.boards.compile import new_module
from skdeploy.boards.decoder import Decoder
from skdeploy.boards.kernels.interface import PREFILL_CHUNK
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import GENERATE, Request
from skdeploy.deploy.bundles.answers import forward_graph
from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.bundles.bundle import MODULE, PARAMETERS
from skdeploy.deploy.bundles.planning import plan_language_model
from skdeploy.deploy.bundles.reference import known_answer
from skdeploy.deploy.bundles.staging import NO_KERNEL, Recipe
from skdeploy.deploy.device.runtime import Reuse
from skdeploy.deploy.device.session import Session, run_request
from skdeploy.deploy.release.connection import connect
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.models import load_model
from skdeploy.export.progress import silent
from skdeploy.export.quantize import WeightPlan
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.runners import run_module
from tests.support.targets import TARGETS, matrix

# Every family is also evaluated with NumPy, and every kind of kernel is tested on each target.
BUILT = matrix(
    checkpoints.ALL_FAMILIES,
    TARGETS,
    usually=[
        *((family, "host") for family in checkpoints.FAMILIES),
        *(("llama", target) for target in TARGETS),
        ("gemma2", "arm32"),
        ("gemma4", "host"),
        ("gemma4", "valhall4"),
        ("phi3", "arm64"),
    ],
)
ADDED = [x for x in checkpoints.ALL_FAMILIES if x not in checkpoints.FAMILIES]
NO_STATE = np.zeros(1, np.float32)


def generate(bundle, request, state=NO_STATE):
    """The state that the module returns, and its logits."""
    parameters = bundle.folder / PARAMETERS if bundle.manifest.external_weights else None
    inputs = [state, np.frombuffer(request.encode(), np.int32)]
    # One host runner is enough, and two would differ in the words that the module never writes.
    target = bundle.manifest.profile.name.replace("host", "host-iree")
    return run_module(bundle.folder / MODULE, GENERATE, inputs, target, parameters=parameters)


def logits_after(bundle, case, forced=()):
    """Unless `forced`, the module feeds itself, so one wrong choice changes all that follow."""
    count = len(case.token_ids)
    request = Request(case.prompt_ids, count, forced=forced, ignore_stops=True, logit_rows=count)
    return generate(bundle, request)[1]


def assert_equals_transformers(bundle, family):
    for case in checkpoints.reference(family):
        logits = logits_after(bundle, case)
        np.testing.assert_allclose(logits[0], case.logits, atol=1e-3)
        assert logits.argmax(-1).tolist() == case.token_ids


@pytest.mark.parametrize("family", checkpoints.ALL_FAMILIES)
def test_the_cases_cross_each_window_and_the_prefill_chunk(family):
    model = load_model(Checkpoint.open(checkpoints.tiny(family)))
    spans = [(len(case.prompt_ids), len(case.token_ids)) for case in checkpoints.reference(family)]
    windows = {layer.window for layer in model.attention if layer.window}
    for edge in {PREFILL_CHUNK, *windows}:
        assert any(prompt > 2 * edge for prompt, _ in spans)
        assert any(prompt < edge < prompt + made for prompt, made in spans)


@pytest.mark.parametrize(("family", "target"), BUILT)
def test_f32_equals_transformers(family, target):
    bundle = tiny_bundle(family, target)
    assert_equals_transformers(bundle, family)
    assert NO_KERNEL not in bundle.manifest.details


@pytest.mark.parametrize(
    ("family", "target"), matrix(checkpoints.ALL_FAMILIES, TARGETS, usually=[("gemma4", "host")])
)
def test_skd_gives_the_same_when_it_drafts_and_goes_back(family, target):
    case = checkpoints.reference(family)[-1]
    ids, count = case.prompt_ids + case.token_ids, len(case.token_ids)
    with (
        connect(tiny_bundle(family, target), "emulator") as deployment,
        Session(deployment) as chat,
    ):
        for given in (0, count // 2, 3):
            request = Request(ids[: len(ids) - count + given], count - given, ignore_stops=True)
            assert [x.token for x in chat.run(request, reuse=Reuse())] == case.token_ids[given:]


@pytest.mark.parametrize(
    ("family", "target"),
    matrix(
        checkpoints.ALL_FAMILIES, TARGETS, usually=[(x, "host") for x in ("granite", "smollm3")]
    ),
)
def test_every_sum_is_a_kernels(family, target):
    model = load_model(Checkpoint.open(checkpoints.tiny(family)))
    module = new_module(WeightPlan("q8"), load_profile(target), kernels=True)
    assert Decoder(module, model.attention, model.hidden).checks_drafts


@pytest.mark.parametrize(
    ("family", "target"),
    matrix(["gemma2", "gemma4"], ["host"], usually=[("gemma3_text", "host"), ("qwen2", "arm32")]),
)
def test_f32_equals_transformers_without_kernels(family, target):
    assert_equals_transformers(tiny_bundle(family, target, kernels=False), family)


def test_f32_equals_transformers_with_external_weights():
    assert_equals_transformers(tiny_bundle(external=True), "llama")


@pytest.mark.parametrize("kernels", [True, False])
def test_a_sliding_layer_resumes_after_its_cache_has_wrapped(kernels):
    bundle = tiny_bundle("gemma3_text", kernels=kernels)
    case, past = checkpoints.reference("gemma3_text")[-1], 117
    state, _ = generate(bundle, Request(case.prompt_ids[:past], 0, save_state=True))
    rest = Request(case.prompt_ids[past:], 1, saved=past, past=past, logit_rows=1)
    np.testing.assert_allclose(generate(bundle, rest, state)[1][0], case.logits, atol=1e-3)


@pytest.mark.parametrize("kernels", [True, False])
def test_only_global_layers_grow_with_the_position(kernels):
    bundle = tiny_bundle("gemma3_text", kernels=kernels)
    short, long = (
        generate(bundle, Request([7] * length, 0, save_state=True))[0] for length in (128, 256)
    )
    keys_and_values_of_one_layer = 2 * checkpoints.CONFIGS["gemma3_text"]["head_dim"]
    assert long.size - short.size == 128 * keys_and_values_of_one_layer


# The largest error allowed, as a share of the logits' spread. The float formats are given the
# checkpoints that are stored in them, and the integer kernels also round their activations.
@pytest.mark.parametrize(
    ("family", "target", "weights", "kernels", "tolerance"),
    [
        ("gemma3_text", "host", "bf16", True, 1e-3),
        ("qwen2", "arm32", "f16", True, 1e-3),
        ("llama", "arm64-dotprod", "q8", True, 0.05),
        ("gemma3_text", "arm32", "q8", True, 0.05),
        ("qwen3", "valhall4", "q8", True, 0.05),
        ("qwen2", "host", "q4", True, 0.05),
        ("qwen3", "host", "q4", False, 1e-3),
        *matrix(ADDED, ["host"], ["q8", "q4"], [True], [0.05], usually=[]),
        *matrix(["gemma2", "gemma4"], ["arm32", "valhall4"], ["q8"], [True], [0.05], usually=[]),
    ],
)
def test_narrow_weights_give_what_numpy_does_with_them(family, target, weights, kernels, tolerance):
    checkpoint, case = Checkpoint.open(checkpoints.tiny(family)), checkpoints.reference(family)[-1]
    recipe = Recipe(load_profile(target), weights, kernels=kernels)
    model, forced = load_model(checkpoint), case.token_ids[:-1]
    plan = plan_language_model(model, checkpoint, recipe, silent)
    # Some families cut a stored tensor into parts, so the graph is rounded, not the file.
    ids = np.array(case.prompt_ids + forced, np.int32)
    graph = forward_graph(model, len(ids), len(case.prompt_ids) - 1)
    [expected] = known_answer(graph, plan, ids).outputs
    actual = logits_after(tiny_bundle(family, target, weights, kernels), case, forced)
    assert np.sqrt(np.square(actual - expected).mean()) < tolerance * expected.std()


def test_smollm2_at_f32_equals_transformers(tmp_path):
    cases = checkpoints.reference("smollm2")
    assert max(len(case.prompt_ids) for case in cases) > 500
    with connect(build(checkpoints.SMOLLM2, weights="f32", output=tmp_path / "f32")) as deployment:
        for case in cases:
            request = Request(case.prompt_ids, 64, ignore_stops=True)
            assert list(run_request(deployment, request)) == case.token_ids
