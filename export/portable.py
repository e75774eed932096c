"""Exporting traced graphs: StableHLO, a description of its entries, and its weights."""

import json
import struct
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from .arguments import checked
from .errors import SkdeployError
from .graph import Graph, parameters_of
from .primitives import Parameter
from .progress import Progress, silent
from .quantize import WeightFormat, WeightPlan
from .rewrites import WeightNames
from .shapes import TensorType
from .stablehlo import Entry, ModuleWriter, Policy
from .stored import store_matrices
from .tensor import Tensor

DESCRIPTION_VERSION = 1
MOST_BAKED_BYTES = 16 << 20
"""Text doubles a weight's size, and a parser holds all of it."""

Entries = Graph | Entry | Mapping[str, Graph | Entry]
"""A lone graph becomes the entry `main`."""


@dataclass(frozen=True)
class Exported:
    """The files of an export."""

    module: Path
    description: Path
    weights: Path | None
    """None when the weights are baked into the module."""


@checked
def to_stablehlo(entries: Entries, *, composites: Policy = False) -> str:
    """The module's text, with any weights baked in as they are. For small graphs."""
    return "".join(ModuleWriter(composites, baked=True).pieces(_named(entries)))


@checked
def export_functions(
    entries: Entries,
    output: str | Path,
    *,
    composites: Policy = False,
    weights: WeightFormat = "f32",
    external_weights: bool | None = None,
    progress: Progress = silent,
) -> Exported:
    """Write StableHLO to `output`, and a JSON description of its inputs and outputs beside it.

    Weights of over 16 MiB go beside it too, as safetensors, unless `external_weights` decides.
    """
    plan = WeightPlan(weights)
    return write_export(entries, plan, output, composites, external_weights, progress)


def check_output(output: str | Path) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or path.suffix != ".mlir":
        raise SkdeployError(f"Cannot export to {output}. Name a file that ends in .mlir.")
    return path


def write_export(
    entries: Entries,
    plan: WeightPlan,
    output: str | Path,
    composites: Policy,
    external_weights: bool | None,
    progress: Progress,
) -> Exported:
    """Earlier files of these names stay until all the new ones are complete."""
    module = check_output(output)
    stored = {
        name: replace(entry, graph=store_matrices(entry.graph, plan))
        for name, entry in _named(entries).items()
    }
    weights = parameters_of(entry.graph for entry in stored.values()).values()
    if external_weights is None:
        external_weights = sum(weight.type.nbytes for weight in weights) > MOST_BAKED_BYTES
    beside = module.with_suffix(".weights.safetensors") if external_weights and weights else None
    result = Exported(module, module.with_suffix(".io.json"), beside)
    description = json.dumps(_describe(stored, plan, result), indent=1) + "\n"
    contents: dict[Path, Iterator[bytes]] = {
        module: map(str.encode, ModuleWriter(composites, baked=not beside).pieces(stored)),
        result.description: iter([description.encode()]),
    }
    if beside:
        contents[beside] = _safetensors(weights, progress)
    progress("Writing StableHLO", 0, 0)
    module.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=module.parent, prefix=".skdeploy-") as folder:
        for path, pieces in contents.items():
            with Path(folder, path.name).open("wb") as file:
                file.writelines(pieces)
        for path in contents:
            Path(folder, path.name).replace(path)
    return result


def _named(entries: Entries) -> dict[str, Entry]:
    named = entries if isinstance(entries, Mapping) else {"main": entries}
    if not named:
        raise SkdeployError("There is nothing to export. Give at least one traced function.")
    given, names = {name: Entry.of(entry) for name, entry in named.items()}, WeightNames()
    return {name: replace(x, graph=names.made_distinct(x.graph)) for name, x in given.items()}


def _describe(entries: Mapping[str, Entry], plan: WeightPlan, files: Exported) -> object:
    def typed(name: str, type_: TensorType) -> dict[str, object]:
        return {"name": name} | type_.describe()

    def side(names: Mapping[str, str], tensors: Collection[Tensor]) -> list[object]:
        pairs = zip(names.items(), tensors, strict=True)
        return [typed(name, x.type) | {"meaning": meaning} for (name, meaning), x in pairs]

    def passed(graph: Graph) -> list[object]:
        weights = parameters_of([graph]) if files.weights else {}
        return [typed(name, weight.type) for name, weight in weights.items()]

    return {
        "format_version": DESCRIPTION_VERSION,
        "weight_format": plan.format,
        "weights_file": files.weights and files.weights.name,
        "entries": {
            name: {
                "inputs": side(entry.inputs, entry.graph.inputs),
                "weights": passed(entry.graph),
                "outputs": side(entry.outputs, entry.graph.outputs),
            }
            for name, entry in entries.items()
        },
    }


def _safetensors(weights: Collection[Parameter], progress: Progress) -> Iterator[bytes]:
    """One weight at a time; the library's writer needs them all in memory."""
    header, spans, total = {}, [], 0
    for weight in weights:
        spans.append([total, total + weight.type.nbytes])
        total += weight.type.nbytes
        header[weight.name] = {
            "dtype": weight.dtype.name,
            "shape": weight.shape,
            "data_offsets": spans[-1],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for weight, (_, end) in zip(weights, spans, strict=True):
        yield weight.read().tobytes()
        progress("Writing weights", end, total)
