"""The estimate of scratch memory, against what IREE's allocator counts."""

import re
import subprocess

import numpy as np
import pytest

from skdeploy.boards.compile import compile_graphs, new_module
from skdeploy.boards.footprint import scratch_bytes
from skdeploy.boards.profile import load_profile
from skdeploy.export import ops
from skdeploy.export.graph import trace
from skdeploy.export.primitives import Parameter
from skdeploy.export.quantize import WeightPlan
from skdeploy.export.shapes import TensorType
from skdeploy.export.tensor import apply
from tests.support.runners import runner_command

TOKENS, WIDTH = 8, 512


def layers(x):
    def matrix(name):
        return apply(Parameter(name, (WIDTH, WIDTH), lambda: np.eye(WIDTH, dtype=np.float32)))

    for layer in range(3):
        x = ops.linear(x, matrix(f"gate{layer}")) * ops.linear(x, matrix(f"up{layer}"))
    return x


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_without_kernels_it_counts_the_widened_matrices(tmp_path, weights):
    graph = trace(layers, TensorType([TOKENS, WIDTH]))
    plan, profile = WeightPlan(weights), load_profile("host")
    estimate = scratch_bytes([new_module(plan, profile, kernels=False).prepare(graph)], {})
    module = compile_graphs({"layers": graph}, plan, profile, tmp_path, kernels=False).module
    command = [*runner_command("host-iree")[0], f"--module={module}", "--module_mode=mmap"]
    command += ["--function=layers", f"--input={TOKENS}x{WIDTH}xf32=1", "--print_statistics"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    peak = int(re.search(r"DEVICE_LOCAL: *(\d+)B peak", said)[1])
    assert 4 * WIDTH * WIDTH < peak <= estimate <= 2 * peak
