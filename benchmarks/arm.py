"""Counts that stand in for timings on ARM boards, with and without the kernels.

    python -m benchmarks.arm [--model MODEL]

It needs qemu-user and the extra `arm32`. Exits with 1 if a kernel's inner loop uses the stack.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from skdeploy.boards.compile import all_flags, compile_graphs, new_module, run_compiler
from skdeploy.boards.decoder import Decoder, Run
from skdeploy.boards.head import Head
from skdeploy.boards.host import DeviceTensor
from skdeploy.boards.kernels.values import INDEX
from skdeploy.boards.profile import Profile, load_profile
from skdeploy.boards.runner import portable_runner
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.transport.emulator import EmulatorTransport
from skdeploy.export import ops
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.graph import trace
from skdeploy.export.language import LanguageModel
from skdeploy.export.models import load_model
from skdeploy.export.quantize import BLOCK, WeightPlan
from skdeploy.export.shapes import Dim, DType, TensorType
from skdeploy.export.tensor import weight

BOARDS = ["arm64-i8mm", "arm64-dotprod", "arm64", "arm32-dotprod", "arm32"]
FORMATS = ["q8", "q4"]
WIDTH = 576
KERNELS = {"decode": "matrixvector", "prefill": "(?:matrix|panel)product"}

_PRODUCTS = {
    "smmla": 32,
    "sdot": 16,
    "smull": 8,
    "smlal": 8,
    "vsdot.s8": 16,
    "vmull.s8": 8,
    "vmlal.s8": 8,
}
_BRANCH = re.compile(r"(?:b|cb|tb)\S*\s.*?(\.L\w+)")
_STACK = re.compile(r"\b(sp|x29)\b")
# The runner is linked low, and maps the module's code above itself.
_KERNEL_ADDRESSES = "0x10000000..0xffffffffffff"


def inner_loops(assembly: str, function: str) -> Iterator[list[str]]:
    """The instructions of each loop that holds no other."""
    body = re.search(rf"^{function}\w*:(.*?)^\.Lfunc_end", assembly, re.M | re.S)[1]
    labels: dict[str, int] = {}
    instructions: list[str] = []
    for line in (line.split("//")[0].split("@")[0].strip() for line in body.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and (line[0] != "." or line.startswith(".inst")):
            instructions.append(line)
            if (branch := _BRANCH.fullmatch(line)) and branch[1] in labels:
                yield instructions[labels[branch[1]] :]
                labels.clear()


def products(loop: list[str]) -> int:
    return sum(_PRODUCTS.get(line.split()[0].removesuffix("2"), 0) for line in loop)


def product_loop(assembly: str, function: str) -> list[str]:
    return max(inner_loops(assembly, function), key=products)


def count_loop(assembly: str, function: str) -> tuple[float, int]:
    """Returns its instructions for 32 weights and one token, and how many touch the stack."""
    loop = product_loop(assembly, function)
    return BLOCK * len(loop) / products(loop), sum(bool(_STACK.search(line)) for line in loop)


def compile_linear(profile: Profile, weights: str, folder: Path, *, kernels: bool) -> Path:
    values = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    matrix = weight("matrix", values)
    entries = {"one": 1, "many": Dim("tokens")} if kernels else {"one": 1}
    graphs = {
        name: trace(lambda x: ops.linear(x, matrix), TensorType([tokens, WIDTH]))
        for name, tokens in entries.items()
    }
    dump = f"--iree-hal-dump-executable-intermediates-to={folder}"
    profile = profile.model_copy(update={"compiler_flags": (dump,), "threads": 4})
    return compile_graphs(graphs, WeightPlan(weights), profile, folder, kernels=kernels).module


def executed(profile: Profile, module: Path) -> float:
    """All the instructions of one matrix-vector product, for 32 weights, as qemu logs them."""
    logging = {"QEMU_LOG": "exec,nochain", "QEMU_DFILTER": _KERNEL_ADDRESSES}
    logging |= {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # Renamed in qemu 8.1.
    command = [*EmulatorTransport(profile).launcher, portable_runner(profile.arch)]
    command += [f"--module={module}", "--device=local-sync", "--function=one", "--output="]
    command += [f"--input=1x{WIDTH}xf32=1"]
    log = subprocess.run(command, env=os.environ | logging, capture_output=True, check=True).stderr
    return log.count(b"Trace ") * BLOCK / WIDTH**2


def instruction_table(work: Path) -> int:
    print(f"Instructions for 32 weights and one token, in a {WIDTH} × {WIDTH} matrix\n")
    print(
        "| Profile | Weights | Decode loop | Prefill loop | Stack accesses in either "
        "| Whole decode product | The same without kernels |\n|---|---|--:|--:|--:|--:|--:|"
    )
    total, untuned = 0, {}
    for board, weights in product(BOARDS, FORMATS):
        profile, folder = load_profile(board), work / f"{board}-{weights}"
        tuned = executed(profile, compile_linear(profile, weights, folder, kernels=True))
        assembly = next(folder.glob("*.s")).read_text()
        decode, prefill = (count_loop(assembly, kernel) for kernel in KERNELS.values())
        if (key := (profile.arch, weights)) not in untuned:  # It has no use for dot products.
            untuned[key] = executed(
                profile, compile_linear(profile, weights, folder, kernels=False)
            )
        total += decode[1] + prefill[1]
        print(
            f"| {board} | {weights} | {decode[0]:.1f} | {prefill[0]:.1f} "
            f"| {decode[1] + prefill[1]} | {tuned:.1f} | {untuned[key]:.1f} |",
            flush=True,
        )
    return total


def step_dispatches(model: LanguageModel, weights: str, path: Path, *, kernels: bool) -> list[str]:
    """The operand types of each dispatch in one decode step, once IREE has fused what it can."""
    profile = load_profile("arm64")
    module = new_module(WeightPlan(weights), profile, kernels=kernels)
    decoder = Decoder(module, model.attention, model.hidden, chunked=False)
    head = Head(decoder, model.logits).exact

    def step(token_and_past: DeviceTensor) -> list[DeviceTensor]:
        past = token_and_past.element(1).to(INDEX)
        run = Run.empty(decoder, past + 1, ())
        run.position.value = past
        return run.choose(head, run.decode(token_and_past.element(0)))[:1]

    module.add_function("step", [TensorType([2], DType.I32)], step)
    run_compiler(module.text(), [*all_flags(profile), "--compile-to=flow"], path)
    return re.findall(r"= flow\.dispatch @.* : \((.*)\) ->", path.read_text())


def _bytes_read(operands: str) -> int:
    """A lookup by the token's id reads next to nothing, and the cache has no static size."""
    if re.search(r"tensor<(1x)*i32>", operands):
        return 0
    tensors = re.findall(r"tensor<((?:\d+x)*)[a-z]+(\d+)>", operands)
    return sum(math.prod(map(int, dims.split("x")[:-1])) * int(bits) // 8 for dims, bits in tensors)


def step_table(name: str, work: Path) -> None:
    model = load_model(Checkpoint.open(name))
    print(f"\nOne decode step of {Path(name).name} on arm64, apart from the cache\n")
    print("| Weights | Kernels | Dispatches | MB read |\n|---|---|--:|--:|")
    for weights, kernels in product(FORMATS, [True, False]):
        found = step_dispatches(model, weights, work / "step.mlir", kernels=kernels)
        read = sum(map(_bytes_read, found)) / 1e6
        print(f"| {weights} | {'yes' if kernels else 'no'} | {len(found)} | {read:.0f} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        stack_accesses = instruction_table(Path(work))
        step_table(options.model, Path(work))
    return 1 if stack_accesses else 0


if __name__ == "__main__":
    sys.exit(main())
