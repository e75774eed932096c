"""Every Vulkan kernel against its decomposition, on lavapipe."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from benchmarks.spirv import Op, count, shaders
from skdeploy.boards.kernels.vulkan.kernel_set import vulkan_kernels
from skdeploy.boards.kernels.vulkan.project import TILE_TOKENS
from skdeploy.boards.profile import load_profile
from skdeploy.export.graph import parameters_of
from skdeploy.export.language import AttentionSpec
from skdeploy.export.quantize import BLOCK
from tests.boards.kernel_cases import (
    CASES,
    AttentionCase,
    EmbedCase,
    GreedyCase,
    ProjectCase,
    SelfAttentionCase,
    ShortlistCase,
    compile_cases,
    shared_module,
)
from tests.support.lavapipe import call_on_lavapipe

SMALL_BINDING = 4096


@dataclass(frozen=True)
class FaintProjectCase(ProjectCase):
    """The weights are so small that their f16 scales are subnormal."""

    def random(self, label, *shape):
        return super().random(label, *shape) * (1e-3 if label == 0 else 1)


@dataclass(frozen=True)
class ManyIdsCase(EmbedCase):
    """More ids than a dispatch may have workgroups, some of them outside the table."""

    def check(self, call, exact):
        self.check_rows(call, exact, 0, np.arange(66000, dtype=np.int32) % (self.rows + 4) - 2)


class Sharded:
    """The matrix takes three bindings."""

    def graph(self, kernels, tokens):
        graph = super().graph(replace(kernels, max_binding_bytes=SMALL_BINDING), tokens)
        shards = [x for name, x in parameters_of([graph]).items() if ":tiles" in name]
        assert [x.type.nbytes <= SMALL_BINDING for x in shards] == [True] * 3
        return graph


class ShardedProjectCase(Sharded, ProjectCase):
    pass


class ShardedShortlistCase(Sharded, ShortlistCase):
    pass


class ShardedEmbedCase(Sharded, EmbedCase):
    pass


ALL_CASES = [
    *CASES,
    ProjectCase("q8_long_rows", "q8", (13,), 333, 9),
    ProjectCase("q4_long_rows", "q4", (13,), 333, 9),
    ProjectCase("q8_many_rounds", "q8", (2101,), 32, 3, residual=True),
    ProjectCase("f16_too_wide_to_share", "f16", (9,), 3656, 3),
    FaintProjectCase("q8_faint", "q8", (8,), 64, 3),
    ManyIdsCase("many_ids", "f16", 5, 2),
    GreedyCase("greedy_many_runs", "f32", 17 * 1024 + 4),
    AttentionCase("odd_heads", "f32", AttentionSpec(2, 1, 37), 3, 21),
    SelfAttentionCase("widest", "q4", AttentionSpec(2, 1, 256), (9, 1), pairs=128, head_norms=True),
    SelfAttentionCase("narrow_odd", "q8", AttentionSpec(1, 1, 13), (1, 5)),
    ShardedProjectCase("shards", "f16", (30, 30), 75, 9, "rms", "silu", True, True, True),
    ShardedShortlistCase("shortlist_shards", "q8", 150, 45, 3),
    ShardedEmbedCase("embed_shards", "q8", 150, 45),
]


@pytest.fixture(scope="module")
def module():
    return shared_module(ALL_CASES, vulkan_kernels, load_profile("valhall4"))


def check(module, case, board):
    def call(entry, *arrays):
        return call_on_lavapipe(module, f"{case.name}_{entry}", arrays, board)

    case.check(call, exact=True)


@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: case.name)
def test_kernel_equals_its_decomposition(module, case):
    check(module, case, "valhall4")


def test_the_kernels_work_in_a_desktops_subgroups_of_32(tmp_path):
    names = {"q8_long_rows", "embed_q4", "greedy_many_runs", "narrow_odd", "shortlist"}
    cases = [case for case in ALL_CASES if case.name in names]
    module = compile_cases(cases, vulkan_kernels, load_profile("desktop-gpu"), tmp_path)
    assert len(cases) == len(names)
    for case in cases:
        check(module, case, "desktop-gpu")


def loops(module, kernel, op):
    found = [(x, x.loop_around(op)) for x in shaders(module) if x.name.startswith(kernel)]
    return [(shader, loop) for shader, loop in found if loop]


@pytest.mark.parametrize(
    ("kernel", "tokens"), [("matrixvector", 1), ("matrixproduct", TILE_TOKENS)]
)
def test_products_use_integer_dot_products_and_128_bit_loads(module, kernel, tokens):
    # The compiler removes the loop over a short row. The two long ones are q4 and q8.
    tightest = sorted(loops(module, kernel, Op.S_DOT), key=lambda found: len(found[1]))[:2]
    weight_vectors = []
    for shader, loop in tightest:
        assert count(loop, Op.S_DOT) == tokens * 2 * BLOCK // 4
        bits = Counter(shader.load_bits(loop) + shader.load_bits(loop, shared=True))
        # Only the scales are read a word at a time: the weights' and each token's.
        assert bits.keys() == {32, 128} and bits[32] == 1 + tokens
        weight_vectors.append(bits[128] - 2 * tokens)
    assert sorted(weight_vectors) == [2, 4]


def test_attention_reads_a_narrow_cache_128_bits_at_a_time(module):
    found = loops(module, "attend", Op.CONVERT_S_TO_F)
    assert found
    for shader, loop in found:
        assert Counter(shader.load_bits(loop)) == {128: 4, 32: 2}
        assert not shader.load_bits(loop, shared=True)
