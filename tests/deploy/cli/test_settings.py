from pathlib import Path

import pytest

from skdeploy.boards.profile import load_profile
from skdeploy.deploy.cli.settings import (
    DEFAULT_BUNDLE,
    SETTINGS_FILE,
    STATE_FILE,
    build_output,
    load_settings,
    remember,
    unbuilt_keys,
)
from skdeploy.export.errors import SkdeployError
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import skdeploy


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_source_outranks_the_next():
    plain = load_profile("rpi4")
    profile = plain.model_copy(update={"device": "from-profile"})
    assert load_settings().device_for(plain) == "local"
    assert load_settings().device_for(profile) == "from-profile"
    remember(device="from-push")
    assert load_settings().device_for(profile) == "from-push"
    SETTINGS_FILE.write_text('device = "from-file"')
    assert load_settings(device=None).device_for(profile) == "from-file"
    assert load_settings(device="from-flag").device_for(profile) == "from-flag"


def test_a_false_flag_outranks_the_file():
    SETTINGS_FILE.write_text("external_weights = true")
    assert load_settings().external_weights
    assert not load_settings(external_weights=False).external_weights


def test_the_remote_folder_belongs_to_the_board_that_it_was_used_on():
    remember(device="first", remote_dir="/data/models")
    assert load_settings(device="first").remote_dir == "/data/models"
    assert load_settings(device="second").remote_dir is None
    remember(device="second", remote_dir=None)
    assert load_settings().remote_dir is None


def test_the_weight_format_belongs_to_the_model_that_it_was_used_for():
    remember(model="mine", weights="q4")
    assert load_settings().weights == load_settings(model="./mine/").weights == "q4"
    assert load_settings(model="openai/whisper-tiny").weights == "q8"


def test_a_build_does_not_replace_the_last_named_output():
    remember(bundle=Path("for-the-pi"))
    assert load_settings().bundle == Path("for-the-pi")
    assert build_output(None) == DEFAULT_BUNDLE
    SETTINGS_FILE.write_text('bundle = "out"')
    assert (build_output(None), build_output(Path("flag"))) == (Path("out"), Path("flag"))


def test_a_bundle_that_the_file_no_longer_describes_gets_a_warning():
    copy_of(tiny_bundle(), DEFAULT_BUNDLE, source=str(Path.cwd()))
    SETTINGS_FILE.write_text('model = "."\nboard = "host"\nweights = "f32"')
    assert "warning" not in skdeploy("run", "hi", "--max-tokens", 1).stderr
    SETTINGS_FILE.write_text('model = "other/model"\nboard = "host"\nweights = "q4"')
    assert "not built with the model and weights" in skdeploy("run", "hi", "--max-tokens", 1).stderr


def test_the_files_context_is_compared_with_the_bundles():
    manifest = tiny_bundle().manifest.model_copy(update={"max_positions": 64})
    for text, keys in {"": [], "context = 64": [], "context = 65": ["context"]}.items():
        SETTINGS_FILE.write_text(text)
        assert unbuilt_keys(DEFAULT_BUNDLE, manifest) == keys


def test_a_bundle_in_the_home_folder():
    SETTINGS_FILE.write_text('bundle = "~/bundles/pi"')
    assert load_settings().bundle == Path.home() / "bundles/pi"


def test_a_file_as_windows_saves_it():
    SETTINGS_FILE.write_bytes('board = "rpi5"\r\nsystem = """Grüß\r\ndich"""'.encode("utf-8-sig"))
    settings = load_settings()
    assert (settings.board, settings.system) == ("rpi5", "Grüß\ndich")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('remote-dir = "x"', "unknown key 'remote-dir'. Did you mean 'remote_dir'"),
        ('weights = "int8"', "'weights' is 'int8', but should be 'q8'"),
        ("context = 0", "'context' is 0"),
        ('context = "4k"', "'context' is '4k'"),
        ('kernels = "no"', "'kernels' is 'no'"),
        ('model = "C:\\Users\\me"', "backslashes"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(text, message):
    SETTINGS_FILE.write_text(text)
    with pytest.raises(SkdeployError, match=f"(?s)skdeploy.toml.*{message}"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "damaged"), ("[]", "damaged"), ('{"version": 2}', "later skdeploy")],
)
def test_unusable_state_says_what_to_do(text, message):
    remember(device="board")
    STATE_FILE.write_text(text)
    with pytest.raises(SkdeployError, match=message):
        load_settings()


def test_a_revision_subfolder_and_base_belong_to_the_model_that_they_were_given_with():
    def which(**flags):
        settings = load_settings(**flags)
        return settings.revision, settings.subfolder, settings.base

    remember(model="a/lora", revision="v1", subfolder="final", base="a/base")
    assert which() == ("v1", "final", "a/base")
    assert which(model="a/lora") == (None, None, None)
    SETTINGS_FILE.write_text('model = "b/model"\nrevision = "v2"')
    assert which() == which(model="b/model") == ("v2", None, None)
    assert which(model="c/model", subfolder="x") == (None, "x", None)


def test_the_files_revision_is_compared_with_the_bundles():
    built = {"revision": "v1", "commit": "c" * 40, "subfolder": "final"}
    manifest = tiny_bundle().manifest.model_copy(update=built)
    for revision, keys in {"v1": [], "c" * 40: [], "main": ["revision"]}.items():
        SETTINGS_FILE.write_text(f'revision = "{revision}"\nsubfolder = "final/"')
        assert unbuilt_keys(DEFAULT_BUNDLE, manifest) == keys
