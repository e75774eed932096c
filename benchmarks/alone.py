"""`skd run` with no computer beside it: how soon it answers, its size, and the memory of its text.

    python -m benchmarks.alone [start] [size] [memory] [--llama PROGRAM] [--bundle DIR]

`start` needs llama.cpp's `llama-completion`, which conda-forge has. Both programs get the same
checkpoint at 8 bits, the same question and the same threads, with their files in the page cache.
Exits with 1 if a target is missed.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import gguf

from benchmarks import prompts
from benchmarks.large_vocabulary import LARGE_VOCABULARY, grow_tokenizer
from benchmarks.peer_files import peer_model
from benchmarks.peers import LLAMA
from benchmarks.targets import Row, megabytes, print_rows
from benchmarks.timing import WORK, host_bundle
from skdeploy.boards.features import host_arch
from skdeploy.boards.protocol import Request
from skdeploy.boards.runtime.portable import portable_runner
from skdeploy.deploy import Bundle, build, connect
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.device.session import Session
from skdeploy.export.checkpoint import Checkpoint
from tests.support import checkpoints

QUESTION = "Turn the light on"
LEAST_RATIO = 5
LARGEST_ARMV7_KB = 600
MOST_TEXT_MB = 5
PARTS = ("start", "size", "memory")

Command = Sequence[str | Path]


def first_text(command: Command) -> tuple[float, str]:
    """Returns the seconds from a program's start to its first word, and all that it prints."""
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet) as process:
        printed = b""
        while not printed.strip():
            if not (more := process.stdout.read1()):
                sys.exit(f"No reply came from: {' '.join(map(str, command))}")
            printed += more
        seconds = time.perf_counter() - began
        return seconds, (printed + process.stdout.read()).decode().strip()


def gguf_with_text(checkpoint: Checkpoint) -> Path:
    """Adds the tokenizer and template, which llama.cpp's program needs, to the others' GGUF."""
    bare = peer_model(checkpoint, LLAMA, "q8")
    path = bare.with_name(f"{bare.name}-text")
    if path.exists():
        return path
    reader, partial = gguf.GGUFReader(bare), path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "tokenizer.")):
            writer.add_key_value(name, field.contents(), field.types[0])
    vocabulary = gguf.BpeVocab(checkpoint.folder)
    texts = {id_: text for text, id_ in vocabulary.vocab.items()}
    added = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["added_tokens"]
    special = {token["id"] for token in added}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[id_] for id_ in range(len(texts))])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in sorted(texts)])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)
    return path


def start(options: argparse.Namespace) -> Iterator[Row]:
    if not shutil.which(options.llama):
        sys.exit(f"{options.llama} is not a program. Install llama.cpp, and name it with --llama.")
    bundle = Bundle.open(options.bundle) if options.bundle else host_bundle(DEFAULT_MODEL, "q8")
    threads = str(options.threads)
    ours = [portable_runner(host_arch()), "run", "--bundle", bundle.folder, "--stream", QUESTION]
    ours += ["--threads", threads, "--max-tokens", "8"]
    usual = [options.llama, "-m", gguf_with_text(Checkpoint.open(DEFAULT_MODEL)), "-p", QUESTION]
    usual += ["-t", threads, "-n", "8", "--temp", "0", "--jinja", "-st", "--no-display-prompt"]
    hurried = [*usual, "--no-warmup", "--fit", "off", "-c", "512"]
    settings = product(["--repack", "--no-repack"], ["-fa"], ["on", "off"])
    commands = [ours, usual, *([*hurried, *flags] for flags in settings)]

    replies = [first_text(command)[1] for command in commands]
    print(f"skd says {replies[0]!r}, and llama.cpp {replies[1]!r}.\n")
    rounds = [[first_text(command)[0] for command in commands] for _ in range(options.rounds)]
    own, default, *tuned = map(statistics.median, zip(*rounds, strict=True))
    for name, theirs in [("its defaults", default), ("its fastest flags", min(tuned))]:
        yield Row(
            f"From starting to the first text, beside llama.cpp with {name}",
            f"{own * 1e3:.0f} ms and {theirs * 1e3:.0f} ms: {theirs / own:.1f}x",
            f"{LEAST_RATIO}x",
            theirs >= LEAST_RATIO * own,
        )


def size(options: argparse.Namespace) -> Iterator[Row]:
    kilobytes = portable_runner("armv7").stat().st_size / 1e3
    met = kilobytes < LARGEST_ARMV7_KB
    yield Row("The static ARMv7 skd", f"{kilobytes:.0f} KB", f"{LARGEST_ARMV7_KB} KB", met)


def large_vocabulary_checkpoint() -> Path:
    """A tiny model with a tokenizer of Gemma's structure and size."""
    folder = WORK / "large-vocabulary"
    if folder.exists():
        return folder
    draft = checkpoints.write(folder.with_suffix(".partial"), vocab_size=LARGE_VOCABULARY)
    grow_tokenizer(draft / "tokenizer.json")
    draft.replace(folder)
    return folder


def memory(options: argparse.Namespace) -> Iterator[Row]:
    """Compares the peaks of one program that is given text, and the same ids from the host."""
    bundle = build(large_vocabulary_checkpoint(), output=WORK / "large-vocabulary-host-q8")
    program, pipe = portable_runner(host_arch()), subprocess.PIPE
    command = [program, "run", "--bundle", bundle.folder, "--batch", "/dev/stdin", "--threads", "1"]
    request = {"prompt": prompts.GPL.read_text()[:6000], "max_tokens": 64, "ignore_eos": True}
    # A batch waits for its next line, so the process is still there when its memory is read.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
        ids = json.loads(process.stdout.readline())["prompt_ids"]
        status = Path(f"/proc/{process.pid}/status").read_text()
    with_text = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    with connect(bundle, "local", check=False) as deployment:
        deployment.runner = str(program)
        with Session(deployment, threads=1) as session:
            list(session.run(Request(ids, 64, ignore_stops=True)))
            without = session.peak_memory()
    name = (
        f"Peak memory that text adds: {len(ids):,} tokens of a vocabulary of {LARGE_VOCABULARY:,}"
    )
    yield megabytes(name, with_text - without, MOST_TEXT_MB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"default: {', '.join(PARTS)}")
    parser.add_argument("--llama", default="llama-completion", metavar="PROGRAM")
    parser.add_argument("--bundle", type=Path, help="of the default model, in place of a build")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    parts = dict(zip(PARTS, (start, size, memory), strict=True))
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}")
    sys.exit(print_rows(row for name in options.parts or PARTS for row in parts[name](options)))


if __name__ == "__main__":
    main()
