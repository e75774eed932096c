"""SmolLM2 on its real weights: are its tokens at f32 those of transformers, and of PEFT?

    python -m benchmarks.real_tokens [adapter] [medium] [large]

The parts are 135M with a seeded LoRA adapter, 360M, and 1.7B, whose download takes 3.4 GB and whose
bundle 7 GB. The expected tokens are in tests/reference. Exits with 1 if any differ.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.targets import Row, run_parts
from benchmarks.timing import WORK
from skdeploy.boards.protocol import Request
from skdeploy.deploy import build, connect
from skdeploy.deploy.device.session import run_request
from skdeploy.deploy.text.prompt import Prompter
from tests.support import adapters
from tests.support.checkpoints import reference

Reply = tuple[str, list[int], list[int]]
"""A prompt, its ids, and the ids that should follow."""


def compare(model: str | Path, replies: Sequence[Reply]) -> Iterator[Row]:
    name = Path(model).name
    bundle = build(model, weights="f32", external_weights=True, output=WORK / f"{name}-f32")
    with connect(bundle) as deployment:
        for prompt, prompt_ids, expected in replies:
            ids, count = Prompter(bundle.folder).ids(prompt), len(expected)
            made = run_request(deployment, Request(ids, count, ignore_stops=True))
            same = sum(a == b for a, b in zip(made, expected, strict=True))
            label = f"{name}: equal tokens after a prompt of {len(ids)}"
            yield Row(label, str(same), str(count), same == count and ids == prompt_ids)


def of_size(size: str) -> Iterator[Row]:
    replies = [(x.prompt, x.prompt_ids, x.token_ids) for x in reference(f"smollm2_{size}")]
    return compare(f"HuggingFaceTB/SmolLM2-{size}-Instruct", replies)


def adapter() -> Iterator[Row]:
    case, folder = adapters.reference()["smollm2"], adapters.write(WORK / "SmolLM2-LoRA", "smollm2")
    return compare(folder, [(case["prompt"], case["prompt_ids"], case["token_ids"])])


def medium() -> Iterator[Row]:
    return of_size("360M")


def large() -> Iterator[Row]:
    return of_size("1.7B")


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, [adapter, medium, large]))
