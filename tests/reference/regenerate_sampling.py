"""Writes sampling.json: what transformers' penalties and filters do to the tiny Llama.

python -m tests.reference.regenerate_sampling        # needs torch and transformers
"""

import json

import torch
from transformers import AutoModelForCausalLM

from tests.support import checkpoints

PENALTIES = [
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.7},
]
FILTERS = [
    {"temperature": 1.1, "top_k": 30, "top_p": 0.9, "min_p": 0.08},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 12},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.3, "repetition_penalty": 2.0},
]


def main():
    model = AutoModelForCausalLM.from_pretrained(checkpoints.tiny("llama"), dtype=torch.float32)
    case = checkpoints.reference("llama")[0]
    prompt = case.prompt_ids + case.token_ids[:30]

    def generate(count, **options):
        ids = torch.tensor([prompt])
        outputs = {"return_dict_in_generate": True, "output_scores": True, "eos_token_id": []}
        return model.generate(ids, max_new_tokens=count, pad_token_id=0, **outputs, **options)

    def tokens(**options):
        return generate(40, do_sample=False, **options).sequences[0, len(prompt) :].tolist()

    plain = tokens()
    suppressing = {"suppress_tokens": plain[1:4], "begin_suppress_tokens": plain[:1]}
    greedy = [{"options": x, "token_ids": tokens(**x)} for x in [*PENALTIES, suppressing]]
    assert all(each["token_ids"] != plain for each in greedy)
    sampled = []
    for options in FILTERS:
        chances = generate(1, do_sample=True, **{"top_k": 0} | options).scores[0][0].softmax(0)
        sampled.append({"options": options, "chances": [float(f"{x:.4g}") for x in chances]})
    values = {"prompt_ids": prompt, "greedy": greedy, "sampled": sampled}
    (checkpoints.REFERENCE_FOLDER / "sampling.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    main()
