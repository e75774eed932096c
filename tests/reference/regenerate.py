"""Regenerate the language models' reference values. Needs torch and transformers.

From the repository's root: python -m tests.reference.regenerate [NAME ...]
"""

import json
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints
from tests.support.tiny_tokenizers import BOS, SPECIAL_TOKENS

# (prompt length, new tokens): decoding across the sliding windows and the prefill chunk of 64,
# a prompt of exactly one chunk, and one of several chunks that wraps a sliding layer's cache.
TINY_CASES = [(5, 80), (64, 8), (150, 24)]

# Closer than this, f32 sums in another order could rightly pick another token.
SMALLEST_MARGIN = 0.01

ROOMS = ["kitchen", "hall", "garage", "study", "attic", "cellar", "porch"]
SENSOR_LOG = "\n".join(
    f"At {hour}:00 the {ROOMS[hour % 7]} was at {14 + hour * 5 % 11} degrees, "
    f"and its light was {'on' if hour % 3 else 'off'}."
    for hour in range(24)
)
SMOLLM2_PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Translate into French and explain each word: “The café opens at 7 ☕”",
    f"Here is a day's sensor log.\n{SENSOR_LOG}\nDescribe what happened in the kitchen.",
]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
LONGROPE = {"type": "longrope"} | dict.fromkeys(("short_factor", "long_factor"), (1, 2, 3, 4, 5, 6))

# Settings that the tiny checkpoints leave out, each as (family, changes to its config).
VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "tie_word_embeddings": True}),
    ("llama", {"rope_scaling": None, "head_dim": None, "sliding_window": None}),
    ("llama", {"original_max_position_embeddings": 16}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen2", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}),
    ("qwen3", {"attention_bias": True, "tie_word_embeddings": False, "rope_theta": 7.0}),
    ("qwen3", {"rope_parameters": None}),
    ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 3}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("qwen2", {"rope_scaling": YARN}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
    ("llama", {"rope_scaling": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.7}}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 3.0, "attention_factor": 0.8}}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
    ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "rms_norm_eps": 0.1}),
    (
        "gemma4",
        {
            "per_layer_config": {"01": {"head_dim": 264}, "03": {"head_dim": 264}},
            "use_bidirectional_attention": "vision",
            "use_double_wide_mlp": False,
        },
    ),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("phi3", {"rope_scaling": None, "sliding_window": 30, "partial_rotary_factor": 0.5}),
    ("phi3", {"rope_scaling": LONGROPE | {"type": "su", "factor": 2.0}}),
    ("phi3", {"original_max_position_embeddings": 80}),
    ("phi3", {"original_max_position_embeddings": 40, "rope_scaling": LONGROPE}),
    ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 3, "rope_scaling": None}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 11}),
    ("lfm2", {"conv_L_cache": 5, "conv_bias": False, "norm_eps": 0.1}),
    ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "rope_theta": 20.0}),
    ("qwen3_5", {"linear_conv_kernel_dim": 2, "rms_norm_eps": 0.1}),
    ("qwen3_5_text", {"linear_num_key_heads": 6, "tie_word_embeddings": False}),
    ("qwen3_5_text", {"attention_bias": True, "linear_value_head_dim": 48}),
]


def load(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def greedy(model, prompt_ids, count):
    """The next `count` tokens, and the logits [count, vocabulary] that chose them."""
    ids, cache, logits = prompt_ids, None, []
    for _ in range(count):
        output = model(torch.tensor([ids]), past_key_values=cache, logits_to_keep=1)
        logits.append(output.logits[0, -1].numpy())
        ids, cache = [int(logits[-1].argmax())], output.past_key_values
    return np.argmax(logits, axis=-1).tolist(), np.array(logits)


def margin(logits):
    second, first = np.sort(logits)[:, -2:].T
    return (first - second).min()


def random_prompt(length, seed=0, vocab_size=276):
    ids = np.random.RandomState([length, seed]).randint(len(SPECIAL_TOKENS), vocab_size, length - 1)
    return [BOS, *ids.tolist()]


def rounded(logits):
    return [round(float(value), 5) for value in logits]


def tiny_case(model, length, count):
    """The first seeded prompt whose continuation is varied, has no near tie and never stops."""
    for seed in range(100):
        prompt_ids = random_prompt(length, seed)
        tokens, logits = greedy(model, prompt_ids, count)
        varied = len(set(tokens)) >= count / 3 and min(tokens) >= len(SPECIAL_TOKENS)
        if varied and margin(logits) >= SMALLEST_MARGIN:
            return {"prompt_ids": prompt_ids, "token_ids": tokens, "logits": rounded(logits[0])}
    sys.exit("No prompt gives varied output. Rescale the weights.")


def tiny_cases(family):
    model = load(checkpoints.tiny(family))
    for length, count in TINY_CASES:
        yield tiny_case(model, length, count)


def variant_cases():
    for family, changes in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            model = load(checkpoints.write(folder, family, **changes))
            prompt_ids = random_prompt(80)
            logits = rounded(greedy(model, prompt_ids, 1)[1][0, :32])
        yield {"family": family, "changes": changes, "prompt_ids": prompt_ids, "logits": logits}


def function_gemma_sized_cases():
    """Decoding across the window of 512, and a prompt that is already past it."""
    with tempfile.TemporaryDirectory() as folder:
        model = load(checkpoints.function_gemma_sized(folder))
        for length in (500, 600):
            prompt_ids = random_prompt(length, vocab_size=model.config.vocab_size)
            tokens, logits = greedy(model, prompt_ids, 24)
            print(f"  smallest margin {margin(logits):.4f}, {len(set(tokens))} different tokens")
            yield {"prompt_ids": prompt_ids, "token_ids": tokens}


def smollm2_cases():
    model = load(checkpoints.SMOLLM2)
    tokenizer = AutoTokenizer.from_pretrained(checkpoints.SMOLLM2)
    for prompt in SMOLLM2_PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens, logits = greedy(model, ids, 64)
        if margin(logits) < SMALLEST_MARGIN:
            sys.exit(f"Two logits nearly tie after {prompt!r}. Choose another prompt.")
        yield {"prompt": prompt, "prompt_ids": ids, "token_ids": tokens}


def main(names):
    sources = {family: tiny_cases(family) for family in checkpoints.ALL_FAMILIES}
    sources |= {"variants": variant_cases(), "smollm2": smollm2_cases()}
    sources["function_gemma_sized"] = function_gemma_sized_cases()
    for name in names or sources:
        print(name)
        lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in sources[name]]
        (checkpoints.REFERENCE_FOLDER / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
