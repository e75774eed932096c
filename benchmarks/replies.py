"""What sampling and schemas cost, and how tool calls are held to their form.

    python -m benchmarks.replies [cost] [calls] [forced] [host]

Exits with 1 if a target is missed.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import jsonschema
from tokenizers import Tokenizer

from benchmarks import prompts
from benchmarks.large_vocabulary import LARGE_VOCABULARY, grow_tokenizer
from benchmarks.targets import Row, run_parts
from benchmarks.timing import FUNCTION_GEMMA, WORK, model_source
from skdeploy.deploy import Bundle, build, connect, generate
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.language.question import prompter_of
from skdeploy.deploy.text.detokenizer import Detokenizer
from skdeploy.deploy.text.streaming import SettledText, StopStrings
from tests.support.text_cases import template

MOST_COST = 0.05
ROUNDS, TOKENS = 15, 24

ROOMS = ["kitchen", "hall", "attic", "garage", "study"]
LIGHT = {
    "name": "set_light",
    "description": "Turn a room's light on or off.",
    "parameters": {
        "type": "object",
        "properties": {"room": {"enum": ROOMS}, "state": {"enum": ["on", "off"]}},
        "required": ["room", "state"],
    },
}
TIMER = {
    "name": "start_timer",
    "description": "Start a timer.",
    "parameters": {
        "type": "object",
        "properties": {
            "minutes": {"type": "integer", "minimum": 1, "maximum": 600},
            "label": {"type": "string", "maxLength": 40},
        },
        "required": ["minutes"],
    },
}
LIST = {"type": "array", "items": TIMER["parameters"] | {"required": ["minutes", "label"]}}
WAYS = {
    "Temperature 0.7": {"temperature": 0.7, "ignore_eos": True},
    "Temperature, top-k, top-p, min-p and a repetition penalty": {
        "temperature": 0.7,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
    },
    "A schema": {"schema": LIST | {"minItems": TOKENS}},
}
MARKERS = ["<start_of_turn>", "<end_of_turn>", "<escape>"] + [
    f"<{end}_function_{part}>"
    for end in ("start", "end")
    for part in ("declaration", "call", "response")
]


def function_gemma_with_text() -> Path:
    """The random checkpoint, with FunctionGemma's call syntax and a tokenizer of its size."""
    folder = WORK / f"{FUNCTION_GEMMA}-text"
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        shutil.copytree(model_source(FUNCTION_GEMMA), draft, dirs_exist_ok=True)
        path, words = draft / "tokenizer.json", f"call {json.dumps([LIGHT, TIMER])}"
        grow_tokenizer(path, LARGE_VOCABULARY - len(MARKERS), words)
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.add_special_tokens(MARKERS)
        tokenizer.save(str(path))
        (draft / "chat_template.jinja").write_text(template("function_gemma"))
        draft.replace(folder)
    return folder


@cache
def bundle_of(model: str | Path, *, exact_head: bool = False) -> Bundle:
    output = WORK / f"{Path(model).name}-replies{'-exact' if exact_head else ''}"
    return build(model, exact_head=exact_head, output=output)


def costs(bundle: Bundle) -> dict[str, float]:
    """Returns the share of greedy decoding's speed that each way loses, with one token a step."""
    losses: dict[str, list[float]] = {name: [] for name in WAYS}
    with connect(bundle) as deployment:

        def speed(seed: int, options: dict) -> float:
            prompt = prompts.NEW_TEXT[seed % len(prompts.NEW_TEXT)]
            shared = {"max_tokens": TOKENS, "seed": seed, "speculation": False}
            return generate(deployment, prompt, **shared, **options).decode_tokens_per_s

        for seed in range(ROUNDS):
            for name, options in WAYS.items():
                losses[name].append(1 - speed(seed, options) / speed(seed, {"ignore_eos": True}))
    return {name: statistics.median(each) for name, each in losses.items()}


def cost() -> Iterator[Row]:
    for model in (DEFAULT_MODEL, function_gemma_with_text()):
        for head in ("exact", "two-stage"):
            bundle = bundle_of(model, exact_head=head == "exact")
            for way, loss in costs(bundle).items():
                name = f"{way}: {bundle.manifest.vocab_size:,} tokens, {head} head"
                yield Row(name, f"{loss:.1%}", f"{MOST_COST:.0%}", loss < MOST_COST)


def calls() -> Iterator[Row]:
    asks = [f"Turn the {room} light {state}." for room in ROOMS for state in ("on", "off")]
    asks += [f"Remind me about the {room} in {7 * n} minutes." for n, room in enumerate(ROOMS, 1)]
    tools, valid = {tool["name"]: tool for tool in (LIGHT, TIMER)}, 0
    with connect(bundle_of(DEFAULT_MODEL)) as deployment:
        for seed, ask in enumerate([*asks, *prompts.NEW_TEXT] * 5):
            options = {"tool_choice": "required", "temperature": seed // 20 / 4, "seed": seed}
            result = generate(deployment, ask, tools=[*tools.values()], **options)
            for call in result.tool_calls:
                jsonschema.validate(call.arguments, tools[call.name]["parameters"])
            valid += bool(result.tool_calls) and not (result.text or result.malformed_tool_calls)
    yield Row("Valid calls by SmolLM2-135M in 100 requests", str(valid), "100", valid == 100)


def forced() -> Iterator[Row]:
    with connect(bundle_of(function_gemma_with_text())) as deployment:
        results = [
            generate(deployment, f"Light the {room}.", tools=[LIGHT], tool_choice=LIGHT["name"])
            for room in ROOMS
        ]
    worst = max(results, key=lambda result: result.steps / len(result.token_ids))
    steps, tokens = worst.steps, len(worst.token_ids)
    met = 2 * steps <= tokens and all(result.tool_calls for result in results)
    yield Row(
        "Steps of a forced call in FunctionGemma's form",
        f"{steps} for {tokens} tokens",
        "half",
        met,
    )


def host() -> Iterator[Row]:
    tokenizer = prompter_of(bundle_of(DEFAULT_MODEL)).tokenizer
    ids, seconds = tokenizer.encode(prompts.GPL.read_text()), []
    detokenizer, stops = Detokenizer(tokenizer), StopStrings(["\nUser:"])
    settled = SettledText([LIGHT["name"]], None)
    for _ in range(12):
        start = time.perf_counter()
        for token in ids:
            settled.add(stops.add(detokenizer.add(token), is_last=False))
        seconds.append((time.perf_counter() - start) / len(ids))
    early, late = min(seconds[:3]), min(seconds[-3:])
    name = f"The host's time for a token, early and after {9 * len(ids):,}"
    yield Row(name, f"{early * 1e6:.0f} µs, {late * 1e6:.0f} µs", "the same", late < 1.25 * early)


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, [cost, calls, forced, host]))
