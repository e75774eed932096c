from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.compile import compile_graphs
from skdeploy.boards.features import BASELINE, host_arch
from skdeploy.boards.profile import Profile
from skdeploy.export import ops
from skdeploy.export.graph import trace
from skdeploy.export.quantize import WeightPlan
from skdeploy.export.shapes import Dim, DType, TensorType
from skdeploy.export.tensor import weight

ECHOED = [DType.F32, DType.F16, DType.BF16, DType.I32, DType.I8, DType.BOOL]


@dataclass(frozen=True)
class Small:
    """`layer` multiplies by an external weight; `echo` returns a tensor of each type."""

    module: Path
    parameters: Path

    @property
    def layer(self):
        return [f"--parameters=model={self.parameters}", "--input=3x4xf32=1,2,3,4,5,6,7,8,9,0,1,2"]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """For the plainest CPU, so that every machine fuzzes the same bytes."""
    matrix = weight("matrix", np.arange(20, dtype=np.float32).reshape(5, 4))
    graphs = {
        "layer": trace(lambda x: ops.linear(x, matrix) + 1, TensorType([Dim("rows"), 4])),
        "echo": trace(lambda *xs: xs, *(TensorType([Dim(t.value), 2], t) for t in ECHOED)),
    }
    profile = Profile(name="plain", arch=host_arch(), cpu_features=BASELINE[host_arch()])
    folder = tmp_path_factory.mktemp("small")
    built = compile_graphs(
        graphs, WeightPlan("f32"), profile, folder, kernels=False, external_weights=True
    )
    return Small(built.module, built.parameters)
