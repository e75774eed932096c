"""Bundles whose replies a test can predict or read back."""

import functools
import itertools
import json
import re
import shutil
import string
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from skdeploy.boards.protocol import Request
from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.bundles.bundle import Bundle, FileEntry
from skdeploy.deploy.device.session import run_request
from tests.support import bundles, checkpoints
from tests.support.tiny_tokenizers import CHAT_TEMPLATE, END_OF_TURN, EOS, SPECIAL_TOKENS


def lossless_bundle(family, folder, template=CHAT_TEMPLATE, **changes):
    """A tiny bundle with one character for each id, so its replies tokenise as they were made."""
    bundle = bundles.tiny_bundle(family, **changes)
    shutil.copytree(bundle.folder, folder)
    pieces = [*SPECIAL_TOKENS, *string.printable]
    pieces += [chr(0x4E00 + index) for index in range(bundle.manifest.vocab_size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    names = ["tokenizer.json", "chat_template.jinja"]
    files = dict(bundle.manifest.files) | {name: FileEntry.of(folder / name) for name in names}
    bundle.manifest.model_copy(update={"files": files}).write(folder)
    return Bundle.open(folder)


SCRIPTS = {
    "1": ["Hello", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "<|im_end|>"],
    "2": ["Bye", "<eos>"],
    "3": [
        "<start_function_call>",
        "call:set_light{room:",
        "<escape>",
        "hall<escape>,level:2}",
        "<end_function_call>",
        "<|im_end|>",
    ],
    "4": [
        "Sure.",
        "<tool",
        '_call>\n{"name": "get_time",',
        ' "arguments": {}}\n</tool_call>',
        "<eos>",
    ],
    "5": ["<tool_call>", "{oops}", "</tool_call>", "<eos>"],
    "6": ["tick\n", "tock\n", "tick\n"],
    "7": ["Fine", "overflow"],
    "8": ["<think>", "\nHm.", "</think>\n", "\nYes", "<eos>"],
}
"""The tokens that follow a prompt, by its last character. 6 never ends, and 7 overflows f32."""
SCRIPTED_LIMIT = 32_768

_MARKERS = ["<start_function_call>", "<end_function_call>", "<escape>", "<tool_call>"]
_TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}"
    "{% for message in messages %}<|im_start|>{{ message.content }}"
    "{{ message.tool_calls | tojson if message.tool_calls }}{% endfor %}"
)


@functools.cache
def scripted_bundle():
    """A real Llama whose layer adds nothing and whose head maps each token to the next."""
    return Bundle.open(bundles.shared_file("scripted", _build_scripted) / "bundle")


def _build_scripted(root):
    folder = checkpoints.write(
        root / "scripted",
        vocab_size=400,
        num_hidden_layers=1,
        max_position_embeddings=SCRIPTED_LIMIT,
        torch_dtype="float32",
    )
    _write_weights(folder, _extend_tokenizer(folder))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    build(folder, "host", weights="f32", output=root / "bundle")


def _extend_tokenizer(folder):
    """Add the scripts' pieces to the vocabulary, and return it."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = saved["model"]["vocab"]
    for script in SCRIPTS.values():
        for piece in script:
            vocab.setdefault(piece, len(vocab))
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return vocab


def _write_weights(folder, vocab):
    shapes = checkpoints.random_tensors(json.loads((folder / "config.json").read_bytes()))
    tensors = {key: np.zeros_like(values) for key, values in shapes.items()}
    tensors["model.norm.weight"][:] = 1
    follower = {END_OF_TURN: EOS}
    for start, script in SCRIPTS.items():
        ids = [vocab[piece] for piece in (start, *script)]
        follower |= dict(itertools.pairwise(ids))
    # Whatever else a prompt ends with, the reply is the first script.
    tensors["model.embed_tokens.weight"][:, 0] = 1
    tensors["lm_head.weight"][vocab[SCRIPTS["1"][0]], 0] = 1
    for column, (token, after) in enumerate(follower.items(), start=1):
        tensors["model.embed_tokens.weight"][token, [0, column]] = 0, 1
        tensors["lm_head.weight"][after, column] = 3e38 if after == vocab["overflow"] else 1
    save_file(tensors, folder / "model.safetensors")


def runners_of(bundle):
    """The ids of this computer's processes that run the bundle's module."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_runner = re.search(b"\0--mod(ule|el)=", (process / "cmdline").read_bytes())
            if is_runner and (process / "cwd").samefile(bundle.folder):
                found.append(int(process.name))
    return found


def assert_as_uncached(deployment, result, **options):
    """The reference is the module's own `generate`, in a runner that has no cache."""
    request = Request(result.prompt_ids, len(result.token_ids), **options)
    assert result.token_ids == list(run_request(replace(deployment, runner_protocol=0), request))
