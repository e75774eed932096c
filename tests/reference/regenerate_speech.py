"""Regenerate the speech models' reference values. Needs torch, transformers and espeak-ng.

From the repository's root: python -m tests.reference.regenerate_speech [NAME ...]
"""

import json
import sys
import tempfile

import numpy as np
import torch
from transformers import (
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    WhisperFeatureExtractor,
)

from skdeploy.deploy.speech.pieces import Piece
from tests.support import speech_checkpoints as speech
from tests.support.checkpoints import REFERENCE_FOLDER
from tests.support.speech_sentences import SENTENCES

# Closer than this, f32 sums in another order could rightly pick another token.
SMALLEST_MARGIN = 1e-3
STEPS = 12
KEPT_LOGITS = 64

# (samples, language, changes to the generation config). 64,000 samples fill the tiny window.
WHISPER_CASES = [
    (24_123, None, {}),
    (64_000, None, {}),
    (2_000, "de", {}),
    (9_000, None, {"language": "hindi", "task": "translate"}),
    (9_000, None, {"forced_decoder_ids": [[1, 279], [2, 282], [3, 289]]}),
    (
        9_000,
        None,
        {
            "is_multilingual": False,
            "lang_to_id": None,
            "task_to_id": None,
            "forced_decoder_ids": [[1, 289]],
        },
    ),
]

_ENCODER = speech.CONFIGS["moonshine_streaming"]["encoder_config"]
# (samples, changes to the config)
MOONSHINE_CASES = [
    (24_123, {}),
    (48_000, {}),
    (2_010, {}),
    (
        9_000,
        {"attention_bias": True, "tie_word_embeddings": True, "pad_head_dim_to_multiple_of": 16},
    ),
    (9_000, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "head_dim": 24}),
    (9_000, {"encoder_config": _ENCODER | {"attention_bias": True, "num_key_value_heads": 1}}),
]
MOONSHINE_TINY_SAMPLES = [4_000, 16_123, 52_000]

SPOKEN = [*((text, "en-us") for text in SENTENCES), ("Guten Morgen, wie geht es dir heute?", "de")]


# (seed of the sound, language, prompt, most tokens for a pass)
TIMED_CASES = [
    (
        seed,
        "de" if seed % 2 else None,
        " Ada, 7 " if seed % 3 == 2 else None,
        (3, 5, 8, 14)[seed % 4],
    )
    for seed in range(12)
    if seed != 6  # That sound has a pause, at which it would be cut.
]
NAMES = "Okonkwo, Siobhan, Grafana"
NAMED = "Please ask Okonkwo and Siobhan to open Grafana."


def load(folder):
    return AutoModelForSpeechSeq2Seq.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def moonshine_inputs(samples):
    """As its processor pads. Without the mask, transformers ignores the attention windows."""
    padding = (0, -len(samples) % 80)
    return {
        "input_values": torch.tensor(np.pad(samples, padding))[None],
        "attention_mask": torch.tensor(np.pad(np.ones(len(samples), np.int64), padding))[None],
    }


def whisper_inputs(config, samples):
    seconds = config.max_source_positions // 50
    extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)
    return extractor(samples, sampling_rate=speech.RATE, return_tensors="pt")


def rounded(values):
    return [round(float(value), 5) for value in values]


def check_margins(scores):
    second, first = np.sort(scores)[:, -2:].T
    print(f"{len(scores)} tokens, margin {(first - second).min():.4f}")
    if (first - second).min() < SMALLEST_MARGIN:
        sys.exit("Two logits nearly tie. Choose another sound.")


@torch.inference_mode()
def whisper_case(model, samples, language, steps):
    inputs = whisper_inputs(model.config, samples)
    output = model.generate(
        **inputs,
        **({"language": language} if language else {}),
        max_new_tokens=steps,
        return_dict_in_generate=True,
        output_scores=True,
    )
    ids, count = output.sequences[0].tolist(), len(output.scores)
    check_margins(torch.cat(output.scores).numpy())
    logits = model(**inputs, decoder_input_ids=output.sequences[:, :-1]).logits[0, -count:]
    return {"prompt_ids": ids[:-count], "token_ids": ids[-count:]}, logits.numpy()


@torch.inference_mode()
def moonshine_case(model, samples, stride=1):
    """Every step encodes again, because the decoder changes the encoder's output in place."""
    ids, rows = [model.config.bos_token_id], []
    for _ in range(STEPS):
        output = model(**moonshine_inputs(samples), decoder_input_ids=torch.tensor([ids]))
        rows.append(output.logits[0, -1].numpy())
        ids.append(int(rows[-1].argmax()))
    check_margins(np.array(rows))
    logits = [rounded(row[::stride][:KEPT_LOGITS]) for row in rows]
    return {"samples": len(samples), "prompt_ids": ids[:1], "token_ids": ids[1:], "logits": logits}


