"""Write adapters.jsonl: what PEFT saves for seeded adapters, and what it computes with them.

Needs torch, transformers and peft. From the repository's root:
python -m tests.reference.regenerate_adapters
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from transformers import AutoModelForSpeechSeq2Seq, AutoTokenizer

from tests.reference.regenerate import SMALLEST_MARGIN, greedy, load, margin, random_prompt, rounded
from tests.reference.regenerate_speech import whisper_inputs
from tests.support import adapters, speech_checkpoints

TABLES = ["embed_tokens", "lm_head"]
QUERY = ["q_proj"]
ADDED = [276, 277, 278]
GEMMA4_TABLES = ["embed_tokens", "embed_tokens_per_layer"]

# Each is (family, LoraConfig's arguments). qwen2, qwen3, gemma3_text and whisper have tied tables.
# `rows` resizes the tables first, and `save_tables` is PEFT's save_embedding_layers.
CASES = {
    "plain": ("qwen3", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "patterns": (
        "llama",
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "rank_pattern": {"v_proj": 2, "^model.layers.1.self_attn.q_proj": 5, "proj": 9},
            "alpha_pattern": {r"0\.mlp\..*": 1.5, "down_proj": 20, "^layers.0.*": 99},
            "use_rslora": True,
        },
    ),
    "dora": ("qwen2", {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "dora_tables": ("llama", {"target_modules": TABLES, "use_dora": True}),
    "biases": ("qwen2", {"target_modules": QUERY, "bias": "all", "lora_bias": True}),
    "saved_norms": ("gemma3_text", {"modules_to_save": ["input_layernorm", "model.norm"]}),
    "embedding": ("gemma3_text", {"target_modules": ["embed_tokens"], "save_tables": False}),
    "head": ("qwen3", {"target_modules": ["lm_head"]}),
    "tied_tables": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved_embedding": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "saved_head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "saved_tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "grown": ("qwen3", {"rows": 279}),
    "shrunk": ("qwen2", {"rows": 276}),
    "grown_saved": ("qwen3", {"rows": 279, "modules_to_save": TABLES}),
    "grown_saved_embedding": ("qwen3", {"rows": 279, "modules_to_save": ["embed_tokens"]}),
    "grown_embedding": ("qwen3", {"rows": 279, "target_modules": ["embed_tokens"]}),
    "grown_untied": ("llama", {"rows": 374, "target_modules": TABLES}),
    "tokens": ("gemma3_text", {"trainable_token_indices": [90, 7, 200]}),
    "tokens_untied": ("llama", {"trainable_token_indices": [90, 7, 200]}),
    "tokens_apart": (
        "qwen3",
        {"trainable_token_indices": {"embed_tokens": [90, 7], "lm_head": [8]}},
    ),
    "grown_tokens": ("qwen3", {"rows": 279, "trainable_token_indices": ADDED}),
    "only_tokens": (
        "qwen3",
        {"rows": 279, "trainable_token_indices": ADDED, "save_tables": False},
    ),
    "lfm2": ("lfm2", {"target_modules": ["in_proj", "out_proj", "w2"]}),
    "phi3": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "use_dora": True}),
    "qwen3_5": ("qwen3_5_text", {"target_modules": ["q_proj", "in_proj_qkv", "in_proj_a"]}),
    "gemma4_saved": ("gemma4_text", {"rows": 374, "modules_to_save": [*GEMMA4_TABLES, "lm_head"]}),
    "gemma4_tokens": (
        "gemma4_text",
        {
            "rows": 374,
            "trainable_token_indices": {name: [7, 371, 372, 373] for name in GEMMA4_TABLES},
        },
    ),
    "whisper": ("whisper", {"target_modules": ["v_proj", "proj_out"]}),
    "whisper_dora": ("whisper", {"target_modules": ["fc1"], "use_dora": True}),
    "smollm2": (
        "smollm2",
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "layers_to_transform": [3, 12, 20, 28],
            "rank_pattern": {"down_proj": 8},
            "task_type": "CAUSAL_LM",
        },
    ),
}


def load_base(family, rows):
    """The base, and a recipe for each of its tensors that an adapter may hold unchanged."""
    base = adapters.base_of(family)
    if family == "smollm2":
        return load(base), []
    if family == "whisper":
        model = AutoModelForSpeechSeq2Seq.from_pretrained(base, dtype=torch.float32)
    else:
        model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    recipes = []
    for key, weight in model.named_parameters():
        if key.endswith(("embed_tokens.weight", "lm_head.weight", ".bias")):
            recipes.append([key, len(weight)])
            weight.data.copy_(torch.from_numpy(adapters.values(recipes[-1], family)))
    return model, recipes


def train(model, family):
    """Gives every trainable weight seeded values, and returns their recipes."""
    recipes = []
    for seed, (key, weight) in enumerate(model.named_parameters()):
        if weight.requires_grad:
            spread = 0.06 if family == "smollm2" else 0.12 if "lora_" in key else 0.4
            recipes.append([seed, list(weight.shape), int("magnitude" in key), spread])
            weight.data.copy_(torch.from_numpy(adapters.values(recipes[-1], family)))
    return recipes


def saved(model, recipes, family, save_tables):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=save_tables)
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        tensors = load_file(Path(folder, "adapter_model.safetensors"))
    made = [(recipe, adapters.values(recipe, family)) for recipe in recipes]

    def recipe_of(key):
        for recipe, values in made:
            if np.array_equal(values, tensors[key]):
                return recipe
            if np.array_equal(values.T, tensors[key]):  # A tied head's adapter.
                return [*recipe, "transposed"]
        sys.exit(f"No recipe gives {key}.")

    config["base_model_name_or_path"] = None
    return {"config": config, "tensors": {key: recipe_of(key) for key in sorted(tensors)}}


def reply(model, rows):
    for seed in range(100):
        prompt_ids = [*random_prompt(8, seed), 7, 90, *range(rows - 3, rows)]
        tokens, logits = greedy(model, prompt_ids, 12)
        if margin(logits) >= SMALLEST_MARGIN:
            ends = rounded([*logits[0, :12], *logits[0, -4:]])
            return {"prompt_ids": prompt_ids, "token_ids": tokens, "logits": ends, "rows": rows}
    sys.exit("Every prompt leads to a near tie.")


def real_reply(model):
    tokenizer = AutoTokenizer.from_pretrained(adapters.base_of("smollm2"))
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens, logits = greedy(model, ids, 24)
    with model.disable_adapter():
        unadapted = greedy(model, ids, 24)[0]
    if margin(logits) < SMALLEST_MARGIN or tokens == unadapted:
        sys.exit("The reply has a near tie, or is the base's. Change the adapter.")
    print(tokenizer.decode(tokens), tokenizer.decode(unadapted), sep="\n")
    return {"prompt": messages[0]["content"], "prompt_ids": ids, "token_ids": tokens}


@torch.inference_mode()
def heard(model):
    features = whisper_inputs(model.config, speech_checkpoints.babble(8000))
    ids = [5, 9, 30]
    logits = model(**features, decoder_input_ids=torch.tensor([ids])).logits[0, -1]
    return {"prompt_ids": ids, "logits": rounded(logits[:32])}


def describe(name, family, rows=None, save_tables="auto", **options):
    base, recipes = load_base(family, rows)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": QUERY} | options)
    model = get_peft_model(base, config).eval()
    recipes += train(model, family)
    case = {"name": name, "family": family} | saved(model, recipes, family, save_tables)
    if family == "whisper":
        return case | heard(model)
    return case | (
        real_reply(model) if family == "smollm2" else reply(model, base.config.vocab_size)
    )


def main():
    cases = [describe(name, family, **options) for name, (family, options) in CASES.items()]
    lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases]
    adapters.REFERENCE_FILE.write_text("".join(lines))


if __name__ == "__main__":
    main()
