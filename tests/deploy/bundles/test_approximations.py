"""The two-stage head and the 8-bit cache: a build measures each, and keeps it only if it holds."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import Request
from skdeploy.deploy import Bundle, SelfTestError, build, connect, verify
from skdeploy.deploy.bundles import planning
from skdeploy.deploy.bundles.bundle import SHORTLIST
from skdeploy.deploy.bundles.staging import Recipe
from skdeploy.deploy.device import selftest
from skdeploy.deploy.device.session import Session, run_request, tokens_and_logits
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.models import load_model
from skdeploy.export.progress import silent
from skdeploy.export.quantize import shortlist
from tests.support import checkpoints
from tests.support.mali import logged, mali
from tests.support.needs import need

SIZES = {"vocab_size": 16_003, "hidden_size": 160, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("source"), "qwen3", **SIZES)


def plan_for(source, weights="q8", profile="host", **options):
    checkpoint, recipe = Checkpoint.open(source), Recipe(load_profile(profile), weights, **options)
    return planning.plan_language_model(load_model(checkpoint), checkpoint, recipe, silent)


@pytest.fixture(scope="module")
def bundle(source, tmp_path_factory):
    return build(source, output=tmp_path_factory.mktemp("built") / "bundle")


def assert_both_heads_agree(deployment, count):
    prompt = list(range(40, 60)) * 2
    with Session(deployment) as session:
        exact, logits = tokens_and_logits(
            session.run(Request(prompt, count, ignore_stops=True, logit_rows=count))
        )
    assert exact == logits.argmax(1).tolist()
    assert list(run_request(deployment, Request(prompt, count, ignore_stops=True))) == exact


def test_a_token_reads_less_and_is_the_exact_heads(bundle):
    manifest = bundle.manifest
    assert manifest.details[SHORTLIST]["groups"] >= 4 * manifest.details[SHORTLIST]["worst_rank"]
    assert manifest.bytes_per_token < 0.6 * manifest.weight_bytes
    with connect(bundle) as deployment:
        assert_both_heads_agree(deployment, 100)
        assert verify(deployment, steps=8).overall.head_misses == 0


def test_on_a_gpu_a_token_is_still_one_submission(source, tmp_path, monkeypatch):
    need("lavapipe")
    built, log = build(source, "valhall4", output=tmp_path / "bundle"), tmp_path / "log"
    assert SHORTLIST in built.manifest.details
    for name, value in mali(LOG=log).items():
        monkeypatch.setenv(name, value)
    with (
        connect(built, "emulator") as deployment,
        Session(deployment, speculation=False) as session,
    ):
        assert_both_heads_agree(deployment, 8)
        before = len(logged(log, "QueueSubmit"))
        list(session.run(Request([1], 21, ignore_stops=True)))
        assert 20 < len(logged(log, "QueueSubmit")) - before < 25


def test_a_head_that_misses_fails_the_self_test_and_verify(bundle, tmp_path, monkeypatch):
    def wrong(*arguments, **options):
        return (token // 2 for token in run_request(*arguments, **options))

    monkeypatch.setattr(selftest, "run_request", wrong)
    with connect(
        Bundle.open(shutil.copytree(bundle.folder, tmp_path / "b")), check=False
    ) as deployment:
        with pytest.raises(SelfTestError, match="two-stage head"):
            selftest.self_test(deployment)
        assert "--exact-head" in verify(deployment, steps=4).failures[0]


def test_the_shortlist_grows_with_its_misses_and_then_goes(source, monkeypatch):
    for worst, groups in [(60, 244), (300, None)]:
        monkeypatch.setattr(shortlist, "ranks", lambda *_, worst=worst: np.array([0, worst]))
        assert getattr(plan_for(source).shortlist, "groups", None) == groups


def test_what_is_not_asked_for_or_has_no_room_is_left_out(source):
    assert plan_for(source, exact_head=True).shortlist is None
    assert plan_for(source, "f16").shortlist is None
    assert plan_for(source, kernels=False).shortlist is None
    roomy = plan_for(source, "q4")
    wider = {name for name, format in roomy.formats.items() if format == "q6"}
    assert wider == {"model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight"}
    small = load_profile("rpi2").model_copy(update={"memory_mb": 2})
    assert not plan_for(source, "q4", small).formats


def test_keys_with_a_huge_channel_keep_16_bits(source, tmp_path):
    assert plan_for(source, "q6", exact_head=True).has_narrow_cache
    spoilt = shutil.copytree(source, tmp_path / "spoilt")
    tensors = load_file(spoilt / "model.safetensors")
    # The slowest pair of channels: the queries' shrink as much, so f32 computes much the same.
    tensors["model.layers.0.self_attn.k_norm.weight"][[15, 31]] *= 300
    tensors["model.layers.0.self_attn.q_norm.weight"][[15, 31]] /= 300
    save_file(tensors, spoilt / "model.safetensors")
    assert not plan_for(spoilt, "q6", exact_head=True).has_narrow_cache
