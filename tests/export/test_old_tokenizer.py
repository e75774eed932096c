"""vocab.json and merges.txt in place of tokenizer.json. test_prompt.py has transformers' ids."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.text.tokenizer import Tokenizer
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.checkpoint.text_files import TextFiles
from skdeploy.export.errors import SkdeployError
from tests.support import speech_checkpoints, text_cases
from tests.support.hub import local_hub


def test_whispers_older_files_give_what_its_tokenizer_json_does(tmp_path):
    names = ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
    for name in [*names, "config.json"]:
        shutil.copyfile(hf_hub_download(speech_checkpoints.WHISPER_TINY, name), tmp_path / name)
    TextFiles.of(tmp_path, tmp_path).copy(tmp_path)
    ours, saved = map(
        Tokenizer, (tmp_path, Checkpoint.open(speech_checkpoints.WHISPER_TINY).folder)
    )
    assert ours.decode(range(51_865)) == saved.decode(range(51_865))
    for text in [*text_cases.TEXTS, "<|de|><|0.00|> Guten Morgen"]:
        assert ours.encode(text) == saved.encode(text, add_special_tokens=False)


def test_they_are_fetched_only_if_needed(tmp_path, monkeypatch):
    folder = speech_checkpoints.write(tmp_path / "model", "whisper")
    backend = Tokenizer(folder)._backend
    backend.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "WhisperTokenizer"}')
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("a/new", folder)
        (folder / "tokenizer.json").unlink()
        hub.publish("a/old", folder)
        expected = Checkpoint.open("a/new").tokenizer()["model"]
        assert "vocab.json" not in hub.downloads
        assert Checkpoint.open("a/old").tokenizer()["model"] == expected


def test_a_damaged_or_missing_one_is_named(tmp_path):
    folder = speech_checkpoints.write(tmp_path / "model", "whisper")
    Tokenizer(folder)._backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SkdeployError, match=r"model has no tokenizer\.json"):
        build(folder, output=tmp_path / "bundle")  # Its class does not say how to split text.
    (folder / "tokenizer_config.json").unlink()
    (folder / "merges.txt").write_text("no such\n")
    with pytest.raises(SkdeployError, match=r"vocab\.json and merges\.txt do not make a tokenizer"):
        build(folder, output=tmp_path / "bundle")
