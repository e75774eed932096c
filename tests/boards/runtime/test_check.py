"""`skd check`, under ASan and UBSan."""

import hashlib
import io
import json
import os
import random
import shutil
import subprocess

import numpy as np
import pytest

from skdeploy.deploy import Bundle
from tests.boards.runtime.library import EFFORT, SANITIZER_OPTIONS, installed
from tests.support.bundles import copy_of, smollm2_bundle, tiny_bundle
from tests.support.shipping import flip_byte, truncate, with_file


def check(*arguments, program=None):
    program = program or installed("address") / "bin/skd"
    done = subprocess.run(
        ["setarch", "--addr-no-randomize", program, "check", *arguments],
        env=os.environ | SANITIZER_OPTIONS,
        capture_output=True,
        errors="replace",
    )
    assert done.returncode in (0, 1, 2), done.stderr
    return done


def refusal(folder):
    done = check("--bundle", folder)
    assert done.returncode == 1 and not done.stdout
    return done.stderr


@pytest.mark.parametrize("family", ["llama", "whisper", "moonshine_streaming"])
def test_it_passes_and_fails_where_the_host_s_test_does(family, tmp_path):
    def with_logits(name, scale):
        data = io.BytesIO()
        np.savez(data, **answers | {"logits": answers["logits"] * scale})
        return with_file(bundle, tmp_path / name, "answers.npz", data.getvalue()).folder

    bundle = tiny_bundle(family)
    assert check(f"--bundle={bundle.folder}").stdout.startswith(f"{bundle.manifest.kind}: ok")
    with np.load(bundle.folder / "answers.npz") as stored:
        answers = dict(stored)
    tolerance = float(answers["tolerance"])
    assert check("--bundle", with_logits("near", 1 + 0.8 * tolerance)).returncode == 0
    assert "failed the self test" in refusal(with_logits("far", 1 + 1.2 * tolerance))


def test_a_real_model_with_a_two_stage_head_passes():
    bundle = smollm2_bundle()
    assert "shortlist" in bundle.manifest.details
    assert check("--bundle", bundle.folder, program=installed() / "bin/skd").returncode == 0


def test_another_tokenizer_fails_the_answers_of_text(tmp_path):
    table = (tiny_bundle("qwen3").folder / "tokenizer.table").read_bytes()
    assert "ids differ" in refusal(
        with_file(tiny_bundle(), tmp_path / "bundle", "tokenizer.table", table).folder
    )


@pytest.mark.parametrize("damage", [flip_byte, truncate, os.unlink])
def test_a_damaged_file_is_named(tmp_path, damage):
    for name in ("model.vmfb", "tokenizer.table", "answers.npz"):
        bundle = copy_of(tiny_bundle(), tmp_path / name.replace(".", "-"))
        damage(bundle.folder / name)
        assert name in refusal(bundle.folder)


def test_hashes_equal_hashlib_s_around_every_boundary(tmp_path):
    folder = copy_of(tiny_bundle(), tmp_path / "bundle").folder
    manifest = json.loads((folder / "manifest.json").read_text())
    for size in (*range(130), 65535, 65536, 65537, 200_000):
        data = random.Random(size).randbytes(size)
        (folder / str(size)).write_bytes(data)
        manifest["files"][str(size)] = {"sha256": hashlib.sha256(data).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert check("--bundle", folder).returncode == 0


def test_wrong_usage_and_nothing_to_check(tmp_path):
    assert [check(*words).returncode for words in (["--bundle"], ["--bundle="], ["x"])] == [2] * 3
    assert "exits with 0" in check("--help").stdout
    assert "no model is installed" in check().stderr
    assert "manifest.json" in refusal(tmp_path)


def mutated(data, seeded, places):
    changed = bytearray(data)
    for _ in range(seeded.randint(1, 3)):
        changed[seeded.choice(places)] = seeded.choice(b'0189,()[]{}"\xff\0')
    return bytes(changed[: seeded.choice(places)] if seeded.random() < 0.1 else changed)


def test_damaged_answers_never_crash_it(tmp_path):
    seeded, bundle = random.Random(0), tiny_bundle()
    data = (bundle.folder / "answers.npz").read_bytes()
    starts = [at for at in range(len(data)) if data.startswith(b"PK\3\4", at)]
    headers = [start + offset for start in starts for offset in range(200)]
    for _ in range(40 * EFFORT):
        changed = with_file(bundle, tmp_path / "b", "answers.npz", mutated(data, seeded, headers))
        check("--bundle", changed.folder)
        shutil.rmtree(changed.folder)


def test_a_damaged_index_or_manifest_never_crashes_it(tmp_path):
    seeded, program = random.Random(0), shutil.copy(installed("address") / "bin/skd", tmp_path)
    folder = copy_of(tiny_bundle(), tmp_path / "files" / ("0" * 64)).folder
    release = {"bundle_files": [{"name": "manifest.json", "sha256": folder.name}]}
    index = {"layout": 1, "releases": {"language": [release]}}
    (tmp_path / "skdeploy.json").write_text(json.dumps(index))
    files = Bundle.open(folder).manifest.model_dump(include={"files"})
    (folder / "manifest.json").write_text(json.dumps(files))
    assert check(program=program).returncode == 0
    for path in (tmp_path / "skdeploy.json", folder / "manifest.json"):
        data = path.read_bytes()
        for _ in range(30 * EFFORT):
            path.write_bytes(mutated(data, seeded, range(len(data))))
            check(program=program)
        path.write_bytes(data)


def test_a_bundle_that_the_board_refuses_fails(tmp_path):
    settings = json.loads((tiny_bundle().folder / "settings.table").read_text())
    data = json.dumps(settings | {"refused": {"calls": "they are sung"}}).encode()
    assert "they are sung" in refusal(
        with_file(tiny_bundle(), tmp_path / "b", "settings.table", data).folder
    )
