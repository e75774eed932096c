"""Revisions, subfolders and early refusals, with the Hub's own client and a hub on loopback."""

import json
import threading

import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.checks.verification import verify
from skdeploy.deploy.device.session import run_request
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.text.prompt import Prompter
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.entries import export_model
from skdeploy.export.errors import SkdeployError
from skdeploy.export.models import FAMILIES
from tests.export.test_checkpoint import assert_unchanged, edit_json, shard
from tests.support import adapters, checkpoints, speech_checkpoints
from tests.support.command import skdeploy
from tests.support.hub import local_hub
from tests.support.tiny_tokenizers import CHAT_TEMPLATE, SPECIAL_TOKENS

BAD = {"hidden_size": -1}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.mark.parametrize(
    ("repo", "message"),
    [("owner/gated", "Accept its terms at"), ("owner/misspelt", "Check the spelling")],
)
def test_models_that_the_hub_refuses(hub, repo, message):
    with pytest.raises(SkdeployError, match=f"{message}.*HF_TOKEN"):
        Checkpoint.open(repo)


def test_a_download_leaves_no_monitoring_thread(hub):
    hub.publish("owner/model", checkpoints.tiny())
    before = set(threading.enumerate())
    Checkpoint.open("owner/model")
    assert not [x for x in set(threading.enumerate()) - before if "tqdm" in type(x).__module__]


def test_a_revision_is_a_branch_or_a_commit(hub):
    first = hub.publish("owner/model", checkpoints.tiny("qwen3"))
    main = hub.publish("owner/model", checkpoints.tiny("llama"))
    pull = hub.publish("owner/model", checkpoints.tiny("qwen2"), "refs/pr/1")
    expected = {None: (main, "llama"), first: (first, "qwen3"), "refs/pr/1": (pull, "qwen2")}
    for revision, found in expected.items():
        checkpoint = Checkpoint.open("owner/model", revision=revision)
        assert (checkpoint.source.commit, checkpoint.model_type) == found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "v9"}, "has no revision 'v9'"),
        ({"revision": 9}, "A revision is a branch"),
        ({"subfolder": "final"}, "no checkpoint in the subfolder final"),
        ({"subfolder": "../other"}, "a path inside the model"),
        ({"subfolder": "/etc"}, "a path inside the model"),
    ],
)
def test_what_a_repository_lacks_is_named(hub, options, message):
    hub.publish("owner/model", checkpoints.tiny())
    with pytest.raises(SkdeployError, match=message):
        Checkpoint.open("owner/model", **options)


