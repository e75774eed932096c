"""Functions as users write them: any rank, `@`, several checkpoints, and uniform weights."""

import math
import random
import re
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from skdeploy.boards.compile import compile_graphs, compile_module, new_module
from skdeploy.boards.gaps import large_operations
from skdeploy.boards.kernels.builder import Var, loop
from skdeploy.boards.kernels.cpu.attention import LARGEST_HEAD
from skdeploy.boards.kernels.values import INDEX
from skdeploy.boards.profile import load_profile
from skdeploy.deploy import build_functions, connect
from skdeploy.deploy.bundles.building import REUSED
from skdeploy.export import (
    Dim,
    DType,
    TensorType,
    composite,
    evaluate,
    export_functions,
    ops,
    trace,
    weight,
)
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.entries import language_entries
from skdeploy.export.graph import parameters_of
from skdeploy.export.models import load_model
from skdeploy.export.ops.basic import reshape_by_gather
from skdeploy.export.quantize import WeightPlan
from skdeploy.export.rewrites import WeightNames, as_built
from skdeploy.export.shapes import resolve
from skdeploy.export.stored import store_matrices
from tests.support import checkpoints
from tests.support.command import skdeploy
from tests.support.exports import LoadedExport
from tests.support.runners import run_module

BATCH, TIME = Dim("batch"), Dim("time")
SIZES = {BATCH: 3, TIME: 5}


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def sample(shape):
    return normal(*(resolve(extent, SIZES) for extent in shape), seed=1)


MATRIX, BIAS = normal(64, 64), normal(64)
W, B = weight("W", MATRIX), weight("B", BIAS)
OTHER = normal(64, 64, seed=2)
PRODUCTS = {
    "stack": ([2, TIME, 64], lambda x: ops.linear(x, W, B), lambda x: x @ MATRIX.T + BIAS),
    "batches": ([BATCH, TIME, 64], lambda x: x @ W, lambda x: x @ MATRIX),
    "transposed": ([BATCH, 5, 64], lambda x: x @ W.transpose(), lambda x: x @ MATRIX.T),
    "from_the_left": ([BATCH, 64, TIME], lambda x: W @ x, lambda x: MATRIX @ x),
    "columns": ([64, TIME], lambda x: W.transpose() @ x, lambda x: MATRIX.T @ x),
    "vector": ([64], lambda x: ops.linear(x, W.transpose()), lambda x: x @ MATRIX),
    "composite": ([TIME, 64], lambda x: composite("a.b", ops.matmul, x, W), lambda x: x @ MATRIX),
    "namesake": ([TIME, 64], lambda x: ops.linear(x, weight("W", OTHER)), lambda x: x @ OTHER.T),
}
GRAPHS = {name: trace(f, TensorType(shape)) for name, (shape, f, _) in PRODUCTS.items()}


def check_products(call, names=PRODUCTS):
    for name in names:
        shape, _, reference = PRODUCTS[name]
        expected = reference(sample(shape))
        [actual] = call(name, [sample(shape)])
        np.testing.assert_allclose(actual, expected, atol=0.04 * expected.std(), err_msg=name)


def test_every_product_by_a_matrix_is_quantised_and_right(tmp_path):
    bundle = build_functions(GRAPHS, weights="q8", output=tmp_path / "bundle")
    assert bundle.manifest.weight_bytes == 3 * 64 * 64 * 34 // 32 + BIAS.nbytes
    with connect(bundle) as deployment:
        check_products(deployment.call)


@pytest.mark.parametrize(("target", "kernels"), [("valhall4", True), ("host", False)])
def test_products_of_dynamic_stacks_elsewhere(tmp_path, target, kernels):
    graphs = {name: GRAPHS[name] for name in ("stack", "batches")}
    plan, profile = WeightPlan("q8"), load_profile(target)
    built = compile_graphs(graphs, plan, profile, tmp_path, kernels=kernels)
    check_products(partial(run_module, built.module, target=target), graphs)


def test_an_export_quantises_them_too():
    stored = {name: store_matrices(graph, WeightPlan("q8")) for name, graph in GRAPHS.items()}
    check_products(lambda name, arrays: evaluate(stored[name], *arrays))
    del stored["composite"]  # An export keeps a user's composite as it is.
    for graph in stored.values():
        assert DType.I8 in {x.dtype for x in parameters_of([graph]).values()}


def test_random_reshapes_are_numpys():
    chance = random.Random(0)

    def grouped(factors):
        groups = [[] for _ in range(chance.randint(1, 4))]
        for factor in factors:
            chance.choice(groups).append(factor)
        return [math.prod(group) for group in groups]

    for _ in range(200):
        factors = [BATCH, TIME + 1, 2, 3]
        source, target = grouped(factors), grouped(factors)

        def function(x, *_, target=target):
            direct = x.reshape(target)
            return direct, reshape_by_gather(x, direct.shape)

        shapes = source, [BATCH, TIME]
        arrays = [*map(sample, shapes)]
        for actual in evaluate(trace(function, *map(TensorType, shapes)), *arrays):
            np.testing.assert_array_equal(actual, arrays[0].reshape(sample(target).shape))


