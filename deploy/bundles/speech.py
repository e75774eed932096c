"""The contents of a speech bundle."""

from pathlib import Path

import numpy as np

from ...boards.speech import compile_speech_model, state_widths
from ...export.checkpoint import Checkpoint
from ...export.errors import SkdeployError
from ...export.models.speech_model import SpeechModel
from ...export.progress import Progress
from ...export.quantize import WeightPlan
from ...export.speech import allowed_tokens, forward_graph, load_speech_model, plan_speech_weights
from ...export.speech_usage import SAMPLE_RATE
from .fit import check_graphs_fit
from .known import ANSWERS, centred, vowels
from .reference import known_answer
from .speech_details import Details
from .speech_table import speech_settings
from .staging import Contents, Recipe
from .text_tables import write_text_tables

_TEST_SAMPLES = 3 * SAMPLE_RATE // 4
_TEST_TOKENS = 3


def assemble(checkpoint: Checkpoint, recipe: Recipe, folder: Path, progress: Progress) -> Contents:
    if recipe.context is not None:
        raise SkdeployError(
            f"A context is for language models, and {checkpoint.name} is a speech model. "
            "Leave out --context, and the key 'context' in skdeploy.toml."
        )
    model = load_speech_model(checkpoint)
    if not checkpoint.stop_ids:
        raise SkdeployError(f"{checkpoint.config_path} needs an eos_token_id, to end a transcript.")
    check_graphs_fit([forward_graph(model, [0])], recipe)
    plan = plan_speech_weights(model, recipe.weights)
    compiled = compile_speech_model(
        model,
        plan,
        checkpoint.stop_ids,
        recipe.profile,
        folder,
        kernels=recipe.kernels,
        external_weights=recipe.external_weights,
        progress=progress,
    )
    progress("Computing the self test's answers", 0, 0)
    _write_answers(model, plan, recipe, folder)
    details = Details(usage=model.usage, state_widths=tuple(state_widths(model)))
    tables = write_text_tables(folder, {"speech": speech_settings(model.usage, model.vocab_size)})
    return Contents(
        kind="speech",
        compiled=compiled,
        vocab_size=model.vocab_size,
        stop_ids=checkpoint.stop_ids,
        details=details.model_dump(mode="json") | tables,
    )


def _write_answers(model: SpeechModel, plan: WeightPlan, recipe: Recipe, folder: Path) -> None:
    usage = model.usage
    samples = vowels(min(_TEST_SAMPLES, usage.max_samples))
    prompt = [min(usage.languages.values()) if x is None else x for x in usage.prompt]
    forced = np.random.RandomState(0).randint(model.vocab_size // 2, size=_TEST_TOKENS).tolist()
    graph = forward_graph(model, [*prompt, *forced], len(prompt) - 1)
    answer = known_answer(graph, plan, samples, recipe=recipe, adjust=centred)
    np.savez(
        folder / ANSWERS,
        samples=samples,
        prompt=prompt,
        forced=forced,
        logits=answer.outputs[0],
        allowed=allowed_tokens(model, len(prompt) - 1, len(forced) + 1),
        tolerance=answer.tolerance,
    )
