"""A checkpoint as a GGUF file, with the keys and tensors that llama.cpp expects of its family."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.models import load_model, settings_schema
from skdeploy.export.models.lfm2 import Lfm2Settings
from skdeploy.export.models.qwen3_5 import Qwen35Settings
from skdeploy.export.models.settings import DecoderSettings

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}


def tensor_names(checkpoint: Checkpoint) -> gguf.TensorNameMap:
    layers = checkpoint.config["num_hidden_layers"]
    return gguf.get_tensor_name_map(_ARCHITECTURES[checkpoint.model_type], layers)


def write_gguf(checkpoint: Checkpoint, path: Path, matrices: gguf.GGMLQuantizationType) -> None:
    model = load_model(checkpoint)
    settings = checkpoint.settings(settings_schema(checkpoint.model_type))
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[checkpoint.model_type]])
    writer.add_tokenizer_model("no_vocab")  # So that the peer is not charged for loading one.
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(model.max_positions)
    _describe_layers(writer, settings)
    for name, values in _tensors(checkpoint, settings.head_size):
        if values.ndim == 2:
            writer.add_tensor(name, gguf.quantize(values, matrices), raw_dtype=matrices)
        else:  # A convolution has an axis of one.
            writer.add_tensor(name, values.squeeze())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_layers(writer: gguf.GGUFWriter, settings: DecoderSettings) -> None:
    inner, kv_heads = settings.intermediate_size, settings.kv_heads
    if isinstance(settings, Lfm2Settings):
        inner = settings.feed_forward_size
        kv_heads = [kv_heads * settings.has_cache(x) for x in range(settings.num_hidden_layers)]
        writer.add_shortconv_l_cache(settings.conv_L_cache)
    if isinstance(settings, Qwen35Settings):
        turned = 2 * len(settings.rotary(0).frequencies)
        writer.add_rope_dimension_count(turned)
        writer.add_rope_dimension_sections([turned // 2, 0, 0, 0])
        writer.add_ssm_conv_kernel(settings.linear_conv_kernel_dim)
        writer.add_ssm_state_size(settings.linear_key_head_dim)
        writer.add_ssm_group_count(settings.linear_num_key_heads)
        writer.add_ssm_time_step_rank(settings.linear_num_value_heads)
        writer.add_ssm_inner_size(settings.linear_num_value_heads * settings.linear_value_head_dim)
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(settings.head_size)
    writer.add_value_length(settings.head_size)
    writer.add_layer_norm_rms_eps(settings.rms_norm_eps)
    writer.add_rope_freq_base(settings.rope(slides=False).rope_theta)
    if window := settings.window(0):
        writer.add_sliding_window(window)


def _tensors(checkpoint: Checkpoint, head: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    def read(key: str) -> NDArray[np.float32]:
        return checkpoint.parameter(key, checkpoint.shape(key)).parameter.read()

    family = checkpoint.model_type
    for stem, (_, name) in tensor_names(checkpoint).mapping.items():
        if stem.startswith("model.model.") or not stem.startswith(("model.", "lm_head")):
            continue
        if ".linear_attn." in stem and any(x in stem for x in ("in_proj", "A_log", "dt_")):
            continue
        for suffix in (".weight", ".bias"):
            if not checkpoint.has(key := stem + suffix):
                continue
            values = read(key)
            is_norm = key.endswith("norm.weight") and ".linear_attn." not in key
            if is_norm and family in ("gemma3_text", "qwen3_5_text"):
                values = values + 1
            if family == "llama" and stem.endswith(("q_proj", "k_proj")):
                # llama.cpp rotates neighbours in this family, and the checkpoint the two halves.
                halves = values.reshape(-1, 2, head // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            yield name + suffix, values

    for layer in range(checkpoint.config["num_hidden_layers"]):
        ours, theirs = f"model.layers.{layer}.linear_attn", f"blk.{layer}"
        if checkpoint.has(f"{ours}.A_log"):
            yield f"{theirs}.ssm_a", -np.exp(read(f"{ours}.A_log"))
            yield f"{theirs}.ssm_dt.bias", read(f"{ours}.dt_bias")
            # llama.cpp is fastest with these joined.
            for name, parts in {"attn_qkv_gate": ("qkv", "z"), "ssm_beta_alpha": "ba"}.items():
                matrices = [read(f"{ours}.in_proj_{part}.weight") for part in parts]
                yield f"{theirs}.{name}.weight", np.concatenate(matrices)
