"""PEFT's adapter_config.json. Whatever in it would change the numbers is applied or refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field

from ..errors import SkdeployError
from .files import read_json, validate_settings
from .tensors import MERGE_ADAPTER

T = TypeVar("T")

# These say how the adapter was trained, or what its tensors' names and shapes show anyway.
_WITHOUT_EFFECT = re.compile(
    r"auto_mapping|bias|corda_config|ensure_weight_tying|eva_config|exclude_modules|fan_in_fan_out"
    r"|inference_mode|layers_pattern|layers_to_transform|loftq_config|lora_bias|lora_dropout"
    r"|lora_dtype|lorap_.*|megatron_core|merge_weights|modules_to_tie|peft_type|peft_version"
    r"|qalora_group_size|runtime_config|target_modules|target_modules_to_tie|task_type|unsloth.*"
    r"|velora_config"
)
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
# The other initialisations, such as PiSSA's and LoftQ's, also change the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def _pattern(text: str) -> str:
    try:
        re.compile(rf"(.*\.)?({text})$")
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from error
    return text


Pattern = Annotated[str, AfterValidator(_pattern)]
Rank = Annotated[int, Field(gt=0)]
Alpha = Annotated[float, Field(allow_inf_nan=False)]
Ids = list[Annotated[int, Field(ge=0)]]


class AdapterSettings(BaseModel, frozen=True):
    base_model_name_or_path: str = ""
    revision: str = ""
    """Of the base."""
    r: Rank = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[Pattern, Rank] = {}
    alpha_pattern: dict[Pattern, Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: Ids | dict[str, Ids] = []

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def is_saved(self, module: str) -> bool:
        """Returns whether training had its own copy of the module, apart from any tied to it."""
        return module.endswith(tuple(self.modules_to_save))

    def token_ids(self, module: str) -> list[int]:
        """Returns the trained rows of a table. A head that is not named shares the embedding's."""
        ids = self.trainable_token_indices
        if isinstance(ids, list):
            return ids
        named = [rows for name, rows in ids.items() if module.endswith(name)]
        return next(iter(named or ids.values()), [])


def read_adapter_settings(path: Path) -> AdapterSettings:
    values = {key: value for key, value in read_json(path).items() if value is not None}
    _refuse_other_methods(path, values)
    for key, value in values.items():
        is_known = key in (*AdapterSettings.model_fields, "init_lora_weights")
        if value and not is_known and not _WITHOUT_EFFECT.fullmatch(key):
            raise SkdeployError(
                f"{path} sets {key!r}, which is not implemented and may change what the model "
                f"computes. {MERGE_ADAPTER}"
            )
    return validate_settings(AdapterSettings, values, path)


def _refuse_other_methods(path: Path, values: dict[str, Any]) -> None:
    if "lora_parameters" in values:
        raise SkdeployError(f"{path} is MLX's, not PEFT's. Merge it with `mlx_lm.fuse`.")
    if not (method := values.get("peft_type")):
        raise SkdeployError(f'{path} has no peft_type. If it is a LoRA, add "peft_type": "LORA".')
    if method != "LORA":
        raise SkdeployError(
            f"{path} has the peft_type {method!r}, and only 'LORA' is merged here. If the method "
            f"can be merged at all, do that yourself. {MERGE_ADAPTER}"
        )
    if (task := values.get("task_type")) not in _TASKS:
        raise SkdeployError(f"{path} has the task_type {task!r}, which does not generate text.")
    if (start := values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise SkdeployError(
            f"{path} has init_lora_weights = {start!r}, which changes the base's own weights in a "
            f"way that the adapter does not record. {MERGE_ADAPTER}"
        )


def _first_match(patterns: dict[str, T], module: str, default: T) -> T:
    """PEFT matches a pattern with the end of a module's name, from any of its dots."""
    matching = (x for text, x in patterns.items() if re.match(rf"(.*\.)?({text})$", module))
    return next(matching, patterns.get(module, default))
