"""Write text.json: the prompts, ids and texts that transformers gives for tests' tokenizers.

Needs transformers. From the repository's root: python -m tests.reference.regenerate_text
"""

import json
import tempfile

import transformers

from tests.support import text_cases


def join(ids):
    return " ".join(map(str, ids))


def describe(name, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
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
    with tempfile.TemporaryDirectory() as root:
        for name in text_cases.FOLDERS:
            reference[name] = describe(name, text_cases.write(name, root))
    text_cases.REFERENCE_FILE.write_text(json.dumps(reference, indent=1) + "\n")


if __name__ == "__main__":
    main()
