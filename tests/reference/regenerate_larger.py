"""Write the replies that benchmarks/real_tokens.py expects. Needs torch, transformers and 8 GB.

From the repository's root: python -m tests.reference.regenerate_larger [360M] [1.7B]
"""

import json
import sys

from transformers import AutoTokenizer

from tests.reference.regenerate import SMOLLM2_PROMPTS, greedy, load, margin
from tests.support.checkpoints import REFERENCE_FOLDER

NEW_TOKENS = {"360M": 32, "1.7B": 16}


def cases(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    for prompt in SMOLLM2_PROMPTS[:3]:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens, logits = greedy(model, ids, NEW_TOKENS[size])
        print(f"{name}: smallest margin {margin(logits):.4f}", flush=True)
        yield {"prompt": prompt, "prompt_ids": ids, "token_ids": tokens}


if __name__ == "__main__":
    for size in sys.argv[1:] or NEW_TOKENS:
        lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases(size)]
        (REFERENCE_FOLDER / f"smollm2_{size}.jsonl").write_text("".join(lines))
