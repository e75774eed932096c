"""Seeded random checkpoints, written with NumPy, and what transformers computes from them.

Changing a config or a weight here changes the reference: run tests/reference/regenerate.py.
"""

import atexit
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from skdeploy.export.primitives import Parameter
from tests.support import recurrent_checkpoints
from tests.support.tiny_tokenizers import BOS, EOS, SPECIAL_TOKENS, write_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE_FOLDER = Path(__file__).parents[1] / "reference"

# No width is a multiple of a kernel's tile. Between them the configs cover each spelling of the
# RoPE settings, each storage type, tied and untied heads, and a vocabulary that is padded.
CONFIGS = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 371,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "vocab_size": 283,
        "hidden_size": 80,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rope_theta": 1e6,
        "rope_scaling": None,
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "torch_dtype": "float16",
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 276,
        "hidden_size": 56,
        "intermediate_size": 130,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
        "sliding_window": None,
        "tie_word_embeddings": True,
        "dtype": "float32",
    },
    "gemma3_text": {
        "architectures": ["Gemma3ForCausalLM"],
        "vocab_size": 371,
        "hidden_size": 44,
        "intermediate_size": 76,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "query_pre_attn_scalar": 20,
        "max_position_embeddings": 2048,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e3,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "torch_dtype": "bfloat16",
    },
}
FAMILIES = tuple(CONFIGS)
"""The families that tests of the whole toolkit run on. The rest are tested for what they add."""

_SMALL = {
    "pad_token_id": 0,
    "vocab_size": 371,
    "hidden_size": 60,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "torch_dtype": "bfloat16",
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
CONFIGS |= {
    # Caps this low change every score and logit.
    "gemma2": _SMALL
    | {
        "head_dim": 24,
        "query_pre_attn_scalar": 6,
        "sliding_window": 21,
        "attn_logit_softcapping": 2.5,
        "final_logit_softcapping": 12.0,
    },
    # Written as Google's are: a multimodal checkpoint, with unused weights in the sharing layers.
    "gemma4": _SMALL
    | {
        "hidden_size": 44,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "global_head_dim": 264,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "sliding_window": 19,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 371,
        "final_logit_softcapping": 12.0,
    },
    "granite": _SMALL
    | {
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.21,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
        "rms_norm_eps": 0.01,
        "tie_word_embeddings": True,
    },
    "mistral": _SMALL | {"head_dim": 14, "sliding_window": 33, "tie_word_embeddings": False},
    # The longest case ends just short of where LongRoPE would change.
    "phi3": _SMALL
    | {
        "hidden_size": 96,
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 176,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        },
        "sliding_window": 262_144,
        "tie_word_embeddings": False,
    },
    "smollm3": _SMALL
    | {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "rope_theta": 300.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    },
}
CONFIGS |= recurrent_checkpoints.CONFIGS
ALL_FAMILIES = tuple(CONFIGS)
CONFIGS |= {"gemma3": CONFIGS["gemma3_text"], "gemma4_text": CONFIGS["gemma4"]}
CONFIGS["qwen3_5"] = CONFIGS["qwen3_5_text"]

# For each multimodal type: its tensors' prefix, and one that is not part of the text model.
_MULTIMODAL = {
    "gemma3": ("language_model.model.", "vision_tower.vision_model.encoder.layers.0.extra"),
    "gemma4": ("model.language_model.", "model.audio_tower.layers.0.extra"),
    "qwen3_5": ("model.language_model.", "mtp.layers.0.extra"),
}

FUNCTION_GEMMA = CONFIGS["gemma3_text"] | {
    "vocab_size": 262_144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 32_768,
    "rope_local_base_freq": 1e4,
    "sliding_window": 512,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3,
}

_DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


@dataclass(frozen=True)
class Case:
    """transformers' greedy continuation of a prompt at f32, carrying on past any stop token."""

    prompt_ids: list[int]
    token_ids: list[int]
    logits: list[float] | None = None  # After the prompt's last token; tiny models only.
    prompt: str | None = None  # The user's message, before the chat template; SmolLM2 only.


def reference(family):
    """The cases for one of ALL_FAMILIES, "smollm2" or "function_gemma_sized"."""
    lines = (REFERENCE_FOLDER / f"{family}.jsonl").read_text(encoding="utf-8").splitlines()
    return [Case(**json.loads(line)) for line in lines]