def whisper_cases():
    for count, language, generation in WHISPER_CASES:
        with tempfile.TemporaryDirectory() as folder:
            model = load(speech.write(folder, "whisper", generation))
            case, logits = whisper_case(model, speech.babble(count), language, STEPS)
        given = {"samples": count, "language": language, "changes": {"generation": generation}}
        yield given | case | {"logits": [rounded(row[:KEPT_LOGITS]) for row in logits]}


@torch.inference_mode()
def segments_of(model, tokenizer, samples, language=None, prompt=None, **options):
    """transformers' segments for a sound that fits the model's window."""
    if prompt:
        ids = tokenizer.encode(" " + prompt.strip(), add_special_tokens=False)
        options["prompt_ids"] = torch.tensor([model.generation_config.prev_sot_token_id, *ids])
    output = model.generate(
        **whisper_inputs(model.config, samples), language=language, return_segments=True, **options
    )
    return [
        [round(float(x["start"]), 2), round(float(x["end"]), 2), x["tokens"].tolist()]
        for x in output["segments"][0]
    ]


def timed_case(model, tokenizer, seed, language, prompt, max_tokens):
    """transformers would hear a rest in the whole sound's features, so it gets the samples."""
    piece, segments = Piece(0, speech.babble(64_000, seed)), []
    options = {"return_timestamps": True, "force_unique_generate_call": True}
    detected = int(
        model.detect_language(whisper_inputs(model.config, piece.samples).input_features)
    )
    codes = {token: code for code, token in model.generation_config.lang_to_id.items()}
    language, first = (
        language or codes[detected],
        model.generation_config.no_timestamps_token_id + 1,
    )
    while piece:
        found = segments_of(
            model, tokenizer, piece.samples, language, prompt, max_new_tokens=max_tokens, **options
        )
        at = piece.start / speech.RATE
        segments += [[round(at + start, 2), round(at + end, 2), ids] for start, end, ids in found]
        _, end, ids = found[-1]
        is_open = len(ids) > 1 and min(ids[-2:]) >= first
        piece = piece.rest(round(end * speech.RATE)) if is_open else None
    return segments


def whisper_timed_cases():
    with tempfile.TemporaryDirectory() as folder:
        model = load(speech.write_timed(folder))
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    for seed, language, prompt, max_tokens in TIMED_CASES:
        options = {"language": language, "prompt": prompt, "max_tokens": max_tokens}
        segments = timed_case(model, tokenizer, seed, **options)
        yield {"seed": seed, "options": options, "segments": segments}


def whisper_tiny_steered_cases():
    model, tokenizer = load(speech.WHISPER_TINY), AutoTokenizer.from_pretrained(speech.WHISPER_TINY)
    for sentences, prompt, timestamps in [(SENTENCES[:4], None, True), ([NAMED], NAMES, False)]:
        sound = speech.read_aloud(sentences)
        segments = segments_of(model, tokenizer, sound, None, prompt, return_timestamps=timestamps)
        options = {"prompt": prompt, "timestamps": timestamps}
        texts = [tokenizer.decode(ids, skip_special_tokens=True).strip() for *_, ids in segments]
        yield {"sentences": sentences, "options": options, "segments": segments, "texts": texts}


def moonshine_cases():
    for count, changes in MOONSHINE_CASES:
        with tempfile.TemporaryDirectory() as folder:
            model = load(speech.write(folder, "moonshine_streaming", **changes))
            yield {"changes": changes} | moonshine_case(model, speech.babble(count))


def moonshine_tiny_cases():
    with tempfile.TemporaryDirectory() as folder:
        model = load(speech.write(folder, "moonshine_streaming", **speech.MOONSHINE_TINY))
        for count in MOONSHINE_TINY_SAMPLES:
            yield moonshine_case(model, speech.babble(count), stride=32_768 // KEPT_LOGITS)


def whisper_tiny_cases():
    model, tokenizer = load(speech.WHISPER_TINY), AutoTokenizer.from_pretrained(speech.WHISPER_TINY)
    for text, voice in SPOKEN:
        case, _ = whisper_case(model, speech.speak(text, voice), None, 60)
        heard = tokenizer.decode(case["token_ids"], skip_special_tokens=True).strip()
        yield {"text": text, "voice": voice, "heard": heard} | case


def main(names):
    sources = {
        "whisper": whisper_cases(),
        "moonshine_streaming": moonshine_cases(),
        "moonshine_tiny": moonshine_tiny_cases(),
        "whisper_timed": whisper_timed_cases(),
        "whisper_tiny": whisper_tiny_cases(),
        "whisper_tiny_steered": whisper_tiny_steered_cases(),
    }
    for name in names or sources:
        print(name)
        lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in sources[name]]
        (REFERENCE_FOLDER / f"speech_{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(sys.argv[1:])