def test_two_checkpoints_keep_their_own_weights(tmp_path):
    folders = checkpoints.tiny(), checkpoints.write(tmp_path, "qwen3")
    graphs = [language_entries(load_model(Checkpoint.open(x)))["prefill"].graph for x in folders]
    names, ids = WeightNames(), np.arange(5, dtype=np.int32)
    built = [as_built(names.made_distinct(graph)) for graph in (*graphs, graphs[1])]
    assert len(parameters_of(built)) == sum(len(parameters_of([graph])) for graph in graphs)
    for before, after in zip(graphs, built, strict=False):
        np.testing.assert_array_equal(evaluate(before, ids)[0], evaluate(after, ids)[0])


def test_a_model_and_its_fine_tune_stay_apart_when_built_and_exported(tmp_path):
    tuned = checkpoints.write(tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    save_file({key: x * 2 for key, x in tensors.items()}, tuned / "model.safetensors")
    graphs = {
        name: trace(load_model(Checkpoint.open(folder)).logits, TensorType([1, 72]))
        for name, folder in {"base": checkpoints.tiny(), "tuned": tuned}.items()
    }
    x = normal(1, 72)
    expected = {name: evaluate(graph, x)[0] for name, graph in graphs.items()}
    assert not np.allclose(*expected.values())
    export = LoadedExport(export_functions(graphs, tmp_path / "both.mlir"), tmp_path)
    with connect(build_functions(graphs, output=tmp_path / "bundle")) as deployment:
        for name in graphs:
            for [actual] in (deployment.call(name, [x]), export.call(name, {"input0": x}).values()):
                np.testing.assert_allclose(actual, expected[name], atol=1e-3)


def test_uniform_weights_compile_in_a_loop(tmp_path):
    module = new_module(WeightPlan("f32"), profile := load_profile("host"), kernels=True)
    ones, zeros = (weight(str(x), np.full(64, x, np.float32)) for x in (1, 0))
    row = TensorType([1, 64])
    step = module.prepare(trace(lambda x: ops.linear(ops.layer_norm(x, ones, zeros), W), row))

    def repeat(x, count):
        last = Var(x.value)
        for _ in loop(0, count.element(0).to(INDEX)):
            last.value = module.call(step, [x.holding(last.value)])[0].value
        return [x.holding(last.value)]

    module.add_function("repeat", [row, TensorType([1], DType.I32)], repeat)
    built = compile_module(module, profile, tmp_path)
    expected = x = normal(1, 64)
    for _ in range(2):
        expected = (expected - expected.mean()) / expected.std() @ MATRIX.T
    [actual] = run_module(built.module, "repeat", [x, np.array([2], np.int32)])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_large_operations_without_a_kernel_are_named():
    large = weight("large", normal(512, 512))

    def named(function, *shapes):
        module = new_module(WeightPlan("q8"), load_profile("arm64"), kernels=True)
        return large_operations([module.prepare(trace(function, *map(TensorType, shapes)))])

    assert not named(lambda x: x @ large, [2, TIME, 512])
    assert not named(lambda x: x @ x, [8, 8])
    [warning] = named(lambda x: x @ large[:, 1:] + x @ large[:, :-1], [TIME, 512])
    assert "[time, 512] and [512, 511] has no kernel" in warning and "reads large" in warning
    [warning] = named(lambda x: ops.attention(x, x, x, head_dim=1024), [TIME, 1024])
    assert warning.startswith("skdeploy.attention of [time, 1024]")


def test_build_functions_warns_of_them_at_the_callers_line(tmp_path):
    graph = trace(lambda x: x @ x, TensorType([64, 64]))
    with pytest.warns(UserWarning, match=r"\[64, 64\] and \[64, 64\] has no kernel") as caught:
        build_functions({"square": graph}, output=tmp_path / "bundle")
    assert [warning.filename for warning in caught] == [__file__]


def test_the_command_names_them_even_when_it_reuses_the_bundle(tmp_path):
    sizes = {"num_hidden_layers": 1, "head_dim": 2 * LARGEST_HEAD}
    model = checkpoints.write(tmp_path / "model", **sizes)
    first, again = (skdeploy("build", model, "--weights=f32", cwd=tmp_path) for _ in range(2))
    assert REUSED in again.stderr
    for result in (first, again):
        assert re.search("warning: skainet.sdpa of .* has no kernel", result.stderr)
