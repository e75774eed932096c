"""From a checkpoint, a language model or traced functions to a bundle."""

import hashlib
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from numbers import Integral
from pathlib import Path

from ... import boards, deploy, export
from ...boards.compile import compile_graphs, compile_language_model
from ...boards.profile import HOST, Profile, load_profile
from ...boards.target import check_target
from ...export.arguments import checked
from ...export.checkpoint import Checkpoint
from ...export.checkpoint.files import TOKENIZER
from ...export.errors import SkdeployError
from ...export.graph import Graph
from ...export.language import LanguageModel
from ...export.models import load_model
from ...export.opening import open_supported
from ...export.progress import Progress, silent
from ...export.quantize import WeightPlan
from ...export.shapes import Array
from ...export.speech import is_speech
from ..text.tokenizer import Tokenizer
from ..text.turn_end import turn_end_ids
from ..text.vocabulary import pack_vocabulary, token_bytes
from .answers import forward_graph, write_function_answers, write_language_answers
from .bundle import DEFAULT_BUNDLE, DEFAULT_MODEL, VOCABULARY, Bundle, Weights, read_manifest
from .fit import SHORTEST_CONTEXT, check_bundle_fits, check_graphs_fit
from .planning import plan_details, plan_language_model
from .staging import NO_KERNEL, Contents, Recipe, describe, staged
from .text_tables import prepare_checker, write_language_tables

Board = str | Path | Profile

REUSED = "Nothing has changed since the last build"
_ANSWERING = "Computing the self test's answers"


@checked
def build(
    model: str | Path = DEFAULT_MODEL,
    board: Board = HOST,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    weights: Weights = "q8",
    external_weights: bool = False,
    kernels: bool = True,
    context: int | None = None,
    exact_head: bool = False,
    output: str | Path = DEFAULT_BUNDLE,
    progress: Progress = silent,
) -> Bundle:
    """Build a checkpoint, given as a folder or a Hugging Face id, for a board.

    `revision` is a branch, tag or commit on the Hub, and `subfolder` a folder within the model.
    A LoRA adapter is merged into the base that it names, or else into `base`.

    `context` caps a language model's positions. By default it is the model's own limit or, on a
    GPU, the longest that can be bound. The manifest's `max_positions` gives the result.
    `exact_head` leaves out the two-stage output head that quantised weights may otherwise get.

    A bundle at `output` is reused if it is whole and nothing that went into it has changed.
    Otherwise it stays as it is until the new one is complete.
    """
    recipe = _recipe(board, weights, external_weights, kernels, context)
    recipe = replace(recipe, exact_head=bool(exact_head))
    checkpoint = open_supported(model, revision, subfolder, base, progress)
    origin = {
        "model": checkpoint.name,
        "model_type": checkpoint.model_type,
        "source": checkpoint.source.name,
        "subfolder": checkpoint.source.subfolder,
        "revision": revision or "",
        "commit": checkpoint.source.commit,
        "fingerprint": checkpoint.fingerprint(),
    }
    if checkpoint.base:
        origin |= {"base": checkpoint.base.name, "base_commit": checkpoint.base.commit}
    key = hashlib.sha256(repr((origin, recipe, _toolchain())).encode()).hexdigest()
    with suppress(SkdeployError):
        if read_manifest(Path(output).expanduser()).build_key == key:
            bundle = Bundle.open(output)
            progress(REUSED, 0, 0)
            return bundle
    assemble = partial(_assemble_checkpoint, checkpoint, recipe, progress=progress)
    return _write(output, recipe, assemble, **origin, build_key=key)


@checked
def build_language_model(
    model: LanguageModel,
    board: Board = HOST,
    *,
    output: str | Path,
    name: str = "model",
    stop_ids: Sequence[int] = (),
    text_files: Sequence[str | Path] = (),
    weights: Weights = "q8",
    external_weights: bool = False,
    kernels: bool = True,
    context: int | None = None,
    progress: Progress = silent,
) -> Bundle:
    """Build a model of your own. With its tokenizer's files, the bundle takes text, as any does.

    `context` caps the positions, as in `build`.
    """
    recipe = _recipe(board, weights, external_weights, kernels, context)

    def assemble(folder: Path) -> Contents:
        _check_model_fits(model, recipe)
        for path in text_files:
            shutil.copyfile(path, folder / Path(path).name)
        if text_files:
            prepare_checker()
        return _assemble_language(model, WeightPlan(weights), stop_ids, recipe, folder, progress)

    return _warn_of_gaps(_write(output, recipe, assemble, model=name))


