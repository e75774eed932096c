"""The configs and the tensors' shapes of the families with recurrent layers, for checkpoints.py."""

# lfm2 is spelt as its first checkpoints were, and qwen3_5_text as transformers 5 writes it.
CONFIGS = {
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "vocab_size": 301,
        "hidden_size": 60,
        "block_ff_dim": 130,
        "block_multiple_of": 10,
        "block_ffn_dim_multiplier": 1.1,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "full_attn_idxs": [1],
        "conv_L_cache": 3,
        "conv_bias": True,
        "max_position_embeddings": 2048,
        "norm_eps": 1e-5,
        "rope_theta": 1e4,
        "tie_embedding": True,
        "torch_dtype": "bfloat16",
    },
    "qwen3_5_text": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 290,
        "hidden_size": 52,
        "intermediate_size": 70,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 36,
        "linear_value_head_dim": 10,
        "max_position_embeddings": 2048,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e3,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
}

LFM2_350M = {
    "vocab_size": 65_536,
    "hidden_size": 1024,
    "block_ff_dim": 6656,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "conv_bias": False,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
}
QWEN35_800M = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_parameters": CONFIGS["qwen3_5_text"]["rope_parameters"]
    | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}


def layer_shapes(config, index):
    layer = _lfm2_layer if config["model_type"] == "lfm2" else _qwen_layer
    return layer(config, index)


def adjusted(key, values):
    """Returns the standard normal `values` at this tensor's scale, or None if it has none."""
    if values.ndim == 3:
        return values * values.shape[-1] ** -0.5
    if key.endswith("A_log"):  # From heads that forget in a few tokens to ones that hardly do.
        return 2 * values - 3
    if key.endswith("dt_bias"):
        return 3 * values - 1
    return 1 + 0.2 * values if key.endswith("linear_attn.norm.weight") else None


def _weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _lfm2_layer(config, index):
    width, step = config["hidden_size"], config["block_multiple_of"]
    inner = int(config["block_ffn_dim_multiplier"] * (2 * config["block_ff_dim"] // 3))
    inner, head = -(-inner // step) * step, width // config["num_attention_heads"]
    keys = config["num_key_value_heads"] * head
    shared = {
        "operator_norm": (width,),
        "ffn_norm": (width,),
        "feed_forward.w1": (inner, width),
        "feed_forward.w3": (inner, width),
        "feed_forward.w2": (width, inner),
    }
    attention = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.out_proj": (width, width),
        "self_attn.q_layernorm": (head,),
        "self_attn.k_layernorm": (head,),
    }
    if index in config["full_attn_idxs"]:
        return _weights(shared | attention)
    conv = {
        "conv.in_proj": (3 * width, width),
        "conv.conv": (width, 1, config["conv_L_cache"]),
        "conv.out_proj": (width, width),
    }
    biases = {f"{name}.bias": shape[:1] for name, shape in conv.items() if config["conv_bias"]}
    return _weights(shared | conv) | biases


def _qwen_layer(config, index):
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    shared = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    if config["layer_types"][index] == "full_attention":
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        attention = {
            "self_attn.q_proj": (2 * queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
        }
        biased = attention if config.get("attention_bias") else {}
        norms = {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        biases = {f"{name}.bias": shape[:1] for name, shape in biased.items()}
        return _weights(shared | attention | norms) | biases
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    delta = {
        "linear_attn.in_proj_qkv": (qkv, width),
        "linear_attn.in_proj_z": (heads * size, width),
        "linear_attn.in_proj_a": (heads, width),
        "linear_attn.in_proj_b": (heads, width),
        "linear_attn.conv1d": (qkv, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.norm": (size,),
        "linear_attn.out_proj": (width, heads * size),
    }
    gates = {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    return _weights(shared | delta) | gates
