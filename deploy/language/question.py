"""From a conversation and its options to all that a reply needs."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle, refuse_if_rebuilt
from ..device.deployment import Deployment
from ..device.runtime import Reuse, Rules
from ..text.call_formats import REASONING
from ..text.generation import Defaults, model_defaults
from ..text.prompt import Prompter, common_length
from ..text.template import Message
from ..text.tool_calls import open_reasoning
from ..text.tools import Tool
from .options import Options, rules_for, with_model_defaults

_WORTH_SHARING = 16
"""Fewer tokens than this are computed about as soon as their file is read."""
_MOST_DISK_MB = 1 << 30


@dataclass(frozen=True)
class Question:
    ids: list[int]
    tools: Sequence[Tool]
    options: Options
    rules: Rules
    awaited: str | None
    """The closer of reasoning that the prompt has opened."""
    warnings: list[str]

    @property
    def holds_value(self) -> bool:
        """Whether the answer is a schema's value, unless a marker opens a call."""
        if not (self.rules.schema and self.rules.reply_form):
            return False
        return bool(json.loads(self.rules.reply_form).get("format", {}).get("opener", True))


@lru_cache(maxsize=2)
def _load_prompter(folder: Path, bundle_id: str) -> Prompter:
    """The id tells a bundle from one that was built later in the same folder."""
    prompter = Prompter(folder)
    refuse_if_rebuilt(folder, bundle_id)
    return prompter


@lru_cache(maxsize=2)
def _load_defaults(folder: Path, bundle_id: str, vocab_size: int) -> Defaults:
    defaults = model_defaults(folder, vocab_size)
    refuse_if_rebuilt(folder, bundle_id)
    return defaults


def prompter_of(bundle: Bundle) -> Prompter:
    if bundle.manifest.kind != "language":
        advice = " Give it a recording with --audio." if bundle.manifest.kind == "speech" else ""
        raise SkdeployError(
            f"{bundle.folder} is a {bundle.manifest.kind} bundle, which takes no text.{advice}"
        )
    return _load_prompter(bundle.folder, bundle.id)


def reuse_for(ids: Sequence[int], opening: Sequence[int], prefix_cache_mb: float | None) -> Reuse:
    """Lets a prompt use the caches, and keeps that of its opening (system prompt and tools)."""
    shared = common_length(opening, ids)
    disk_mb = math.ceil(min(max(prefix_cache_mb or 0, 0), _MOST_DISK_MB))
    return Reuse(shared if shared >= _WORTH_SHARING else 0, disk_mb)


def leading_system(messages: Sequence[Message]) -> list[Message]:
    turns = (n for n, x in enumerate(messages) if x["role"] not in ("system", "developer"))
    return list(messages[: next(turns, len(messages))])


def offered(tools: Sequence[Tool], options: Options) -> Sequence[Tool]:
    return () if options.tool_choice == "none" else tools


def ask(
    deployment: Deployment, text: str, ids: list[int], tools: Sequence[Tool], options: Options
) -> Question:
    """`text` is the prompt without `options.begin`, and `ids` are with it."""
    bundle, prompter = deployment.bundle, prompter_of(deployment.bundle)
    # Only its very end counts: a user may write such a tag too.
    is_open = text.rstrip().endswith(tuple(REASONING))
    awaited = open_reasoning(text.rstrip()[-32:]) if is_open else None
    rules, warnings = with_model_defaults(
        rules_for(options, prompter, tools, awaited),
        options,
        _load_defaults(bundle.folder, bundle.id, bundle.manifest.vocab_size),
        can_apply=deployment.is_resident,
    )
    unread = [name for name in options.arguments if not prompter.template.mentions(name)]
    warnings += [f"The model's chat template does not read {name}." for name in unread]
    return Question(ids, tools, options, rules, awaited, warnings)