@functools.cache
def tiny(family="llama"):
    """A checkpoint folder that the whole session shares. To change one, `write` your own."""
    root = Path(tempfile.mkdtemp(prefix="skdeploy-test-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return write(root / f"tiny-{family}", family)


def function_gemma_sized(folder):
    """A random checkpoint with FunctionGemma-270M's shapes (540 MB), unless `folder` has it."""
    if not (Path(folder) / "config.json").exists():
        write(folder, "gemma3_text", **FUNCTION_GEMMA)
    return Path(folder)


def write(folder, family="llama", **changes):
    """Write the family's checkpoint, with `changes` to its config, and return the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "bos_token_id": BOS, "eos_token_id": EOS}
    config |= CONFIGS[family] | changes
    tensors = random_tensors(config)
    if family in _MULTIMODAL:
        config, tensors = _multimodal(config, tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, byte_level=family.startswith("qwen"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _multimodal(text, tensors):
    family = text["model_type"]
    prefix, other = _MULTIMODAL[family]
    config = {
        "model_type": family,
        "architectures": [f"{family.title()}ForConditionalGeneration"],
        "hidden_size": 7,  # Trainers add this one, which is not the text model's.
        "text_config": text | {"model_type": f"{family}_text"},
    }
    if family == "gemma3":  # transformers would make a full-sized one.
        sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        config["vision_config"] = dict.fromkeys(sizes, 1)
    renamed = {prefix + key.removeprefix("model."): values for key, values in tensors.items()}
    return config, renamed | {other: np.ones((), np.float32)}


def write_rounded(folder, family, plan):
    """The family's checkpoint at f32, with each matrix as the `WeightPlan` would store it."""
    path = write(folder, family) / "model.safetensors"
    tensors = {key: values.astype(np.float32) for key, values in load_file(path).items()}
    for key, values in tensors.items():
        matrix = Parameter(key, values.shape, values.copy)
        if values.ndim == 2 and plan.is_quantised:
            values[:] = plan.blocks(matrix).dequantize(values.shape[1])
        elif values.ndim == 2:
            values[:] = plan.floats(matrix)
    save_file(tensors, path)
    return path.parent


def random_tensors(config):
    """Weights at scales where every layer matters and greedy output keeps changing."""
    random = np.random.RandomState(0)  # Unlike default_rng's, its stream never changes.
    dtype = _DTYPES[config.get("dtype") or config["torch_dtype"]]
    norm_offset = 1 if config["model_type"].startswith(("gemma2", "gemma3", "qwen3_5")) else 0
    tensors = {}
    for key, shape in _shapes(config).items():
        values = random.standard_normal(shape).astype(np.float32)
        if (own := recurrent_checkpoints.adjusted(key, values)) is not None:
            values = own
        elif key in ("model.norm.weight", "model.embedding_norm.weight"):
            # Mixed signs keep a tied head from always predicting the token it was given.
            values = np.sign(values) + 0.2 * values - norm_offset
        elif key.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):
            values = (1 + 0.2 * values) * shape[0] ** -0.5  # Nothing else scales its scores.
        elif key.endswith(("norm.weight", "layer_scalar")):
            values = 1 + 0.2 * values - norm_offset
        elif key.endswith("bias"):
            values *= 0.2
        elif key.endswith(("embed_tokens.weight", "lm_head.weight")):
            values *= 3 * shape[1] ** -0.5
            values[: len(SPECIAL_TOKENS)] *= 0.125  # So that no stop token comes by chance.
        else:
            values *= shape[1] ** -0.5
        tensors[key] = values.astype(dtype)
    return tensors


def _shapes(config):
    table = (config["vocab_size"], config["hidden_size"])
    norm = "embedding_norm" if config["model_type"] == "lfm2" else "norm"
    shapes = {"model.embed_tokens.weight": table, f"model.{norm}.weight": table[1:]}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        if config["model_type"].startswith(("lfm2", "qwen3_5")):
            layer = recurrent_checkpoints.layer_shapes(config, index)
        else:
            layer = _gemma4_layer(config, index) if "global_head_dim" in config else _layer(config)
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    if size := config.get("hidden_size_per_layer_input"):
        packed = size * config["num_hidden_layers"]
        shapes |= {
            "model.embed_tokens_per_layer.weight": (config["vocab_size_per_layer_input"], packed),
            "model.per_layer_model_projection.weight": (packed, table[1]),
            "model.per_layer_projection_norm.weight": (size,),
        }
    return shapes


def _gemma4_layer(config, index):
    own, width, size = {}, config["hidden_size"], config["hidden_size_per_layer_input"]
    is_global = config["layer_types"][index] == _FULL
    keys_are_values = is_global and config.get("attention_k_eq_v")
    if is_global:
        own["head_dim"] = config["global_head_dim"]
    if keys_are_values:
        own["num_key_value_heads"] = config["num_global_key_value_heads"]
    shares = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    if shares and config["use_double_wide_mlp"]:
        own["intermediate_size"] = 2 * config["intermediate_size"]
    shapes = _layer(config | own) | {"layer_scalar": (1,)}
    if keys_are_values:
        del shapes["self_attn.v_proj.weight"]
    if size:
        shapes["per_layer_input_gate.weight"] = size, width
        shapes["per_layer_projection.weight"] = width, size
        shapes["post_per_layer_input_norm.weight"] = (width,)
    return shapes


def _layer(config):
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or width // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    qkv = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
    }
    attention = qkv | {"self_attn.o_proj": (width, queries)}
    mlp = {
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    if family == "phi3":
        attention = {
            "self_attn.qkv_proj": (queries + 2 * keys, width),
            "self_attn.o_proj": (width, queries),
        }
        mlp = {"mlp.gate_up_proj": (2 * inner, width), "mlp.down_proj": (width, inner)}
    if family.startswith(("qwen3", "gemma3", "gemma4")):
        norms |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    if family.startswith("gemma"):
        norms |= {"pre_feedforward_layernorm": (width,), "post_feedforward_layernorm": (width,)}
    biased = attention if config.get("attention_bias") else qkv if family == "qwen2" else {}
    biased = biased | (mlp if config.get("mlp_bias") else {})
    weights = {f"{name}.weight": shape for name, shape in (attention | mlp | norms).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}
