"""Compiling a model, or any traced graphs, into a module for one board."""

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ..export.errors import SkdeployError
from ..export.graph import Graph
from ..export.language import LanguageModel
from ..export.progress import Progress, silent
from ..export.quantize import WeightPlan
from .archive import write_archive
from .decoder import Decoder
from .flags import compiler_flags
from .footprint import bindable_context, check_bindings, scratch_bytes, streamed_bytes
from .gaps import large_operations
from .head import Head
from .host import DeviceTensor
from .kernels.cpu import cpu_kernels
from .kernels.interface import PREFILL_CHUNK, KernelSet
from .kernels.vulkan import vulkan_kernels
from .kernels.vulkan.version import correct_spirv_versions
from .loop import add_generate
from .lower import PARAMETER_SCOPE, Module
from .probe import add_probe
from .profile import Profile
from .protocol import StatePart
from .steps import add_steps

MODULE_FILE, PARAMETERS_FILE = "model.vmfb", "model.irpa"

_COMMON_FLAGS = (
    "--iree-input-type=stablehlo",
    # Either of these would keep a widened f32 copy of each narrow weight.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-vm-bytecode-module-strip-source-map=true",
)


@dataclass(frozen=True)
class Compiled:
    """A compiled module and what it needs on the board. Sizes are in bytes."""

    module: Path
    parameters: Path | None
    compiler_version: str
    flags: tuple[str, ...]
    entries: dict[str, str]
    weight_bytes: int
    bytes_per_token: int = 0
    """The weights that one decode step reads."""
    cache_bytes_per_position: int = 0
    cache_fixed_bytes: int = 0
    scratch_bytes: int = 0
    prefill_chunk: int = PREFILL_CHUNK
    can_rewind: bool = False
    """Whether a saved state serves for a prefix of its positions too."""
    max_positions: int = 0
    """The context: how many positions a request may use."""
    state: tuple[StatePart, ...] = ()
    """What the step entries keep between calls."""
    no_kernel: tuple[str, ...] = ()
    """A sentence about each large operation that is left to IREE's own, slower code."""


def kernels_for(profile: Profile, plan: WeightPlan) -> KernelSet | None:
    return (vulkan_kernels if profile.gpu else cpu_kernels)(profile, plan)


def new_module(plan: WeightPlan, profile: Profile, *, kernels: bool) -> Module:
    tuned = kernels_for(profile, plan) if kernels else None
    return Module(plan, tuned, profile.gpu.max_binding_bytes if profile.gpu else None)


def compile_language_model(
    model: LanguageModel,
    plan: WeightPlan,
    stop_ids: Sequence[int],
    profile: Profile,
    folder: Path,
    *,
    context: int | None = None,
    kernels: bool = True,
    external_weights: bool = False,
    progress: Progress = silent,
) -> Compiled:
    """Compiles a module with `generate` and the step entries, for up to `context` positions.

    The default is the longest context that the model has and the board can bind. The model is
    traced in the same way for any context, so its RoPE scaling and its logits do not change.
    """
    progress("Tracing", 0, 0)
    module = new_module(plan, profile, kernels=kernels)
    decoder = Decoder(module, model.attention, model.hidden)
    head = Head(decoder, model.logits)
    add_generate(decoder, head.exact, stop_ids)
    context = bindable_context(
        [decoder.prefill, decoder.decode, head.exact],
        # The loop also allocates a position for the last token made, which is never fed back.
        lambda positions: decoder.largest_extents(positions + 1),
        profile,
        # If not even one prefill chunk fits, the model is too wide, and a default would hide it.
        shortest=context or min(decoder.chunk, model.max_positions),
        longest=context or model.max_positions,
    )
    add_steps(decoder, head, max_positions=context, stop_ids=stop_ids)
    compiled = compile_module(
        module, profile, folder, external_weights=external_weights, progress=progress
    )
    return with_decoder_facts(compiled, decoder, head, context)


def with_decoder_facts(
    compiled: Compiled, decoder: Decoder, head: Head, max_positions: int
) -> Compiled:
    layouts = decoder.layouts
    growing = [4 * x.row_words / x.positions_per_row for x in layouts if not x.fixed_rows]
    return replace(
        compiled,
        bytes_per_token=streamed_bytes([decoder.decode, head.quick or head.exact]),
        cache_bytes_per_position=round(sum(growing)),
        cache_fixed_bytes=sum(4 * x.row_words * (x.fixed_rows or 0) for x in layouts),
        scratch_bytes=scratch_bytes(
            [decoder.prefill, head.exact], decoder.largest_extents(max_positions)
        ),
        can_rewind=len(growing) == len(layouts),
        max_positions=max_positions,
        state=tuple(decoder.state_parts),
    )


