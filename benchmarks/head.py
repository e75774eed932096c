"""How often the two-stage head picks the exact head's token, on text that the build never read.

    python -m benchmarks.head [--model MODEL] [--weights FORMAT] [--steps N]

The texts are this system's licences, Python's library and coreutils' translations. Exits with 1 if
the share is under 99.95%.
"""

import argparse
import gettext
import sys
from collections.abc import Iterator
from pathlib import Path

import iree.runtime as iree
import numpy as np

from benchmarks.timing import host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL, MODULE, SHORTLIST, Bundle
from skdeploy.deploy.language.question import prompter_of

TARGET = 0.9995
PASSAGE_TOKENS = 256
LANGUAGES = ["ru", "uk", "el", "zh_CN", "ja", "ko", "de", "fr", "vi"]


def texts() -> dict[str, list[str]]:
    catalogues = (gettext.translation("coreutils", "/usr/share/locale", [x]) for x in LANGUAGES)
    library = sorted(Path(argparse.__file__).parent.glob("*.py"))
    return {
        "prose": [x.read_text() for x in sorted(Path("/usr/share/common-licenses").iterdir())],
        "code": [x.read_text() for x in library if x.stat().st_size > 30_000],
        "other languages": ["\n".join(x._catalog.values()) for x in catalogues],
    }


def passages(bundle: Bundle, sources: list[str], count: int) -> Iterator[np.ndarray]:
    encoded = [prompter_of(bundle).ids(text[:20_000], raw=True) for text in sources]
    for number in range(count):
        ids, start = encoded[number % len(encoded)], (1 + number // len(encoded)) * PASSAGE_TOKENS
        yield np.array(ids[start : start + PASSAGE_TOKENS], np.int32)


class Steps:
    """A chunk gives each token the choice that decoding would, and much sooner."""

    def __init__(self, bundle: Bundle) -> None:
        config, self._chunk = iree.Config("local-task"), bundle.manifest.prefill_chunk
        module = iree.VmModule.mmap(config.vm_instance, str(bundle.folder / MODULE))
        self._prefill, self._state = iree.load_vm_module(module, config)["prefill"], []
        for part in bundle.manifest.state:
            shape = (
                part["fixed_rows"] or PASSAGE_TOKENS // part["positions_per_row"],
                part["row_words"],
            )
            self._state.append(iree.asdevicearray(config.device, np.zeros(shape, np.float32)))

    def choices(self, ids: np.ndarray, *, exact: bool) -> Iterator[int]:
        for past in range(0, len(ids), self._chunk):
            chunk = ids[past : past + self._chunk]
            yield from (
                self._prefill(chunk, past, len(chunk), int(exact), *self._state)[0]
                .to_host()
                .tolist()
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--bundle", type=Path, nargs=1, default=[], help="in place of a build")
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    bundle = host_bundle(options.model, options.weights, options.bundle)
    print(f"{bundle.manifest.details[SHORTLIST]}\n\n| Text | Steps | Missed |\n|---|--:|--:|")
    steps, kinds, everything = Steps(bundle), texts(), []
    for kind, sources in kinds.items():
        same = []
        for ids in passages(bundle, sources, -(-options.steps // (len(kinds) * PASSAGE_TOKENS))):
            same += map(int.__eq__, *(list(steps.choices(ids, exact=x)) for x in (True, False)))
        print(f"| {kind} | {len(same):,} | {same.count(False)} |", flush=True)
        everything += same
    print(f"\n- The same token in {np.mean(everything):.3%} of {len(everything):,} steps.")
    return 0 if np.mean(everything) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