def test_a_repository_of_other_files_is_named_with_what_to_do(hub, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    for name in ("model.gguf", "README.md"):
        (repo / name).write_text("GGUF")
        hub.publish("owner/model", repo)
        with pytest.raises(SkdeployError, match=r"^owner/model has no checkpoint.*subfolder.*GGUF"):
            Checkpoint.open("owner/model")


def test_a_folder_has_no_revisions():
    with pytest.raises(SkdeployError, match="only a model on the Hub has revisions"):
        Checkpoint.open(checkpoints.tiny(), revision="v1")


def test_a_subfolder_brings_its_own_weights_and_the_repositorys_tokenizer(hub, tmp_path):
    root = checkpoints.write(tmp_path / "repo", "qwen2")
    (root / "LICENSE").write_text("Free to use.")
    shard(inner := checkpoints.write(root / "runs/step [5]", "qwen3"))
    for path in [*inner.glob("tokenizer*"), inner / "chat_template.jinja"]:
        path.unlink()
    hub.publish("owner/model", root)
    for model in ("owner/model", root):
        checkpoint = Checkpoint.open(model, subfolder="./runs/step [5]/")
        assert_unchanged(checkpoint.folder)
        checkpoint.copy_text_files(tmp_path)
        assert Prompter(tmp_path).ids("Hi") == Prompter(root).ids("Hi")
        assert b"Free to use." in checkpoint.licence
    assert [name.partition("/model-")[0] for name in hub.weights_downloaded] == [
        "runs/step [5]"
    ] * 2


def test_the_weights_are_those_of_the_commit_whose_settings_were_checked(hub):
    hub.publish("owner/model", checkpoints.tiny("qwen3"))
    moved = Checkpoint.open(
        "owner/model", load=lambda _: hub.publish("owner/model", checkpoints.tiny())
    )
    assert_unchanged(moved.folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not a supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        *(
            ({"model_type": family, "text_config": BAD} | BAD, "hidden_size = -1")
            for family in FAMILIES
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(
    hub, tmp_path, changes, message
):
    edit_json(checkpoints.write(tmp_path / "model") / "config.json", **changes)
    hub.publish("owner/model", tmp_path / "model")
    with pytest.raises(SkdeployError, match=message):
        build("owner/model", output=tmp_path / "bundle")
    assert "config.json" in hub.downloads and not hub.weights_downloaded


def test_so_are_adapters_speech_models_and_exports(hub, tmp_path):
    edit_json(checkpoints.write(tmp_path / "1") / "config.json", model_type="mamba")
    hub.publish("a/mamba", tmp_path / "1")
    hub.publish("a/lora", adapters.write(tmp_path / "2", base_model_name_or_path="a/mamba"))
    hub.publish("a/ia3", adapters.write(tmp_path / "3", peft_type="IA3"))
    hub.publish("a/whisper", speech_checkpoints.write(tmp_path / "4", "whisper", {"min_length": 5}))
    for name, message in {"lora": "'mamba'", "ia3": "'IA3'", "whisper": "min_length"}.items():
        with pytest.raises(SkdeployError, match=message):
            export_model(f"a/{name}", tmp_path / "model.mlir")
    assert not hub.weights_downloaded


def test_an_adapters_base_is_fetched_by_whatever_name_training_left(hub, tmp_path):
    first = hub.publish("unsloth/base", checkpoints.tiny("qwen3"), "v1")
    main = hub.publish("unsloth/base", checkpoints.tiny("qwen3"))
    for name, revision, commit in [
        ("unsloth/base", "v1", first),
        ("unsloth/base-unsloth-bnb-4bit", "v0", main),
        ("unsloth/base", "unsloth", main),
        (f"/home/ann/.cache/huggingface/hub/models--unsloth--base/snapshots/{first}/", None, first),
        (f"C:\\hub\\models--unsloth--base\\snapshots\\{first}", None, first),
    ]:
        folder = adapters.write(tmp_path / "lora", base_model_name_or_path=name, revision=revision)
        base = Checkpoint.open(folder).base
        assert (base.name, base.commit) == ("unsloth/base", commit)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_merged_model_beside_an_adapter_is_left_on_the_hub(hub, tmp_path, is_sharded):
    repo = checkpoints.write(tmp_path / "repo", "qwen3")
    if is_sharded:
        shard(repo)
    hub.publish("a/base", checkpoints.tiny("qwen3"))
    hub.publish("a/lora", adapters.write(repo, base_model_name_or_path="a/base"))
    for _ in ("fetched", "cached"):
        assert Checkpoint.open("a/lora").base.name == "a/base"
    assert hub.weights_downloaded == ["adapter_model.safetensors", "model.safetensors"]

    hub.publish("a/lora", adapters.write(repo, base_model_name_or_path="a/lora"))
    with pytest.raises(SkdeployError, match="both an adapter and a whole model"):
        Checkpoint.open("a/lora")


def test_an_output_folder_that_is_named_after_the_base_is_not_the_base(hub, tmp_path, monkeypatch):
    hub.publish("a/base", checkpoints.tiny("qwen3"))
    final = adapters.write(tmp_path / "out/a/base", base_model_name_or_path="a/base")
    merged = checkpoints.write(tmp_path / "merged/a/base", "qwen3")
    for folder in (final, adapters.write(merged / "step-5", base_model_name_or_path="a/base")):
        assert Checkpoint.open(folder).base.name == "a/base"
    monkeypatch.chdir(tmp_path / "merged")
    assert Checkpoint.open("a/base/step-5").base.folder == merged


def test_a_built_adapter_gives_pefts_tokens_and_verifies_after_both_branches_move(hub, tmp_path):
    case, repo = adapters.reference()["grown_embedding"], tmp_path / "repo"
    adapters.write(repo / "final", case["name"], base_model_name_or_path="/scratch/base")
    (repo / "final/chat_template.jinja").write_text(CHAT_TEMPLATE.replace("<|im_end|>", "<pad>"))
    commits = hub.publish("a/lora", repo, "v1"), hub.publish("a/base", checkpoints.tiny("qwen3"))
    steps, where = [], {"revision": "v1", "subfolder": "final", "base": "a/base"}
    bundle = build(
        "a/lora", **where, weights="f32", output=tmp_path / "b", progress=lambda *x: steps.append(x)
    )
    manifest = json.loads((bundle.folder / "manifest.json").read_bytes())
    assert manifest.items() >= (where | {"commit": commits[0], "base_commit": commits[1]}).items()
    assert SPECIAL_TOKENS.index("<pad>") in manifest["stop_ids"]
    assert ("note: a/lora is merged into a/base.", 0, 0) in steps

    adapters.write(repo / "final", "plain")
    hub.publish("a/lora", repo, "v1")
    hub.publish("a/base", checkpoints.tiny("llama"))
    with connect(bundle, "local") as deployment:
        request = Request(case["prompt_ids"], len(case["token_ids"]), ignore_stops=True)
        assert list(run_request(deployment, request)) == case["token_ids"]
        assert verify(deployment, ["Hi"], steps=4).passed
        with pytest.raises(SkdeployError, match=r"not the checkpoint.*--base"):
            verify(deployment, model=repo / "final", base=checkpoints.tiny("qwen3"))


def test_the_export_command_takes_a_subfolder_a_base_and_a_revision(tmp_path):
    adapters.write(tmp_path / "run/final", base_model_name_or_path="/scratch/base")
    command = "export", tmp_path / "run", "--weights", "f32", "-o", tmp_path / "model.mlir"
    result = skdeploy(*command, "--subfolder", "final", "--base", checkpoints.tiny("qwen3"))
    assert f"final is merged into {checkpoints.tiny('qwen3')}" in result.stderr
    assert "@with_past" in (tmp_path / "model.mlir").read_text()
    assert "has revisions" in skdeploy(*command, "--revision", "v1", status=1).stderr
