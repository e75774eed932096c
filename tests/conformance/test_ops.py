"""Every operation, from the public tracer to each target, against NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.compile import compile_graphs
from skdeploy.boards.profile import load_profile
from skdeploy.export import evaluate, ops, to_stablehlo
from skdeploy.export.quantize import WeightPlan
from tests.conformance import attention_cases, basic_cases, layer_cases
from tests.support.exports import (
    compile_stablehlo,
    interpret,
    operation_names,
    parse_with_jaxlib,
    without_composites,
)
from tests.support.runners import run_module
from tests.support.targets import matrix

TARGETS = ("host", "valhall4", "arm32")
GROUPS = {
    "elementwise": basic_cases.ELEMENTWISE,
    "reductions": basic_cases.REDUCTIONS,
    "movement": basic_cases.MOVEMENT,
    "layers": layer_cases.LAYERS,
    "masks": attention_cases.MASKS,
    "rules": attention_cases.RULES,
}
CASES = [case for cases in GROUPS.values() for case in cases]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def graphs_of(cases):
    return {case.name: case.graph() for case in cases}


def check_module(vmfb, cases, target):
    for case in cases:
        for arrays in case.samples():
            case.check(arrays, run_module(vmfb, case.name, arrays, target))


# On arm32, test_built has the movement cases, and the masks have the operations that the rules use.
EXPORTED = matrix(
    GROUPS,
    TARGETS,
    usually=[
        *((group, target) for group in GROUPS for target in ("host", "valhall4")),
        *((group, "arm32") for group in GROUPS if group not in ("movement", "rules")),
    ],
)


@pytest.mark.parametrize(("group", "target"), EXPORTED)
def test_exported(tmp_path, group, target):
    text = to_stablehlo(graphs_of(GROUPS[group]))
    check_module(compile_stablehlo(text, target, tmp_path / "m.vmfb"), GROUPS[group], target)


@pytest.mark.parametrize("target", TARGETS)
def test_built(tmp_path, target):
    """A build spells dynamic extents its own way, and has kernels for some composites."""
    named = {"extents", "quotients", "greedy", "rms_norm", "layer_norm", "conv1d", "flat"}
    named |= {"gqa_by_head_dynamic"}
    cases = [case for case in CASES if case.name in named] + GROUPS["movement"]
    built = compile_graphs(graphs_of(cases), WeightPlan("f32"), load_profile(target), tmp_path)
    check_module(built.module, cases, target)


WITH_COMPOSITES = [
    case for case in CASES if "composite" in to_stablehlo(case.graph(), composites=True)
]


@pytest.mark.parametrize("case", WITH_COMPOSITES, ids=lambda case: case.name)
def test_composite_and_inline_forms_agree(case):
    """In StableHLO's reference interpreter. test_models.py gives composites to IREE."""
    arrays = next(case.samples())
    inline, kept = (
        interpret(parse_with_jaxlib(to_stablehlo(case.graph(), composites=keep)), *arrays)
        for keep in (False, True)
    )
    case.check(arrays, kept)
    for ours, theirs in zip(inline, kept, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@each_case
def test_evaluated(case):
    for arrays in case.samples():
        case.check(arrays, evaluate(case.graph(), *arrays))


def test_random_attention_evaluated():
    for case in map(attention_cases.random_case, range(300)):
        graph = case.graph()
        for arrays in case.samples():
            case.check(arrays, evaluate(graph, *arrays))


@each_case
def test_pure_stablehlo(case):
    for composites in (False, True):
        text = to_stablehlo(case.graph(), composites=composites)
        assert text == to_stablehlo(case.graph(), composites=composites)
        names = set(operation_names(without_composites(parse_with_jaxlib(text))))
        assert {name.split(".")[0] for name in names} <= {"builtin", "func", "stablehlo"}
        assert not names & {"stablehlo.custom_call", "stablehlo.dynamic_reshape"}
        if case.is_static:
            assert not [name for name in names if "dynamic" in name or "dimension_size" in name]


def test_every_op_has_a_case_and_a_line_in_the_docs():
    here = Path(__file__).parent
    used = {
        name
        for path in here.glob("*_cases.py")
        for name in re.findall(r"\bops\.(\w+)", path.read_text())
    }
    listed = set(re.findall(r"`(\w+)[(`]", (here.parents[1] / "docs/ops.md").read_text("utf-8")))
    assert set(ops.__all__) - used == {"Rotation"}
    assert set(ops.__all__) <= listed
