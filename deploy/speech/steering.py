"""Steering Whisper with a vocabulary prompt, or to write timestamps.

boards/runtime/speech/steering.c does the same on a board.
"""

from dataclasses import dataclass

from ...export.errors import SkdeployError
from ...export.speech_usage import Usage
from ..device.deployment import Deployment
from ..device.runtime import Rules
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Steer:
    opening: list[int]
    """The ids of the vocabulary prompt, which come before the model's own."""
    rules: Rules

    def prompt(self, own: list[int]) -> list[int]:
        """Returns a piece's whole prompt. The last of the model's own ids forbids timestamps."""
        return [*self.opening, *(own[:-1] if self.rules.timestamps else own)]


def plan_steering(
    deployment: Deployment, usage: Usage, tokenizer: Tokenizer, prompt: str, timestamps: bool
) -> Steer | None:
    """Returns None if the module's own prompt and rules will do."""
    manifest, steering = deployment.bundle.manifest, usage.steering
    stamps = usage.timestamp_ids(manifest.vocab_size)
    timestamps, prompt = timestamps and bool(stamps), prompt.strip()
    if not prompt and not timestamps:
        return None
    wanted = "a prompt" if prompt else "timestamps"
    if usage.first_timestamp is None:
        raise SkdeployError(f"{manifest.model} takes no prompt with its audio. Only Whisper does.")
    if steering is None:
        raise SkdeployError(
            f"An earlier skdeploy built this bundle, so it cannot take {wanted}. "
            "Build and push it again."
        )
    if not deployment.is_resident:
        raise SkdeployError(f"Only our own runtime can take {wanted}. Leave out --runner.")

    ids = tokenizer.encode(f" {prompt}", add_special_tokens=False) if prompt else []
    if len(ids) > (most := manifest.max_positions // 2 - 1):
        raise SkdeployError(
            f"The prompt has {len(ids)} tokens, but Whisper takes at most {most}. Shorten it."
        )
    if any(token in stamps or tokenizer.is_hidden(token) for token in ids):
        raise SkdeployError("The prompt spells one of the model's special tokens. Take it out.")
    suppressed, first_suppressed = steering.suppressed, steering.first_suppressed
    if timestamps and steering.latest_start is not None:
        first_suppressed += tuple(stamps[steering.latest_start + 1 :])
    rules = Rules(
        suppressed_ids=suppressed, first_suppressed_ids=first_suppressed, timestamps=timestamps
    )
    return Steer([steering.previous, *ids] if ids else [], rules)
