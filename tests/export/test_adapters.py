"""An adapter gives what PEFT computes with it, or a message that names the cause."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer as Backend

from skdeploy.deploy.text.prompt import Prompter
from skdeploy.export.checkpoint import Checkpoint, tensors
from skdeploy.export.errors import SkdeployError
from skdeploy.export.evaluation import evaluate
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.speech import forward_graph, load_speech_model
from tests.support import adapters, checkpoints, speech_checkpoints
from tests.support.tiny_tokenizers import write_tokenizer

CASES = adapters.reference()
TINY = [name for name, case in CASES.items() if case["family"] in checkpoints.FAMILIES]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_as_peft(folder, name="plain", **options):
    case, model = CASES[name], load_model(Checkpoint.open(folder, **options))
    prompt, tokens = case["prompt_ids"], case["token_ids"]
    logits = reference_logits(model, prompt + tokens[:-1], start=len(prompt) - 1)
    assert logits.argmax(-1).tolist() == tokens
    if "logits" in case:
        assert model.vocab_size == case["rows"]
        np.testing.assert_allclose([*logits[0, :12], *logits[0, -4:]], case["logits"], atol=2e-4)
    return model


def assert_refused(folder, message, **options):
    with pytest.raises(SkdeployError, match=message):
        load_model(Checkpoint.open(folder, **options))


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


def renamed(old, new):
    return lambda stored: {key.replace(old, new): values for key, values in stored.items()}


def without(part):
    return lambda stored: {key: values for key, values in stored.items() if part not in key}


@pytest.mark.parametrize("name", TINY)
def test_tokens_and_logits_are_those_of_peft(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_WEIGHTS_PER_READ", 56 * 139)  # Added rows straddle two reads.
    model = assert_as_peft(adapters.write(tmp_path, name), name)
    stays_tied = "plain dora biases saved_norms tied_tables saved_tied grown shrunk tokens"
    is_tied = name in [*stays_tied.split(), "grown_tokens", "only_tokens"]
    assert (model.lm_head.parameter is model.embed_tokens.parameter) == is_tied


def test_an_adapter_of_the_real_smollm2(tmp_path):
    assert_as_peft(adapters.write(tmp_path, "smollm2"), "smollm2")


@pytest.mark.parametrize("name", ["whisper", "whisper_dora"])
def test_an_adapter_of_whisper(name, tmp_path):
    case, folder = CASES[name], adapters.write(tmp_path, name)
    graph = forward_graph(load_speech_model(Checkpoint.open(folder)), case["prompt_ids"])
    (logits,) = evaluate(graph, speech_checkpoints.babble(8000))
    np.testing.assert_allclose(logits[-1, :32], case["logits"], atol=1e-3)


def test_an_adapters_own_language_and_added_words_reach_whisper(tmp_path):
    folder = adapters.write(tmp_path, "whisper_dora")
    settings = speech_checkpoints.WHISPER_GENERATION | {"language": "de"}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    table = {"base_model.model.model.decoder.embed_tokens.weight": np.ones((293, 48), np.float32)}
    edit_tensors(folder, lambda stored: stored | table)
    model = load_speech_model(Checkpoint.open(folder))
    assert (model.vocab_size, model.usage.prompt[1]) == (293, settings["lang_to_id"]["<|de|>"])


@pytest.mark.parametrize(
    "change",
    [
        renamed(".weight", ".default.weight"),
        renamed("base_model.model.", ""),
        renamed("model.layers", "model.language_model.layers"),
        renamed(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda x: x | {"base_model.model.vision_tower.fc1.lora_A.weight": np.ones((4, 4))},
    ],
)
def test_other_spellings_of_the_tensors(change, tmp_path):
    edit_tensors(adapters.write(tmp_path), change)
    assert_as_peft(tmp_path)


def test_a_merged_matrix_is_the_sum_in_any_type_and_any_columns(tmp_path):
    folder, key = adapters.write(tmp_path), "model.layers.0.self_attn.q_proj.weight"
    edit_tensors(
        folder, lambda stored: {k: v.astype(ml_dtypes.bfloat16) for k, v in stored.items()}
    )
    stored = load_file(folder / "adapter_model.safetensors")
    a, b = (stored[f"{QUERY}.lora_{x}.weight"].astype(np.float64) for x in "AB")
    base = load_file(checkpoints.tiny("qwen3") / "model.safetensors")[key]
    for path, expected in {folder: base + 1.5 * b @ a, checkpoints.tiny("qwen3"): base}.items():
        part = Checkpoint.open(path).columns(key, base.shape, 5, 21).parameter.read()
        np.testing.assert_allclose(part, expected[:, 5:21], atol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {"revision": "unsloth", "auto_mapping": {"unsloth_fixed": True}, "loftq_config": {}},
        {"init_lora_weights": "gaussian", "a_later_option": None, "use_something": False},
        {"loftq_config": {"loftq_bits": 4}, "r": "4", "task_type": None},
        {"rank_pattern": None, "alpha_pattern": {"_proj": 99}, "lora_alpha": 6.0},
    ],
)
def test_settings_that_change_nothing(changes, tmp_path):
    assert_as_peft(adapters.write(tmp_path, **changes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(encoding, tmp_path):
    path = adapters.write(tmp_path, "patterns") / "adapter_config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_as_peft(tmp_path, "patterns")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"peft_type": x}, f"peft_type '{x}'") for x in ("IA3", "ADALORA", "PROMPT_TUNING")),
        *(({"init_lora_weights": x}, f"'{x}'") for x in ("pissa_niter_4", "olora", "loftq")),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS.*does not generate text"),
        ({"lora_parameters": {"rank": 8}, "peft_type": None}, "mlx_lm.fuse"),
        ({"peft_type": None}, "has no peft_type"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"use_qalora": True}, "use_qalora"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"r": 8}, r"shape \[4, \d+\], but r and rank_pattern give it the rank 8"),
        ({"r": 0}, "r = 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha = nan"),
        ({"alpha_pattern": {"*.q_proj": 2}}, "not a regular expression"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model.*--base"),
        ({"base_model_name_or_path": "/content/drive/base"}, "(?s)/content/drive/base.*--base"),
        ({"base_model_name_or_path": "~nobody-here/base"}, "(?s)nobody-here.*--base"),
        ({"base_model_name_or_path": "D:\\models\\base"}, "(?s)models.*--base"),
    ],
)
def test_settings_are_refused_by_name(changes, message, tmp_path):
    assert_refused(adapters.write(tmp_path, **changes), message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("plain", without(""), "no weights.*several GPUs"),
        ("plain", lambda x: x | {f"{QUERY}.lora_A.weight": np.ones(0, "f")}, "is empty"),
        ("plain", without(f"{QUERY}.lora_B"), r"q_proj\.lora_A.*not part of a whole LoRA"),
        ("plain", lambda x: x | {f"{QUERY}.lora_E": np.ones(4, "f")}, "lora_E"),
        ("plain", lambda x: x | {f"{QUERY}.lora_B.bias": np.ones(64, "f")}, "lora_bias.*no bias"),
        ("plain", renamed("layers.1", "layers.7"), r"base has no layers\.7.*--base"),
        ("saved_head", renamed("lm_head", "score"), r"base has no score\.weight"),
        ("grown_embedding", without("base_layer"), "save_embedding_layers=True"),
        ("grown_saved_embedding", lambda x: without("lm_head")(without("orig")(x)), "from id 276"),
    ],
)
def test_tensors_are_refused_by_name(name, change, message, tmp_path):
    edit_tensors(adapters.write(tmp_path, name), change)
    assert_refused(tmp_path, message)


def test_added_rows_that_were_neither_trained_nor_saved_are_refused(tmp_path):
    adapters.write(tmp_path, "only_tokens", trainable_token_indices=[276, 277, 290])
    assert_refused(tmp_path, "lacks some of their rows")


def test_a_pickled_adapter_is_not_read(tmp_path):
    (adapters.write(tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    assert_refused(tmp_path, "adapter_model.bin is a PyTorch pickle")


def test_a_base_is_found_from_where_the_training_ran_or_is_named(tmp_path):
    folder = adapters.write(tmp_path / "out/checkpoint-9", base_model_name_or_path="./models/base")
    assert_refused(folder, "(?s)no folder ./models/base.*--base")
    assert_as_peft(folder, base=checkpoints.tiny("qwen3"))
    assert_refused(folder, "Check that this is the base", base=checkpoints.tiny("llama"))
    assert_refused(folder, "is an adapter too", base=adapters.write(tmp_path / "first"))
    assert_refused(checkpoints.tiny(), "not an adapter", base=checkpoints.tiny())
    checkpoints.write(tmp_path / "models/base", "qwen3")
    assert_as_peft(folder)
    checkpoints.write(tmp_path / "models/base", "qwen3", quantization_config={"bits": 4})
    assert_refused(folder, "already quantised.*--base")


def test_a_folder_with_both_an_adapter_and_a_model_is_not_guessed_at(tmp_path):
    adapters.write(checkpoints.write(tmp_path, "qwen3"))
    assert_refused(tmp_path, "both an adapter and a whole model")
    assert_as_peft(tmp_path, base=tmp_path)


def test_the_adapters_own_config_is_not_the_models(tmp_path):
    (adapters.write(tmp_path) / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    assert_as_peft(tmp_path)


def prompter_of(folder, tmp_path):
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    copy.mkdir()
    Checkpoint.open(folder).copy_text_files(copy)
    return Prompter(copy)


@pytest.mark.parametrize("name", ["plain", "tokens"], ids=["template file", "in settings"])
def test_the_adapters_tokenizer_and_template_replace_its_bases(name, tmp_path):
    folder = adapters.write(tmp_path / "adapter", name)
    expected = Prompter(checkpoints.tiny(CASES[name]["family"])).ids("Hi")
    assert prompter_of(folder, tmp_path).ids("Hi") == expected

    write_tokenizer(folder, byte_level=name == "plain")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<done>"])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<done>", "bos_token": None if name == "plain" else "<bos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert prompter_of(folder, tmp_path).ids("Hi") == expected
    assert backend.token_to_id("<done>") in Checkpoint.open(folder).stop_ids

    settings["chat_template"] = "{{ eos_token }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert prompter_of(folder, tmp_path).ids("Hi") == [backend.token_to_id("<done>")]


def test_the_fingerprint_follows_the_adapter_and_its_base(tmp_path):
    base, folder = checkpoints.write(tmp_path / "base", "qwen3"), tmp_path / "adapter"
    seen = set()
    for change in (
        lambda: adapters.write(folder),
        lambda: adapters.write(folder, lora_alpha=7),
        lambda: edit_tensors(folder, without("down_proj")),
        lambda: save_file(
            load_file(base / "model.safetensors") | {"x": np.ones(1)}, base / "model.safetensors"
        ),
    ):
        change()
        seen.add(Checkpoint.open(folder, base=base).fingerprint())
    assert len(seen) == 4