def compile_graphs(
    graphs: Mapping[str, Graph],
    plan: WeightPlan,
    profile: Profile,
    folder: Path,
    *,
    kernels: bool = True,
    external_weights: bool = False,
    progress: Progress = silent,
) -> Compiled:
    """A module with an entry for each graph. The graphs share their weights."""
    module = new_module(plan, profile, kernels=kernels)

    def call(graph: Graph, *arguments: DeviceTensor) -> list[DeviceTensor]:
        return module.call(graph, arguments)

    for name, graph in graphs.items():
        prepared = module.prepare(graph)
        check_bindings([prepared], {}, profile)
        module.add_function(name, [x.type for x in graph.inputs], partial(call, prepared))
    return compile_module(
        module, profile, folder, external_weights=external_weights, probe=False, progress=progress
    )


def compile_module(
    module: Module,
    profile: Profile,
    folder: Path,
    *,
    external_weights: bool = False,
    probe: bool = True,
    progress: Progress = silent,
) -> Compiled:
    """Writes the vmfb into `folder`, and the parameter archive if the weights are external."""
    if probe:
        add_probe(module)
    folder.mkdir(parents=True, exist_ok=True)
    weights = module.parameters.values()
    weight_bytes = sum(weight.type.nbytes for weight in weights)
    flags = all_flags(profile)
    if weights and not external_weights:
        flags.append(f"--iree-parameter-import={PARAMETER_SCOPE}={PARAMETERS_FILE}")
        flags.append(f"--iree-parameter-import-maximum-size={weight_bytes}")
    archive = folder / PARAMETERS_FILE
    if weights:
        write_archive(weights, archive, progress)
    progress("Compiling", 0, 0)
    run_compiler(module.text(), flags, folder / MODULE_FILE)
    if profile.gpu:
        correct_spirv_versions(folder / MODULE_FILE)
    if not external_weights:
        archive.unlink(missing_ok=True)
    return Compiled(
        folder / MODULE_FILE,
        archive if weights and external_weights else None,
        version("iree-base-compiler"),
        tuple(flags),
        module.entries,
        weight_bytes,
        no_kernel=tuple(large_operations(module.graphs)) if module.kernels else (),
    )


def all_flags(profile: Profile) -> list[str]:
    return [*_COMMON_FLAGS, *_limit_flags(profile), *compiler_flags(profile)]


def _limit_flags(profile: Profile) -> list[str]:
    if profile.gpu is None:
        return []
    limit = profile.gpu.max_binding_bytes
    return [
        # Otherwise a dispatch binds the whole pool that a tensor is in: every layer's cache.
        "--iree-scheduling-optimize-bindings=false",
        *(f"--iree-stream-resource-max-{name}={limit}" for name in ("allocation-size", "range")),
    ]


def run_compiler(text: str, flags: Iterable[str], output: Path) -> None:
    """Runs iree-compile in `output`'s folder, in a process of its own so its memory goes back."""
    from iree.compiler.tools.binaries import find_tool  # Slow to import; only builds need it.

    if dump := os.environ.get("SKDEPLOY_DUMP_MLIR"):
        Path(dump).write_text(text, encoding="utf-8")
    # The input is still verified. Doing so again after each pass takes a third of the time.
    command = [find_tool("iree-compile"), "-", "--verify=false", *flags, "-o", output.name]
    if os.environ.get("OMP_NUM_THREADS") == "1":  # The same module, for less of the CPU's time.
        command.append("--mlir-disable-threading")
    done = subprocess.run(
        command,
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=output.parent,
        # IREE passes its temporary files to the linker through a shell, without quotes.
        env=os.environ | {"TMPDIR": "."},
    )
    if done.returncode < 0 and not done.stderr:
        raise SkdeployError(
            "IREE's compiler was killed, most likely for lack of memory. Try --external-weights."
        )
    if done.returncode:
        before_frames = done.stderr.partition("Stack dump")[0]
        report = "\n".join(line[:300] for line in before_frames.splitlines()[:8])
        raise SkdeployError(
            f"IREE's compiler failed:\n{report}\n"
            "Check the profile's compiler_flags. SKDEPLOY_DUMP_MLIR=FILE keeps its input."
        )