@checked
def build_functions(
    graphs: Mapping[str, Graph],
    board: Board = HOST,
    *,
    output: str | Path,
    name: str = "functions",
    examples: Mapping[str, Sequence[Array]] | None = None,
    weights: Weights = "f32",
    external_weights: bool = False,
    kernels: bool = True,
    progress: Progress = silent,
) -> Bundle:
    """Build traced functions, for `Deployment.call` to run by name.

    The self test runs each on its inputs in `examples`, or else on seeded ones.
    """
    recipe = _recipe(board, weights, external_weights, kernels)
    if not graphs:
        raise SkdeployError("There is nothing to build. Give at least one traced function.")

    def assemble(folder: Path) -> Contents:
        check_graphs_fit(list(graphs.values()), recipe)
        plan = WeightPlan(weights)
        progress(_ANSWERING, 0, 0)
        write_function_answers(graphs, examples or {}, plan, folder, recipe)
        compiled = compile_graphs(
            graphs,
            plan,
            recipe.profile,
            folder,
            kernels=kernels,
            external_weights=external_weights,
            progress=progress,
        )
        inputs = {name: [x.type.describe() for x in g.inputs] for name, g in graphs.items()}
        return Contents(kind="function", compiled=compiled, details={"inputs": inputs})

    return _warn_of_gaps(_write(output, recipe, assemble, model=name))


def _recipe(
    board: Board, weights: Weights, external_weights: bool, kernels: bool, context: object = None
) -> Recipe:
    if context is not None:
        if isinstance(context, bool) or not isinstance(context, Integral) or int(context) < 1:
            raise SkdeployError(
                f"The context is {context!r}, but should be a whole number of positions, 1 or more."
            )
        context = int(context)
    profile = load_profile(board)
    return Recipe(profile, WeightPlan(weights).format, external_weights, kernels, context)


def _write(
    output: str | Path, recipe: Recipe, assemble: Callable[[Path], Contents], **origin: str
) -> Bundle:
    check_target(recipe.profile)
    destination = Path(output).expanduser().absolute()
    with staged(destination) as folder:
        manifest = describe(folder, recipe, assemble(folder), **origin)
        check_bundle_fits(manifest)
        manifest.write(folder)
    return Bundle(destination, read_manifest(destination))


def _warn_of_gaps(bundle: Bundle) -> Bundle:
    """Warns of each large operation without a kernel, at the line that asked for the build."""
    for sentence in bundle.manifest.details.get(NO_KERNEL, ()):
        warnings.warn(sentence, stacklevel=4)  # `checked` is one of the frames.
    return bundle


def _assemble_checkpoint(
    checkpoint: Checkpoint, recipe: Recipe, folder: Path, *, progress: Progress
) -> Contents:
    checkpoint.copy_text_files(folder)
    prepare_checker()
    if is_speech(checkpoint):
        from .speech import assemble

        _check_tokenizer(checkpoint, folder)
        return assemble(checkpoint, recipe, folder, progress)
    model = load_model(checkpoint)
    _check_model_fits(model, recipe)
    plan = plan_language_model(model, checkpoint, recipe, progress)
    stop_ids = sorted({*checkpoint.stop_ids, *turn_end_ids(folder)})
    return _assemble_language(model, plan, stop_ids, recipe, folder, progress)


def _check_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """Speech is of no use without one, so a fault in it should not wait for the first run."""
    try:
        Tokenizer(folder)
    except SkdeployError as error:
        original = checkpoint.file(TOKENIZER).parent
        raise SkdeployError(str(error).replace(str(folder), str(original))) from error


def _check_model_fits(model: LanguageModel, recipe: Recipe) -> None:
    context = recipe.context or model.max_positions
    if context > model.max_positions:
        raise SkdeployError(
            f"A context of {context:,} positions is longer than the model's own limit. "
            f"Give --context {model.max_positions} or less, or leave it out."
        )
    positions = min(SHORTEST_CONTEXT, context)
    values = sum(2 * positions * layer.kv_heads * layer.head_dim for layer in model.attention)
    check_graphs_fit([forward_graph(model, 1)], recipe, positions=positions, cache_values=values)


def _assemble_language(
    model: LanguageModel,
    plan: WeightPlan,
    stop_ids: Sequence[int],
    recipe: Recipe,
    folder: Path,
    progress: Progress,
) -> Contents:
    compiled = compile_language_model(
        model,
        plan,
        stop_ids,
        recipe.profile,
        folder,
        context=recipe.context,
        kernels=recipe.kernels,
        external_weights=recipe.external_weights,
        progress=progress,
    )
    with suppress(SkdeployError):  # A run says what is wrong with the tokenizer, if it needs one.
        texts = token_bytes(Tokenizer(folder), model.vocab_size, stop_ids)
        (folder / VOCABULARY).write_bytes(pack_vocabulary(texts))
    progress(_ANSWERING, 0, 0)
    write_language_answers(model, plan, compiled.max_positions, folder, recipe)
    details = plan_details(plan) | write_language_tables(folder, model.vocab_size)
    return Contents(
        kind="language",
        compiled=compiled,
        vocab_size=model.vocab_size,
        stop_ids=stop_ids,
        details={"model_positions": model.max_positions} | details,
    )


@cache
def _toolchain() -> str:
    """A hash of IREE's version and our source: installs from git share a version number."""
    digest = hashlib.sha256(version("iree-base-compiler").encode())
    for package in (export, boards, deploy):
        folder = Path(package.__path__[0])
        for path in sorted(
            [*folder.rglob("*.py"), *folder.rglob("*.txt"), *folder.rglob("*.[ch]")]
        ):
            digest.update(path.read_bytes())
    return digest.hexdigest()
