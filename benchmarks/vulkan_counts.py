"""Counts from the compiled Vulkan code, with and without kernels. It needs no GPU.

python -m benchmarks.vulkan_counts [--board valhall4] [--model MODEL]
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.spirv import Op, count, shaders
from skdeploy.boards.compile import compile_graphs, compile_language_model
from skdeploy.boards.features import host_arch
from skdeploy.boards.kernels.interface import PREFILL_CHUNK
from skdeploy.boards.profile import Profile, load_profile
from skdeploy.boards.runner import iree_runner
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.export import ops
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.graph import trace
from skdeploy.export.models import load_model
from skdeploy.export.quantize import BLOCK, WeightPlan
from skdeploy.export.shapes import Dim, TensorType
from skdeploy.export.tensor import weight

ROWS, COLUMNS = 1536, 576
BYTES_PER_Q8_WEIGHT = (BLOCK + 2) / BLOCK


def product_counts(module: Path, tokens: int) -> Counter[str]:
    """What multiplying 32 weights by one token costs, over the shaders that touch weights."""
    totals: Counter[str] = Counter()
    found = shaders(module)
    has_kernel = any(count(shader.instructions, Op.S_DOT) for shader in found)
    for shader in found:
        loop = shader.loop_around(Op.S_DOT if has_kernel else Op.F_MUL)
        if has_kernel:
            products = 4 * count(loop, Op.S_DOT)
        else:
            products = sum(shader.lanes(each) for each in loop if each.op == Op.F_MUL)
            # A dispatch of its own widens the matrix to f32, once for all the tokens.
            products *= tokens if count(loop, Op.CONVERT_S_TO_F) else 1
        loads = shader.load_bits(loop) + shader.load_bits(loop, shared=True)
        counts = {"all": len(loop), "scalar": shader.scalar_operations(loop), "loads": len(loads)}
        if products:
            totals.update({name: value * BLOCK / products for name, value in counts.items()})
    return totals


def print_products(profile: Profile, folder: Path) -> None:
    print(f"A {ROWS} x {COLUMNS} matrix, for 32 weights and one token: with kernels / without\n")
    print("| Product | SPIR-V instructions | Scalar operations | Loads |\n|---|---|---|---|")
    matrix = weight("matrix", np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32))
    for tokens, weights in product((1, PREFILL_CHUNK), ("q8", "q4")):
        x = TensorType([1 if tokens == 1 else Dim("tokens"), COLUMNS])
        graphs, sides = {"main": trace(lambda x: ops.linear(x, matrix), x)}, []
        for kernels in (True, False):
            built = compile_graphs(graphs, WeightPlan(weights), profile, folder, kernels=kernels)
            sides.append(product_counts(built.module, tokens))
        cells = " | ".join(f"{sides[0][name]:.1f} / {sides[1][name]:.1f}" for name in sides[0])
        print(f"| {weights} {'decode' if tokens == 1 else 'prefill'} | {cells} |", flush=True)


def decode_step(module: Path) -> str:
    """The host code of one step: the last block of `generate` that dispatches."""
    dump = [iree_runner(host_arch()).with_name("iree-dump-module"), "--output=disassembly"]
    text = subprocess.check_output([*dump, "--function=generate", module], text=True)
    return [block for block in text.split("\n^bb") if "command_buffer.dispatch" in block][-1]


def print_steps(name: str, profile: Profile, folder: Path) -> None:
    print(f"\n{name} as q8, for one decoded token\n")
    print("| | Dispatches | Submissions | Host waits | Weights read, MB | Cache, kB a position |")
    print("|---|---|---|---|---|---|")
    model = load_model(Checkpoint.open(name))
    for kernels in (True, False):
        built = compile_language_model(
            model, WeightPlan("q8"), [], profile, folder, kernels=kernels, external_weights=True
        )
        step = decode_step(built.module)
        calls = ["command_buffer.dispatch", "queue.execute", "fence.await"]
        # Without kernels, a step also reads back the f32 copy that it has just made.
        widened = 0 if kernels else 4 * built.bytes_per_token / BYTES_PER_Q8_WEIGHT
        print(
            f"| {'With' if kernels else 'Without'} kernels | "
            f"{' | '.join(f'{step.count(call):,}' for call in calls)} | "
            f"{(built.bytes_per_token + widened) / 1e6:.0f} | "
            f"{built.cache_bytes_per_position / 1e3:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--board", default="valhall4")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    profile = load_profile(options.board)
    with tempfile.TemporaryDirectory() as folder:
        print_products(profile, Path(folder))
        print_steps(options.model, profile, Path(folder))


if __name__ == "__main__":
    main()
