"""What a checkpoint's generation_config.json asks of even a greedy decode."""

from pathlib import Path
from typing import Any, NamedTuple

from ...export.errors import SkdeployError
from .files import read_settings

_UNAPPLIED = {
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "num_beams": 1,
}
"""What else in it changes transformers' greedy decode, and its defaults."""


class Defaults(NamedTuple):
    fields: dict[str, Any]
    """Of the runtime's request."""
    warnings: list[str]
    """About what cannot be applied."""


def model_defaults(folder: Path, vocab_size: int) -> Defaults:
    path = folder / "generation_config.json"
    config, defaults = read_settings(path), dict[str, Any]()
    try:
        if (config.get("repetition_penalty") or 1) != 1:
            defaults["repetition_penalty"] = float(config["repetition_penalty"])
        for key, field in [
            ("suppress_tokens", "suppressed_ids"),
            ("begin_suppress_tokens", "first_suppressed_ids"),
        ]:
            if ids := {int(x) for x in config.get(key) or () if 0 <= x < vocab_size}:
                defaults[field] = tuple(sorted(ids))
    except (TypeError, ValueError) as error:
        raise SkdeployError(f"{path} has a penalty or a list of tokens that is not one.") from error
    unapplied = [
        key for key, plain in _UNAPPLIED.items() if config.get(key) and config[key] != plain
    ]
    warning = "The model's generation_config.json sets {}, which is not applied."
    return Defaults(defaults, [*map(warning.format, unapplied)])
