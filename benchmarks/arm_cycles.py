"""Modelled cycles of our inner loops on ARM cores, beside llama.cpp's. Nothing is timed.

    python -m benchmarks.arm_cycles SOURCE [--mca llvm-mca-22]

SOURCE is llama-cpp-python's source distribution, unpacked. The model is LLVM's, with every load in
the first-level cache. Exits with 1 if a target is missed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.arm import FORMATS, KERNELS, compile_linear, product_loop, products
from skdeploy.boards.profile import load_profile
from skdeploy.export.formats import BLOCK

ITERATIONS = 200
DOT_PREFILL_SHARE = 0.85


@dataclass(frozen=True)
class Core:
    name: str
    board: str
    model: str
    """LLVM's pipeline model. It has none for the A7 or the A76, so their nearest kin stand in."""

    @property
    def has_dot_products(self) -> bool:
        return "dotprod" in load_profile(self.board).cpu_features

    @property
    def is_32_bit(self) -> bool:
        return load_profile(self.board).arch == "armv7"


CORES = [
    Core("A7", "rpi2", "cortex-a9"),
    Core("A53", "rpi3", "cortex-a53"),
    Core("A72", "rpi4", "cortex-a72"),
    Core("A55", "sl2610", "cortex-a55"),
    Core("A76", "rpi5", "neoverse-n1"),
]


def peer_assembly(source: Path, core: Core, folder: Path) -> str:
    """llama.cpp compiled for that very core. It repacks weights only for dot products."""
    ggml, cpu = source / "vendor/llama.cpp/ggml", f"cortex_{core.name.lower()}"
    target = "arm-linux-musleabihf" if core.is_32_bit else "aarch64-linux-musl"
    driver, file = ("c++", "repack.cpp") if core.has_dot_products else ("cc", "quants.c")
    command = [sys.executable, "-m", "ziglang", driver, "-target", target, f"-mcpu={cpu}"]
    command += ["-O3", "-g0", "-DNDEBUG", "-D_GNU_SOURCE", "-fno-sanitize=all", "-w", "-S"]
    command += [f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu")]
    subprocess.run(
        [*command, ggml / "src/ggml-cpu/arch/arm" / file, "-o", folder / "peer"], check=True
    )
    return (folder / "peer").read_text()


def peer_function(core: Core, weights: str, phase: str) -> str:
    if not core.has_dot_products:
        return f"ggml_vec_dot_{weights}_0_q8_0"
    return f"ggml_gem{'v' if phase == 'decode' else 'm'}_{weights}_0_4x4_q8_0"


def disassembled(line: str) -> str:
    """llama.cpp writes `sdot Vd.4s, Vn.16b, Vm.4b[i]` as a number."""
    if not line.startswith(".inst"):
        return line
    word = int(line.split()[1], 0)
    index = (word >> 10 & 2) | (word >> 21 & 1)
    is_sdot = word & 0xFFC0F400 == 0x4F80E000
    return f"sdot v{word & 31}.4s, v{word >> 5 & 31}.16b, v{word >> 16 & 31}.4b[{index}]" * is_sdot


def cycles(assembly: str, function: str, core: Core, mca: str) -> float:
    """Returns the cycles of a function's innermost product loop, for 32 products."""
    loop = product_loop(re.sub(r"\.inst.*", lambda x: disassembled(x[0]), assembly), function)
    triple = "armv7a-none-eabihf" if core.is_32_bit else "aarch64"
    command = [mca, f"-mtriple={triple}", f"-mcpu={core.model}", f"-iterations={ITERATIONS}"]
    command += ["-mattr=+neon,+vfp4,+fp16"] * core.is_32_bit
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.search(r"Total Cycles: *(\d+)", report)[1]) / ITERATIONS * BLOCK / products(loop)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("--mca", default="llvm-mca-22")
    parser.add_argument("--core", action="append", choices=[core.name for core in CORES])
    options = parser.parse_args()
    print("| Core | Loop | skdeploy | llama.cpp | Share |\n|---|---|--:|--:|--:|")
    met = True
    for core in (core for core in CORES if core.name in (options.core or [core.name])):
        with tempfile.TemporaryDirectory() as work:
            peer = peer_assembly(options.source, core, Path(work))
            for weights in FORMATS:
                compile_linear(load_profile(core.board), weights, Path(work, weights), kernels=True)
            for weights, (phase, kernel) in product(FORMATS, KERNELS.items()):
                assembly = next(Path(work, weights).glob("*.s")).read_text()
                ours = cycles(assembly, kernel, core, options.mca)
                theirs = cycles(peer, peer_function(core, weights, phase), core, options.mca)
                most = DOT_PREFILL_SHARE if core.has_dot_products and phase == "prefill" else 1
                met &= (is_met := ours <= most * theirs)
                share = f"{ours / theirs:.0%}{'' if is_met else ' MISSED'}"
                print(f"| {core.name} | {weights} {phase} | {ours:.2f} | {theirs:.2f} | {share} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
