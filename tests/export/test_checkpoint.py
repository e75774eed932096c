"""Checkpoints as people save them give the same model, or a message that names the cause."""

import json
import os

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.tokenizer import Tokenizer
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.graph import parameters_of, trace
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.shapes import TensorType
from tests.support import checkpoints
from tests.support.tiny_tokenizers import CHAT_TEMPLATE, END_OF_TURN, EOS

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write(tmp_path / "modèle v2 [final]", "qwen3")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)}
    for name in set(names.values()):
        save_file({key: tensors[key] for key in tensors if names[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def assert_unchanged(folder, family="qwen3"):
    model, case = load_model(Checkpoint.open(folder)), checkpoints.reference(family)[1]
    logits = reference_logits(model, case.prompt_ids)[-1]
    np.testing.assert_allclose(logits[: len(case.logits)], case.logits, atol=1e-4)
    return model


def assert_refused(model, message):
    with pytest.raises(SkdeployError, match=message):
        load_model(Checkpoint.open(model))


def test_shards(folder):
    shard(folder)
    assert_unchanged(folder)


def test_a_table_larger_than_one_read(folder):
    table = np.random.default_rng(0).standard_normal((70_001, 64)).astype(np.float16)
    edit_tensors(folder, lambda tensors: tensors | {"table": table})
    read = Checkpoint.open(folder).parameter("table", table.shape).parameter.read()
    np.testing.assert_array_equal(read, table)


@pytest.mark.parametrize(
    "prefix",
    ["", "_orig_mod.model.", "module.model.", "base_model.model.model.", "model.language_model."],
)
def test_prefixed_names(folder, prefix):
    edit_tensors(folder, lambda t: {prefix + key.removeprefix("model."): t[key] for key in t})
    assert_unchanged(folder)


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
@pytest.mark.parametrize("flag", [True, None])
def test_a_tied_table_is_one_weight_however_it_was_stored(folder, stored, flag):
    edit_tensors(folder, lambda t: dict.fromkeys(stored, t.pop(EMBEDDING)) | t)
    edit_json(folder / "config.json", tie_word_embeddings=flag)
    model = assert_unchanged(folder)
    assert model.lm_head.parameter is model.embed_tokens.parameter


def test_a_head_that_was_trained_apart_is_used_despite_the_flag(tmp_path):
    edit_json(checkpoints.write(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_unchanged(tmp_path, "llama")


def test_an_extended_vocabulary(folder):
    edit_tensors(folder, lambda t: t | {EMBEDDING: np.pad(t[EMBEDDING], ((0, 3), (0, 0)))})
    assert assert_unchanged(folder).vocab_size == 279


def test_tensors_that_do_not_affect_the_text_are_ignored(folder):
    extra = ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]
    edit_tensors(folder, lambda t: t | dict.fromkeys(extra, np.ones(4, np.float32)))
    assert_unchanged(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*config.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_unchanged(folder)
    assert Checkpoint.open(folder).stop_ids == (2, 4)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "rope_theta": 100_000},
        {"rope_parameters": {"rope_theta": 1e5}, "rope_scaling": {}},
        {"rope_parameters": None, "rope_theta": 1e5, "rope_scaling": {"type": "default"}},
        {"rms_norm_eps": None, "hidden_act": None, "num_key_value_heads": None},
        {"sliding_window": 4, "max_window_layers": 0, "use_sliding_window": False},
        {"quantization_config": None, "unsloth_version": "2025.1", "pretraining_tp": 2},
    ],
)
def test_other_spellings_of_the_same_settings(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert_unchanged(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type = 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types.0 = 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"hidden_size": -1}, "hidden_size = -1"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map.*its own code"),
        ({"model_type": "mamba"}, "'mamba'.*llama"),
        ({"model_type": None}, "no model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised.*--weights"),
        ({"num_hidden_layers": 10**9}, r"lacks the tensor model\.layers\.2\."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 128}, r"gate_proj.*\[130, 56\].*\[128, 56\]"),
        ({"vocab_size": 300}, r"embed_tokens.*\[276, 56\].*\[300, 56\]"),
    ],
)
def test_settings_are_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("key", "dtype", "message"),
    [
        (DOWN, np.int8, "down_proj.*I8.*already quantised"),
        (DOWN.replace("weight", "bias"), np.float32, r"down_proj\.bias.*no use for it"),
        (DOWN.replace("weight", "lora_A.weight"), np.float32, "unmerged LoRA.*merge_and_unload"),
        (f"module.{DOWN}", np.float32, "name the same weight"),
    ],
)
def test_tensors_are_refused_by_name(folder, key, dtype, message):
    edit_tensors(folder, lambda t: t | {key: t[DOWN].astype(dtype)})
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.safetensors", lambda data: b"GGUF" + data, "GGUF"),
        ("model.safetensors", lambda data: b"PK\x03\x04" + data, "pickle"),
        ("config.json", lambda data: data.replace(b"\n}", b",\n}"), r"not valid JSON.*line \d+"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: LFS_POINTER, "git lfs pull"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(folder, f"{name}.*{message}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pickle.*save_pretrained"),
        ("model-Q4_0.gguf", "GGUF.*original"),
        ("run/adapter_config.json", "Did you mean .*run"),
        ("training_args.bin", "neither model.safetensors"),
        ("checkpoint-500/config.json", "Did you mean .*checkpoint-500"),
    ],
)
def test_folders_that_hold_something_else(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert_refused(tmp_path, message)


def test_paths_that_are_not_folders(folder):
    assert_refused(folder / "model.safetensors", "Name the model's folder")
    assert_refused(str(folder / "missing"), "There is no folder")
    assert_refused("runs/first/final", "no folder runs/first/final.*not a Hugging Face id")


def test_a_missing_shard(folder):
    shard(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert_refused(folder, "model-00002-of-00002.safetensors: No such file")


def test_stop_tokens_come_from_every_file(folder):
    edit_json(folder / "config.json", eos_token_id=[7, -1])
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<pad>"}}')
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added.append({"id": 50, "content": "<start_function_response>"})
    edit_json(folder / "tokenizer.json", added_tokens=added)
    assert Checkpoint.open(folder).stop_ids == (0, 4, 7, 8, 9, 50)
    edit_json(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": 6})
    assert Checkpoint.open(folder).stop_ids == (0, 4, 6, 8, 9, 50)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_the_template_is_found_and_the_end_of_its_turns_stops_a_reply(folder, name, tmp_path):
    expected = Prompter(folder).ids("Hi")
    edit_json(folder / "tokenizer_config.json", eos_token="<eos>")
    (folder / "chat_template.jinja").unlink()
    assert Checkpoint.open(folder).stop_ids == (EOS,)
    as_json = json.dumps({"chat_template": CHAT_TEMPLATE})
    (folder / name).write_text(as_json if name.endswith("json") else CHAT_TEMPLATE)
    Checkpoint.open(folder).copy_text_files(tmp_path)
    assert Checkpoint.open(folder).stop_ids == (EOS, END_OF_TURN)
    assert Prompter(tmp_path).ids("Hi") == expected


def test_a_fingerprint_can_leave_out_what_older_builds_did_not_read(folder):
    before = Checkpoint.open(folder).fingerprint()
    (folder / "chat_template.json").write_text("{}")
    checkpoint = Checkpoint.open(folder)
    assert (
        checkpoint.fingerprint(without="chat_template.json") == before != checkpoint.fingerprint()
    )


def test_two_checkpoints_never_share_a_weight(folder, tmp_path):
    def graph_of(path):
        model = load_model(Checkpoint.open(path))
        return trace(model.logits, TensorType([1, checkpoints.CONFIGS["qwen3"]["hidden_size"]]))

    assert parameters_of([graph_of(folder), graph_of(folder)])
    with pytest.raises(SkdeployError, match="Two different weights are named"):
        parameters_of([graph_of(folder), graph_of(checkpoints.write(tmp_path / "other", "qwen3"))])


@pytest.mark.parametrize("in_settings", [True, False])
def test_a_stop_token_that_tokenizer_json_lacks(folder, in_settings):
    late = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    declared = {late: {"content": "<done>", "special": True}} if in_settings else None
    edit_json(folder / "tokenizer_config.json", eos_token="<done>", added_tokens_decoder=declared)
    (folder / "added_tokens.json").write_text(json.dumps({} if in_settings else {"<done>": late}))
    [made] = Tokenizer(folder).encode("<done>", add_special_tokens=False)
    assert made in Checkpoint.open(folder).stop_ids


def test_copied_text_files_are_smaller_and_give_the_same_ids(tmp_path):
    checkpoint = Checkpoint.open(checkpoints.SMOLLM2)
    checkpoint.copy_text_files(tmp_path)
    original, copy = (folder / "tokenizer.json" for folder in (checkpoint.folder, tmp_path))
    assert copy.stat().st_size < 0.7 * original.stat().st_size
    assert json.loads(copy.read_bytes()) == json.loads(original.read_bytes())
    case = checkpoints.reference("smollm2")[2]
    assert Prompter(tmp_path).ids(case.prompt) == case.prompt_ids


def test_a_template_that_is_a_git_lfs_pointer_is_not_copied(folder, tmp_path):
    (folder / "chat_template.jinja").write_bytes(LFS_POINTER)
    with pytest.raises(SkdeployError, match="git lfs pull"):
        Checkpoint.open(folder).copy_text_files(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_the_fingerprint_follows_contents_and_not_times(folder, name):
    before, data = Checkpoint.open(folder).fingerprint(), (folder / name).read_bytes()
    os.utime(folder / name, (0, 0))
    assert Checkpoint.open(folder).fingerprint() == before
    (folder / name).write_bytes(data[:-2] + b" " + data[-1:])
    os.utime(folder / name, (0, 0))
    assert Checkpoint.open(folder).fingerprint() != before
