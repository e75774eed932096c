"""Write text.json: the prompts, ids and texts that transformers gives for tests' tokenizers.

Needs transformers. From the repository's root: python -m tests.reference.regenerate_text
"""

import json
import tempfile
from pathlib import Path

import tokenizers
import transformers

from tests.support import text_cases


def join(ids):
    return " ".join(map(str, ids))


def load(folder):
    """transformers 5 replaces parts of tokenizer.json with its class's own. This undoes that."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if (folder / "tokenizer.json").exists():
        saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, part, getattr(saved, part))
    return tokenizer


def describe(name, folder):
    text_cases.FOLDERS[name](folder)
    tokenizer = load(folder)
    cases = {}
    for text in text_cases.TEXTS:
        ids = tokenizer(text)["input_ids"]
        cases[text] = {"ids": join(ids), "text": tokenizer.decode(ids, skip_special_tokens=True)}
    for case, (messages, tools) in text_cases.conversations(name).items():
        options = {"tools": tools, "add_generation_prompt": True}
        cases[case] = {
            "ids": join(tokenizer.apply_chat_template(messages, **options)["input_ids"]),
            "text": tokenizer.apply_chat_template(messages, tokenize=False, **options),
        }
    return cases


def main():
    reference = {"transformers": transformers.__version__}
    for name in text_cases.FOLDERS:
        with tempfile.TemporaryDirectory() as folder:
            reference[name] = describe(name, Path(folder))
    text_cases.REFERENCE_FILE.write_text(json.dumps(reference, indent=1) + "\n")


if __name__ == "__main__":
    main()
