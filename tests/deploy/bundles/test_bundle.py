import json
import os
import random
import shutil
import time

import pytest

from skdeploy.deploy.bundles.bundle import MANIFEST, MODULE, Bundle, FileEntry
from skdeploy.export.errors import SkdeployError
from tests.support.bundles import copy_of, tiny_bundle


@pytest.fixture
def bundle(tmp_path):
    return copy_of(tiny_bundle(), tmp_path / "bundle")


def edit_manifest(bundle, **changes):
    path = bundle.folder / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_bundle_can_be_moved(bundle, tmp_path):
    moved = Bundle.open(shutil.move(bundle.folder, tmp_path / "it's $(moved)"))
    assert moved.id == tiny_bundle().id and MODULE in moved.device_files


def test_any_flipped_bit_is_noticed(bundle):
    generator = random.Random(0)
    for path in bundle.folder.iterdir():
        original = path.read_bytes()
        for _ in range(200 if path.name == MANIFEST else 3):
            damaged = bytearray(original)
            damaged[generator.randrange(len(original))] ^= 1 << generator.randrange(8)
            path.write_bytes(damaged)
            with pytest.raises(SkdeployError, match=path.name):
                Bundle.open(bundle.folder)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("name", "message"), [(MODULE, "truncated: it has 100 bytes"), (MANIFEST, "damaged")]
)
def test_truncation(bundle, name, message):
    os.truncate(bundle.folder / name, 100)
    with pytest.raises(SkdeployError, match=f"{name} is {message}.*skdeploy build"):
        Bundle.open(bundle.folder)


def test_a_missing_file_and_a_missing_bundle(bundle, tmp_path):
    (bundle.folder / "tokenizer.json").unlink()
    with pytest.raises(SkdeployError, match=r"tokenizer\.json is missing"):
        Bundle.open(bundle.folder)
    with pytest.raises(SkdeployError, match="no bundle at"):
        Bundle.open(tmp_path / "absent")


def test_a_later_version_is_named_before_its_contents_are_judged(bundle):
    edit_manifest(bundle, version=2, files=["a new layout"])
    with pytest.raises(SkdeployError, match=r"format version 2.*Upgrade"):
        Bundle.open(bundle.folder)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "ABSOLUTE", "..", "a\\b", "a\n"])
def test_names_that_leave_the_folder(bundle, tmp_path, name):
    (tmp_path / "outside").write_text("the user's")
    name = name.replace("ABSOLUTE", str(tmp_path / "outside"))
    files = bundle.manifest.files | {name: FileEntry.of(tmp_path / "outside")}
    bundle.manifest.model_copy(update={"files": files}).write(bundle.folder)
    with pytest.raises(SkdeployError, match="not a plain name inside"):
        Bundle.open(bundle.folder)


def test_a_manifest_with_other_line_ends_is_the_same(bundle):
    path = bundle.folder / MANIFEST
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Bundle.open(bundle.folder).id == bundle.id


def test_large_files_are_hashed_once_until_they_are_written(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    large = bundle.folder / "large.irpa"
    large.write_bytes(bytes(9 << 20))
    bundle.manifest.model_copy(update={"files": {large.name: FileEntry.of(large)}}).write(
        bundle.folder
    )
    time.sleep(2.1)  # A file that has only just been written is always hashed.
    hashed, hash_file = [], FileEntry.of
    monkeypatch.setattr(FileEntry, "of", lambda path: hashed.append(path) or hash_file(path))
    Bundle.open(bundle.folder)
    Bundle.open(bundle.folder)
    assert hashed == [large]

    before = large.stat()
    with large.open("r+b") as file:
        file.write(b"\1")
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SkdeployError, match=r"large\.irpa is damaged"):
        Bundle.open(bundle.folder)
