"""Every CPU kernel against its decomposition, on each instruction set."""

import operator
from dataclasses import replace
from functools import cache

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.kernels.cpu import cpu_kernels, isa
from skdeploy.boards.kernels.cpu.attention import LARGEST_HEAD
from skdeploy.boards.kernels.cpu.kernel_set import CpuKernels
from skdeploy.boards.kernels.values import I32
from skdeploy.boards.profile import load_profile
from skdeploy.boards.runner import iree_runner, portable_runner
from skdeploy.deploy.transport.emulator import EmulatorTransport
from skdeploy.export.language import AttentionSpec
from skdeploy.export.quantize import WeightPlan
from tests.boards.kernel_cases import (
    CASES,
    EmbedCase,
    NarrowCacheCase,
    ProjectCase,
    SelfAttentionCase,
    caller,
    compile_cases,
    shared_module,
)
from tests.support.needs import need

# Each board's kernels share their work out for another number of threads. `host` is there for
# AVX-512, which qemu lacks.
THREADS = {
    "host": 2,
    "x86-64": 5,
    "arm64": 4,
    "arm64-dotprod": 8,
    "arm64-i8mm": 2,
    "arm32": 3,
    "arm32-dotprod": 1,
}
QEMU = {"x86_64": "qemu-x86_64", "aarch64": "qemu-aarch64", "armv7": "qemu-arm"}

CPU_ONLY = [
    ProjectCase("several_panels", "q4", (35,), 1200, 9),
    NarrowCacheCase(
        "narrow", "q8", AttentionSpec(9, 3, 64), (1, 63, 64, 1, 9, 64, 64, 1), pairs=32
    ),
    NarrowCacheCase(
        "narrow_ring", "q8", AttentionSpec(7, 1, 32, 33), (31, 64, 1, 35, 1, 64, 1), value_size=1e6
    ),
]

# The most that a kernel keeps on its stack, and a row just too wide for that.
LARGEST = [
    ProjectCase("fills_the_stack", "f32", (5,), 7168, 3),
    ProjectCase("passes_the_stack", "f32", (5,), 7169, 3),
    SelfAttentionCase("largest_head", "q8", AttentionSpec(12, 1, LARGEST_HEAD), (3, 1), pairs=256),
    NarrowCacheCase("largest_narrow", "q8", AttentionSpec(12, 1, LARGEST_HEAD), (3, 1)),
]


def cases_for(board):
    """Later ARM instructions change only the kernels that multiply integers."""
    kinds = {"dotprod": ProjectCase | EmbedCase | NarrowCacheCase, "i8mm": ProjectCase}
    if kind := kinds.get(board.rpartition("-")[2]):
        return [case for case in CASES + CPU_ONLY if isinstance(case, kind) and case.is_quantised]
    if board != "host":
        return CASES + CPU_ONLY
    sets = (cpu_kernels(load_profile(x), WeightPlan("q8")).isa for x in ("host", "x86-64"))
    return LARGEST + ([] if operator.eq(*sets) else CASES + CPU_ONLY)


@pytest.fixture(scope="module")
def command_for():
    @cache
    def command(board):
        profile = load_profile(board).model_copy(update={"threads": THREADS[board]})
        if profile.arch == host_arch():
            runner = [iree_runner(profile.arch)]
        else:
            # Under qemu, ours starts several times sooner than IREE's.
            need(QEMU[profile.arch])
            runner = [*EmulatorTransport(profile).launcher, portable_runner(profile.arch)]
        module = shared_module(cases_for(board), cpu_kernels, profile)
        return [*runner, f"--module={module}", "--device=local-task"]

    return command


@pytest.mark.parametrize(
    ("board", "case"),
    [
        pytest.param(board, case, id=f"{board}-{case.name}")
        for board in THREADS
        for case in cases_for(board)
    ],
)
def test_kernel_equals_its_decomposition(command_for, board, case, tmp_path):
    case.check(caller(command_for(board), case, tmp_path), exact=True)


class PlainAvx512(isa.Avx512):
    """`vpdpbusd` in ordinary arithmetic."""

    def add(self, sums, weights, inputs):
        unsigned, signed = weights[0].bitcast(I32), inputs[0].bitcast(I32)
        return sum(((unsigned >> n & 255) * (signed << 24 - n >> 24) for n in (0, 8, 16, 24)), sums)


def test_the_avx512_layouts_on_a_cpu_that_may_lack_it(tmp_path, monkeypatch):
    real = isa.instruction_set("x86_64", ["avx512f", "avx512bw", "avx512vl", "avx512vnni"])
    plain = replace(real, q8=PlainAvx512(), q4=PlainAvx512(), tiles=1, tokens=2, queries=2)
    monkeypatch.setattr(isa.InstructionSet, "pin", lambda self, value: value)
    names = "mixed", "q2_residual", "narrow_ring", "shortlist"
    cases = [case for case in CASES + CPU_ONLY if case.name in names]
    module = compile_cases(
        cases, lambda _, plan: CpuKernels(plain, plan, 2), load_profile("host"), tmp_path
    )
    command = [iree_runner(host_arch()), f"--module={module}", "--device=local-sync"]
    assert len(cases) == len(names)
    for case in cases:
        case.check(caller(command, case, tmp_path), exact=True)


def test_a_cpu_without_avx2_gets_the_decomposition():
    profile = load_profile("x86-64").model_copy(update={"cpu_features": ("sse4.2",)})
    assert cpu_kernels(profile, WeightPlan("q8")) is None
