"""Every command, over adb.

Debian has no bionic, so the stand-in device has this computer's CPU and C library. Each folder in
$SKDEPLOY_ANDROID_SYSTEMS adds a device with Android's own linker, libraries, shell and toybox.
"""

import json

import pytest

from skdeploy.deploy import (
    ServerSettings,
    SkdeployError,
    connect,
    doctor,
    generate,
    install_service,
    pack,
    push,
    rollback,
    serve,
    status,
    transcribe,
    verify,
)
from tests.support.android import SYSTEMS, android, running_android
from tests.support.bundles import tiny_bundle
from tests.support.command import skdeploy
from tests.support.serving import Endpoint, user
from tests.support.shipping import assert_runs
from tests.support.speech_checkpoints import babble

__all__ = ["android", "running_android"]

pytestmark = pytest.mark.parametrize("running_android", [None, *SYSTEMS], indirect=True, ids=str)


def bundle_for(android, family="llama"):
    return tiny_bundle(family, android.board)


def text_of(family):
    with connect(tiny_bundle(family)) as deployment:
        return generate(deployment, "Hello", max_tokens=6).text


def test_push_run_verify_and_roll_back(android):
    old, new = bundle_for(android), bundle_for(android, "qwen3")
    assert push(old, "adb").remote_dir == "/data/local/tmp/skdeploy"
    assert push(new, android.device).previous == old.id
    assert push(new, android.device).sent_bytes == 0
    flags = ["--bundle", new.folder, "--device", "adb", "--max-tokens=6", "--stream"]
    assert skdeploy("run", "Hello", *flags).stdout.strip() == text_of("qwen3").strip()
    assert rollback("adb").id == old.id
    assert [(each.id, each.faults) for each in status("adb")] == [(old.id, ())]
    assert_runs(old, "adb")
    with connect(old, "adb") as deployment:
        assert verify(deployment, ["Hello"]).passed
    alone = android.adb("shell", "/data/local/tmp/skdeploy/skd run Hello --max-tokens 6 --json")
    assert json.loads(alone)["text"] == text_of("llama")


def test_serve_follows_a_push(android):
    def ask():
        chat = Endpoint.of(server).sdk("none").chat.completions
        return (
            chat.create(model="", messages=[user("Hello")], max_tokens=6).choices[0].message.content
        )

    push(bundle_for(android), "adb")
    with serve(None, "adb", ServerSettings(listen="127.0.0.1:0")) as server:
        assert ask() == text_of("llama")
        # SELinux lets Android's shell make no socket's file.
        assert not [path for path in android.home.rglob("*") if path.is_socket()]
        push(bundle_for(android, "qwen3"), "adb")
        assert ask() == text_of("qwen3")
    with pytest.raises(SkdeployError, match="only the services in its system image"):
        install_service(None, "adb")


def test_a_pack_runs_where_it_is_unpacked(android, tmp_path):
    libc = "android" if android.has_bionic_build else "musl"
    pack(bundle_for(android), tmp_path / "skd.tar", format="tar", libc=libc)
    android.adb("push", tmp_path / "skd.tar", "/data/local/tmp")
    line = "cd /data/local/tmp && tar -xf skd.tar && usr/bin/skd run Hello --max-tokens 6 --json"
    assert json.loads(android.adb("shell", line))["text"] == text_of("llama")


def test_doctor(android):
    diagnosis = doctor("adb")
    assert diagnosis.facts.libc == "android" and diagnosis.ok and diagnosis.runner_accepts_modules
    assert diagnosis.facts.folder.path == "/data/local/tmp"
    assert diagnosis.facts.cores and diagnosis.facts.memory_bytes
    assert not list(android.home.iterdir())


def test_speech(android):
    with connect(tiny_bundle("whisper")) as host:
        expected = transcribe(host, babble(8000), max_tokens=8).token_ids
    push(bundle_for(android, "whisper"), "adb")
    with connect(None, "adb", kind="speech") as deployment:
        assert transcribe(deployment, babble(8000), max_tokens=8).token_ids == expected


def test_a_vulkan_bundle_runs_or_is_refused_with_the_cause(android):
    bundle = tiny_bundle(board="valhall4")
    if android.board == "arm64":
        assert [each.code for each in push(bundle, "adb").warnings] == ["software-driver"]
        flags = ["--bundle", bundle.folder, "--device", "adb", "--max-tokens=6", "--stream"]
        assert skdeploy("run", "Hello", *flags).stdout.strip() == text_of("llama").strip()
        return
    # The 32-bit runtime gets as far as Android's own Vulkan loader.
    cause = "only with the firmware" if android.has_bionic_build else "Android 9 or later"
    with pytest.raises(SkdeployError, match=cause):
        push(bundle, "adb")
