"""Seeded random speech checkpoints, test sounds, and what transformers computes from them.

Changing anything here changes the reference: run tests/reference/regenerate_speech.py.
"""

import atexit
import functools
import io
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
from safetensors.numpy import save_file

from tests.support.checkpoints import REFERENCE_FOLDER
from tests.support.needs import need
from tests.support.tiny_tokenizers import BOS, EOS, SPECIAL_TOKENS, write_tokenizer

WHISPER_TINY = "openai/whisper-tiny"
RATE = 16_000
FAMILIES = ("whisper", "moonshine_streaming")

# No width is a multiple of a kernel's tile, and Whisper hears 4 seconds, not 30.
CONFIGS = {
    "whisper": {
        "vocab_size": 290,
        "num_mel_bins": 20,
        "d_model": 48,
        "encoder_layers": 2,
        "encoder_attention_heads": 3,
        "encoder_ffn_dim": 70,
        "decoder_layers": 2,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 100,
        "max_source_positions": 200,
        "max_target_positions": 64,
        "decoder_start_token_id": 276,
    },
    "moonshine_streaming": {
        "encoder_config": {
            "hidden_size": 44,
            "intermediate_size": 70,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "sliding_windows": [[9, 4], [16, 0], [5, 3]],
        },
        "vocab_size": 276,
        "hidden_size": 80,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 400,
    },
}

_LAYERS = {"hidden_size": 320, "intermediate_size": 1280, "num_hidden_layers": 6}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
MOONSHINE_TINY = (
    _LAYERS
    | _HEADS
    | {
        "encoder_config": _LAYERS | _HEADS | {"head_dim": 40},
        "vocab_size": 32_768,
        "max_position_embeddings": 4096,
    }
)
"""The changes that give Moonshine v2 tiny's real size: 44 million weights."""

WHISPER_GENERATION = {
    "decoder_start_token_id": 276,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 277, "<|de|>": 278, "<|fr|>": 279, "<|hi|>": 280},
    "task_to_id": {"translate": 281, "transcribe": 282},
    "no_timestamps_token_id": 289,
    "forced_decoder_ids": [[1, None], [2, 282]],
    "suppress_tokens": [*range(5, 276, 3), *range(276, 290)],
    "begin_suppress_tokens": [EOS, *range(6, 276, 3)],
}


