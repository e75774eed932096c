"""The form of emitted StableHLO, as jaxlib parses it. tests/conformance checks its numbers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from jaxlib.mlir import ir

from skdeploy.export import (
    Dim,
    DType,
    Entry,
    SkdeployError,
    TensorType,
    composite,
    export_functions,
    ops,
    to_stablehlo,
    trace,
    weight,
)
from tests.support import checkpoints
from tests.support.command import SKDEPLOY
from tests.support.exports import LoadedExport, interpret, parse_with_jaxlib, without_composites

N = Dim("n")


def parsed(function, *types, **options):
    return parse_with_jaxlib(to_stablehlo(trace(function, *types), **options))


def body(module, name=None):
    """The first function's operations."""
    operations = [x.operation for x in module.body.operations[0].regions[0].blocks[0].operations]
    return [x for x in operations if name in (None, x.name.removeprefix("stablehlo."))]


@pytest.mark.parametrize("extent", [4, N])
def test_identities_vanish(extent):
    module = parsed(lambda x: x.reshape(-1, 3)[:, 0:3][...], TensorType([extent, 3]))
    assert [x.name for x in body(module)] == ["func.return"]


def test_a_dynamic_broadcast_shares_its_shape_and_carries_hints():
    module = parsed(lambda x, row: (x + row) * 2 - 1, TensorType([N, 3]), TensorType([1, 3]))
    row, *others = body(module, "dynamic_broadcast_in_dim")
    assert len(others) == 2 and all(x.operands[1] == row.operands[1] for x in others)
    assert len(body(module, "get_dimension_size")) == 1
    assert list(row.attributes["known_expanding_dimensions"]) == [0]
    assert list(row.attributes["known_nonexpanding_dimensions"]) == [1]


@pytest.mark.parametrize(
    ("rules", "lengths", "kind"),
    [
        ({}, False, "none"),
        ({"causal": True}, False, "causal"),
        ({"causal": True, "window": 4}, False, "slidingWindow"),
        ({}, True, "keyPadding"),
        ({"causal": True}, True, "combined"),
        ({"window": 4, "right_context": 2}, True, "combined"),
    ],
)
def test_sdpa_has_the_operands_and_attributes_that_vendors_match(rules, lengths, kind):
    def function(q, k, v, mask, key_lengths):
        return ops.sdpa(q, k, v, mask=mask, key_lengths=key_lengths if lengths else None, **rules)

    types = [TensorType([1, count, N, 16]) for count in (4, 2, 2)]
    types += [TensorType([1, 4, N, N]), TensorType([1], DType.I32)]
    module = parsed(function, *types, composites=True)
    [op] = body(module, "composite")
    assert (op.attributes["name"].value, op.attributes["version"].value) == ("skainet.sdpa", 1)
    assert [x.arg_number for x in map(ir.BlockArgument, op.operands)] == [*range(4 + lengths)]
    assert {x.name: x.attr.value for x in op.attributes["composite_attributes"]} == {
        "scale": 0.25,
        "causal": rules.get("causal", False),
        "window": rules.get("window", 0),
        "rightContext": rules.get("right_context", 0),
        "maskKind": kind,
    }


@pytest.mark.parametrize("keys", [7, N])
def test_grouped_attention_does_not_repeat_keys_or_values(keys):
    types = [TensorType([1, 6, 3, 8]), *[TensorType([1, 2, keys, 8])] * 2]
    module = parsed(ops.sdpa, *types)
    products = body(module, "dot_general")
    assert [ir.BlockArgument(x.operands[1]).arg_number for x in products] == [1, 2]


