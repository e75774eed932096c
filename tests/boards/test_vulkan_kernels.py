"""Every Vulkan kernel against its decomposition, on lavapipe."""

import os
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest

from skdeploy.boards.kernels.vulkan.kernel_set import vulkan_kernels
from skdeploy.boards.profile import load_profile
from skdeploy.deploy.transport import open_transport
from skdeploy.export.language import AttentionSpec
from skdeploy.export.quantize import WeightPlan
from tests.boards.kernel_cases import (
    CASES,
    AttentionCase,
    EmbedCase,
    GreedyCase,
    ProjectCase,
    SelfAttentionCase,
    caller,
    compile_cases,
)
from tests.support.needs import need

pytestmark = pytest.mark.xdist_group("vulkan-kernels")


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


GPU_CASES = [
    ProjectCase("q8_many_rounds", "q8", (2101,), 32, 3, residual=True),
    ProjectCase("f16_too_wide_to_share", "f16", (9,), 3656, 3),
    FaintProjectCase("q8_faint", "q8", (8,), 64, 3),
    ManyIdsCase("many_ids", "f16", 5, 2),
    GreedyCase("greedy_many_runs", "f32", 17 * 1024 + 4),
    AttentionCase("odd_heads", "f32", AttentionSpec(2, 1, 37), 3, 21),
    SelfAttentionCase("widest", "q4", AttentionSpec(2, 1, 256), (9, 1), pairs=128, head_norms=True),
    SelfAttentionCase("narrow_odd", "q8", AttentionSpec(1, 1, 13), (1, 5)),
]
SHARDED_CASES = [
    ProjectCase("q4_shards", "q4", (100, 100), 75, 9, "rms", "silu", True, True, True),
    EmbedCase("embed_shards", "q8", 150, 45),
]


def with_gpu(board, **changes):
    profile = load_profile(board)
    return profile.model_copy(update={"gpu": profile.gpu.model_copy(update=changes)})


@pytest.fixture(scope="module")
def lavapipe():
    need("lavapipe")
    with open_transport("emulator", profile=load_profile("valhall4")) as transport:
        yield [transport.runner(), "--device=vulkan"], os.environ | transport.environment


@pytest.mark.parametrize("case", CASES + GPU_CASES, ids=lambda case: case.name)
def test_kernel_equals_its_decomposition(lavapipe, case, tmp_path):
    command, environment = lavapipe
    module = compile_cases([case], vulkan_kernels, load_profile("valhall4"), tmp_path)
    case.check(caller([*command, f"--module={module}"], case, tmp_path, environment), exact=True)
