"""A seeded random checkpoint with FunctionGemma-270M's shapes: its tokens, sizes and memory.

    python -m benchmarks.function_gemma [tokens] [memory] [boards] [external]

Each part builds one or two bundles, which later runs reuse. The expected tokens are transformers',
from tests/reference. Exits with 1 if a target is missed.
"""

import sys
from collections.abc import Iterator

from benchmarks.targets import Row, megabytes, run_parts
from benchmarks.timing import FUNCTION_GEMMA, WORK, model_source
from skdeploy.boards.protocol import Request
from skdeploy.deploy import Bundle, bench, build, connect
from skdeploy.deploy.bundles.bundle import MODULE, Weights
from skdeploy.deploy.device.session import run_request
from tests.support.checkpoints import reference

BOARDS = ("valhall4", "arm32")
POSITIONS = 1024
LARGEST_BUNDLE_MB = 310
MOST_MEMORY_MB = 400
LARGEST_EXTERNAL_MODULE_MB = 1


def bundle_for(board: str, weights: Weights = "q8", *, external: bool = False) -> Bundle:
    output = WORK / f"{FUNCTION_GEMMA}-{board}-{weights}{'-external' if external else ''}"
    source = model_source(FUNCTION_GEMMA)
    # The sizes are those of the model itself. A two-stage head adds its estimate.
    options = {"external_weights": external, "exact_head": board != "host"}
    return build(source, board, weights=weights, output=output, **options)


def tokens() -> Iterator[Row]:
    with connect(bundle_for("host", "f32")) as deployment:
        for case in reference("function_gemma_sized"):
            count = len(case.token_ids)
            made = run_request(deployment, Request(case.prompt_ids, count, ignore_stops=True))
            same = sum(a == b for a, b in zip(made, case.token_ids, strict=True))
            name = f"Tokens equal to transformers' after a prompt of {len(case.prompt_ids)}, f32"
            yield Row(name, str(same), str(count), same == count)


def memory() -> Iterator[Row]:
    with connect(bundle_for("host")) as deployment:
        figures = bench(deployment, depths=[POSITIONS - 8], tokens=8, repeats=1).figures
    name = f"Runner's peak memory at {POSITIONS:,} tokens, host q8"
    yield megabytes(name, figures["peak_memory_bytes"], MOST_MEMORY_MB)


def boards() -> Iterator[Row]:
    for board in BOARDS:
        size = sum(file.size for file in bundle_for(board).manifest.files.values())
        yield megabytes(f"Bundle, {board} q8", size, LARGEST_BUNDLE_MB)


def external() -> Iterator[Row]:
    for board in BOARDS:
        size = bundle_for(board, external=True).manifest.files[MODULE].size
        yield megabytes(f"vmfb with external weights, {board} q8", size, LARGEST_EXTERNAL_MODULE_MB)


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, [tokens, memory, boards, external]))