def test_numpys_integers_are_written_as_numbers():
    def function(x):
        turned = x.transpose(np.argsort([1, 0]))[np.int64(-2) :, np.int32(1)]
        return composite("vendor.op", abs, turned, name=np.int64(2), gain=np.float32(0.5))

    module = parsed(function, TensorType([2, 3]), composites=True)
    [op] = body(module, "composite")
    attributes = {x.name: x.attr.value for x in op.attributes["composite_attributes"]}
    assert attributes == {"name": 2, "gain": 0.5}
    assert interpret(module, np.float32([[1, 2, 3], [4, -5, 6]]))[0].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (lambda graph: to_stablehlo(abs), "the graph that trace gives"),
        (lambda graph: to_stablehlo({"f": abs}), "the graph that trace gives"),
        (lambda graph: to_stablehlo(graph, composites=["sdpa"]), "needs a namespace"),
        (lambda graph: Entry(graph, ["x"], ["y"]), "map a name to its meaning"),
    ],
)
def test_refusals_name_the_cause(export, message):
    with pytest.raises(SkdeployError, match=message):
        export(trace(abs, TensorType([2])))


def test_one_private_decomposition_for_each_set_of_types_and_attributes():
    def function(a, b):
        return [ops.gelu(ops.gelu(a)), ops.gelu(a, approximate=True), ops.gelu(b), ops.erf(b)]

    module = parsed(function, TensorType([2]), TensorType([3]), composites=True)
    entry, *private = module.body.operations
    assert entry.attributes["sym_name"].value == "main"
    assert [x.attributes["sym_visibility"].value for x in private] == ["private"] * 4
    assert len(body(module, "composite")) == 5


def test_a_policy_keeps_only_the_composites_that_it_names():
    module = parsed(lambda x: ops.erf(ops.gelu(x)), TensorType([2]), composites=["skainet.erf"])
    assert [x.attributes["name"].value for x in body(module, "composite")] == ["skainet.erf"]


def test_any_name_is_escaped_and_stablehlos_interpreter_agrees():
    odd = 'a"b\\c\n} é'
    values = np.array([1.5, -np.inf, 1e-42], np.float32)

    def function(x):
        operands = x, weight(odd, values), x
        return composite("vendor.op", lambda a, b, c: a * b + c, *operands, **{odd: odd})

    module = parsed(function, TensorType([3]), composites=True)
    [op] = body(module, "composite")
    assert op.attributes["composite_attributes"][odd].value == odd
    x = np.array([2, 3, 0], np.float32)
    np.testing.assert_array_equal(interpret(module, x)[0], x * values + x)


def test_output_is_the_same_from_run_to_run(tmp_path):
    for seed in "12":
        output = tmp_path / seed / "model.mlir"
        command = [*SKDEPLOY, "export", checkpoints.tiny("gemma3_text"), "--composites", "-o"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([*command, output], env=environment, check=True, stdout=sys.stderr)
    first, second = ({x.name: x.read_bytes() for x in (tmp_path / s).iterdir()} for s in "12")
    assert first == second and set(first) == {"model.mlir", "model.io.json"}
    assert without_composites(parse_with_jaxlib(first["model.mlir"].decode()))


def test_large_weights_go_beside_the_module(tmp_path):
    matrix = np.random.RandomState(0).standard_normal((2049, 2048)).astype(np.float32)
    graph = trace(lambda x: ops.linear(x, weight("matrix", matrix)), TensorType([N, 2048]))
    exported = export_functions(graph, tmp_path / "new folder" / "f.mlir")
    assert exported.module.stat().st_size < 2000
    [described] = json.loads(exported.description.read_text())["entries"]["main"]["outputs"]
    assert (described["shape"], described["dtype"]) == (["n", 2049], "f32")
    x = matrix[:2] / 50
    result = LoadedExport(exported, tmp_path).call("main", {"input0": x})["output0"]
    np.testing.assert_allclose(result, x @ matrix.T, atol=1e-4)


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    graph = trace(abs, TensorType([2]))
    before = export_functions(graph, tmp_path / "f.mlir").module.read_bytes()
    with pytest.raises(SkdeployError, match="cannot name an entry"):
        export_functions({"two words": graph}, tmp_path / "f.mlir")
    with pytest.raises(SkdeployError, match=r"ends in \.mlir"):
        export_functions(graph, tmp_path)
    assert (tmp_path / "f.mlir").read_bytes() == before
    assert {x.name for x in tmp_path.iterdir()} == {"f.mlir", "f.io.json"}