def reference(name):
    lines = (REFERENCE_FOLDER / f"speech_{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def timed_ids(transcript):
    """The segments, in the form of the reference's."""
    return [[round(x.start_s, 2), round(x.end_s, 2), x.token_ids] for x in transcript.segments]


def cosines(a, b):
    """Of each row with its counterpart."""
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@functools.cache
def tiny(family):
    """A checkpoint folder that the whole session shares. To change one, `write` your own."""
    root = Path(tempfile.mkdtemp(prefix="skdeploy-test-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return write(root / f"tiny-{family}", family)


def write_timed(folder):
    """A Whisper that has a timestamp for each 20 ms of its window."""
    generation = {"prev_sot_token_id": 287, "max_initial_timestamp_index": 50}
    return write(folder, "whisper", generation, vocab_size=290 + 201)


def write(folder, family, generation=None, **changes):
    """Write the family's checkpoint, with changes to its config and its generation config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    config = {"model_type": family} | ids | CONFIGS[family] | changes
    shapes = _whisper_shapes(config) if family == "whisper" else _moonshine_shapes(config)
    save_file(_random_tensors(shapes), folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, byte_level=True)
    settings = ids | (WHISPER_GENERATION if family == "whisper" else {}) | (generation or {})
    settings = {key: value for key, value in settings.items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def babble(samples, seed=0):
    """Syllables of random pitch over faint noise, in 16-bit steps, so that a WAV file keeps it."""
    random = np.random.RandomState(seed)
    syllable = RATE // 5
    pitch = np.repeat(random.uniform(100, 300, samples // syllable + 1), syllable)[:samples]
    phase = np.cumsum(pitch) * (2 * np.pi / RATE)
    voice = sum(np.sin(k * phase) * random.uniform(0.2, 1) / k for k in range(1, 12))
    envelope = np.sin(np.arange(samples) * (np.pi / syllable) + 0.3) ** 2
    sound = 0.2 * voice * envelope + 0.003 * random.standard_normal(samples)
    return (np.round(sound * 32768) / 32768).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def speak(text, voice="en-us"):
    """espeak-ng's reading of `text`, at 16 kHz."""
    need("espeak-ng")
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    return soxr.resample(samples, rate, RATE)


def read_aloud(sentences, voice="en-us"):
    """The sentences, with pauses too short to end a piece."""
    return np.concatenate([x for text in sentences for x in (speak(text, voice), silence(0.3))])


def _random_tensors(shapes):
    """Weights at scales where every layer, and so the audio, matters."""
    random = np.random.RandomState(0)  # Unlike default_rng's, its stream never changes.
    tensors = {}
    for key, shape in shapes.items():
        values = np.array(random.standard_normal(shape), np.float32)
        if key.endswith(("decoder.layer_norm.weight", "decoder.norm.weight")):
            # Mixed signs keep a tied head from always predicting the token it was given.
            values = np.sign(values) + 0.2 * values
        elif key.endswith("norm.weight"):
            values = 1 + 0.2 * values
        elif len(shape) < 2:
            values *= 0.2
        elif key.endswith(("embed_tokens.weight", "proj_out.weight")):
            values *= 3 * shape[1] ** -0.5
            values[: len(SPECIAL_TOKENS)] *= 0.125  # So that no stop token comes by chance.
        else:
            sharp = key.endswith(("q_proj.weight", "embed_positions.weight", "pos_emb.weight"))
            values *= (3 if sharp else 1) * float(np.prod(shape[1:])) ** -0.5
        tensors[key] = values
    return tensors


def _layer(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _whisper_shapes(config):
    width = config["d_model"]
    shapes = _layer("model.encoder.conv1", width, config["num_mel_bins"], 3)
    shapes |= _layer("model.encoder.conv2", width, width, 3)
    shapes["model.decoder.embed_tokens.weight"] = config["vocab_size"], width
    for side, positions in (("encoder", "source"), ("decoder", "target")):
        rows, inner = config[f"max_{positions}_positions"], config[f"{side}_ffn_dim"]
        shapes[f"model.{side}.embed_positions.weight"] = rows, width
        shapes |= _layer(f"model.{side}.layer_norm", width)
        for index in range(config[f"{side}_layers"]):
            at = f"model.{side}.layers.{index}"
            for name in ["self_attn", "encoder_attn"][: 2 if side == "decoder" else 1]:
                shapes |= _layer(f"{at}.{name}_layer_norm", width)
                for part in ("q", "k", "v", "out"):
                    shapes |= _layer(f"{at}.{name}.{part}_proj", width, width, bias=part != "k")
            shapes |= _layer(f"{at}.fc1", inner, width) | _layer(f"{at}.fc2", width, inner)
            shapes |= _layer(f"{at}.final_layer_norm", width)
    return shapes


def _moonshine_attention(at, config, biased):
    width = config["hidden_size"]
    head_dim = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))
    sizes = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    shapes = {}
    for part, shape in sizes.items():
        bias = config.get("attention_bias") and part in biased
        shapes |= _layer(f"{at}.{part}_proj", *shape, bias=bias)
    return shapes


def _moonshine_shapes(config):
    encoder = config["encoder_config"]
    heard, inner = encoder["hidden_size"], encoder["intermediate_size"]
    at = "model.encoder.embedder"
    shapes = {f"{at}.comp.log_k": (), f"{at}.linear.weight": (heard, 80)}
    shapes |= _layer(f"{at}.conv1", 2 * heard, heard, 5) | _layer(
        f"{at}.conv2", heard, 2 * heard, 5
    )
    shapes["model.encoder.final_norm.gamma"] = (heard,)
    for index in range(encoder["num_hidden_layers"]):
        at = f"model.encoder.layers.{index}"
        shapes |= _moonshine_attention(f"{at}.self_attn", encoder, "qkvo")
        shapes |= _layer(f"{at}.mlp.fc1", inner, heard) | _layer(f"{at}.mlp.fc2", heard, inner)
        shapes |= {f"{at}.{name}_layernorm.gamma": (heard,) for name in ("input", "post_attention")}

    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes["model.decoder.embed_tokens.weight"] = config["vocab_size"], width
    shapes["model.decoder.pos_emb.weight"] = config["max_position_embeddings"], heard
    shapes["model.decoder.norm.weight"] = (width,)
    if heard != width:
        shapes["model.decoder.proj.weight"] = width, heard
    if not config.get("tie_word_embeddings"):
        shapes["proj_out.weight"] = config["vocab_size"], width
    for index in range(config["num_hidden_layers"]):
        at = f"model.decoder.layers.{index}"
        for name in ("self_attn", "encoder_attn"):
            shapes |= _moonshine_attention(f"{at}.{name}", config, "qkv")
        shapes |= _layer(f"{at}.mlp.fc1", 2 * inner, width) | _layer(f"{at}.mlp.fc2", width, inner)
        for name in ("input", "post_attention", "final"):
            shapes[f"{at}.{name}_layernorm.weight"] = (width,)
    return shapes
