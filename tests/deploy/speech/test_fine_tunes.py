"""Whisper checkpoints that are not like OpenAI's."""

import numpy as np
import soundfile
import tokenizers
from safetensors.numpy import load_file, save_file

from skdeploy.deploy import build, connect, transcribe
from tests.boards.runtime.test_run_audio import skd
from tests.support import speech_checkpoints as speech

FIRST_ADDED, VOCABULARY = 290 + 1501, 2000  # The timestamps come before the added words.


def test_uniform_biases_and_norms_build_and_added_words_are_text(tmp_path):
    """Both share one build, since builds are slow."""
    generation = {"suppress_tokens": [*range(FIRST_ADDED)]}
    folder = speech.write(tmp_path / "model", "whisper", generation, vocab_size=VOCABULARY)
    tensors = load_file(folder / "model.safetensors")
    for key, values in tensors.items():
        if values.ndim == 1:  # as in a newly initialised model
            tensors[key] = np.full_like(values, key.endswith("weight"))
    save_file(tensors, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"word{x}." for x in range(tokenizer.get_vocab_size(), VOCABULARY)])
    tokenizer.save(str(folder / "tokenizer.json"))
    soundfile.write(path := tmp_path / "sound.wav", speech.babble(speech.RATE), speech.RATE)

    bundle = build(folder, output=tmp_path / "bundle")
    with connect(bundle) as deployment:  # This compares it with NumPy.
        heard = transcribe(deployment, path, max_tokens=4)
    assert heard.text == "".join(f"word{x}." for x in heard.token_ids) != ""
    assert skd(bundle, "--audio", path, "--max-tokens=4").stdout.decode() == f"{heard.text}\n"
