"""whisper.cpp as a peer, through pywhispercpp built from source for this machine.

It needs `pip install --no-binary pywhispercpp pywhispercpp`, in this environment or in the one
that SKDEPLOY_PEER names. Its model file is written here from the same checkpoint, as Q8_0.
"""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file
from transformers import WhisperFeatureExtractor

from skdeploy.deploy.speech.pcm import Samples
from skdeploy.export.quantize.blocks import round_to_blocks
from skdeploy.export.shapes import Array

_F32, _F16, _Q8_0 = 0, 1, 8
_Q8_0_FILE = 2007  # Quantisation version 2, mostly Q8_0.
_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
)
# From transformers' names to OpenAI's, in turn.
_RENAMES = (
    (r"^model\.", ""),
    (r"^encoder\.layer_norm", "encoder.ln_post"),
    (r"^decoder\.layer_norm", "decoder.ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    ("layers", "blocks"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
)

# Greedy, with no second attempt at a higher temperature and no timestamps, as the others decode.
# Flash attention is its faster setting on a CPU too.
_SERVER = """
import json, sys, numpy
from pywhispercpp.model import Model
model = Model(sys.argv[1], redirect_whispercpp_logs_to=None, print_progress=False, language="en",
              no_timestamps=True, suppress_nst=True, temperature_inc=0.0, greedy={"best_of": 1},
              context_params={"flash_attn": True})
print(json.dumps(model.system_info()), flush=True)
while line := sys.stdin.buffer.readline():
    size, threads = map(int, line.split())
    samples = numpy.frombuffer(sys.stdin.buffer.read(size), "f4").copy()
    segments = model.transcribe(samples, n_threads=threads)
    print(json.dumps(" ".join(segment.text for segment in segments)), flush=True)
"""


class WhisperCpp:
    """A process that keeps the model loaded."""

    def __init__(self, model: Path) -> None:
        environment = Path(os.environ.get("SKDEPLOY_PEER", sys.prefix))
        # A source build's extension does not find the libraries that lie beside it.
        libraries = next(environment.glob("lib/python*/site-packages"))
        if not (libraries / "pywhispercpp").is_dir():
            sys.exit(f"{environment} has no pywhispercpp. Install it, or set SKDEPLOY_PEER.")
        self._process = subprocess.Popen(
            [environment / "bin/python", "-c", _SERVER, model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        )
        self.features = self._answer()

    def __call__(self, samples: Samples, threads: int) -> str:
        assert self._process.stdin
        self._process.stdin.write(b"%d %d\n" % (samples.nbytes, threads) + samples.tobytes())
        self._process.stdin.flush()
        return self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def _answer(self) -> str:
        assert self._process.stdout
        return str(json.loads(self._process.stdout.readline()))


def write_ggml(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    filters = WhisperFeatureExtractor(config["num_mel_bins"]).mel_filters.T.astype("<f4")
    words = _vocabulary(checkpoint / "tokenizer.json")
    with path.open("wb") as file:
        file.write(b"lmgg" + _ints(*(config[key] for key in _SIZES), _Q8_0_FILE))
        file.write(_ints(*filters.shape) + filters.tobytes())
        file.write(_ints(len(words)) + b"".join(_ints(len(word)) + word for word in words))
        for name, values in load_file(checkpoint / "model.safetensors").items():
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            if re.search(r"conv\d\.bias", name):
                values = values[:, None]
            kind, data = _stored(name, values)
            file.write(_ints(values.ndim, len(name), kind, *values.shape[::-1]))
            file.write(name.encode() + data)


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _stored(name: str, values: Array) -> tuple[int, bytes]:
    if values.ndim == 3:
        return _F16, values.astype("<f2").tobytes()
    if values.ndim == 1 or not name.endswith("weight"):
        return _F32, values.astype("<f4").tobytes()
    blocks = round_to_blocks(values, "q8")
    scales = blocks.scales[..., None].view(np.int8)
    return _Q8_0, np.concatenate([scales, blocks.codes], axis=-1).tobytes()


def _vocabulary(tokenizer: Path) -> list[bytes]:
    """Byte-level BPE spells each unprintable byte with a letter from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(x): x for x in printable} | {chr(256 + n): x for n, x in enumerate(others)}
    ids = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    return [bytes(map(byte_of.__getitem__, word)) for word in sorted(ids, key=ids.get)]
