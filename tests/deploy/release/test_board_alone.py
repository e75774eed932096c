"""REMOTE_DIR/skd, with the computer that pushed to it gone."""

import json
import subprocess

from skdeploy.deploy import connect, generate, push, rollback
from skdeploy.deploy.release.releases import StoredFile
from tests.support.bundles import tiny_bundle
from tests.support.shipping import flip_byte, stored


def skd(root, *arguments, status=0):
    done = subprocess.run(
        [root / "skd", *arguments], env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def assert_is_live(root, bundle):
    with connect(bundle) as deployment:
        expected = generate(deployment, "Hello", max_tokens=6).token_ids
    reply = json.loads(skd(root, "run", "Hello", "--json", "--max-tokens", "6"))
    assert reply["token_ids"] == expected


def test_it_follows_pushes_and_rollbacks_of_each_kind(busybox, old, new):
    root, speech = busybox.home / "skdeploy", tiny_bundle("whisper")
    push(speech, busybox.device)
    assert "no language model is installed" in skd(root, "run", "Hello", status=1)
    for bundle in (old, new):
        push(bundle, busybox.device)
        assert_is_live(root, bundle)
    assert skd(root, "check").count(": ok") == 2

    flip_byte(stored(root, new))
    assert "model.vmfb is truncated or damaged" in skd(root, "check", status=1)
    rollback(busybox.device)
    assert_is_live(root, old)
    skd(root, "check")
    # The rolled-back release's files are still there, and must not stand in.
    stored(root, old).unlink()
    assert "cannot open" in skd(root, "run", "Hello", status=1)


def test_a_release_runs_with_the_runtime_that_it_was_pushed_with(busybox, old):
    root = busybox.home / "skdeploy"
    push(old, busybox.device)
    [release] = json.loads((root / "skdeploy.json").read_text())["releases"]["language"]
    runner = root / StoredFile(**release["runner"]).path
    # As if a later skdeploy had since pushed another kind.
    (root / "skd").write_bytes(runner.read_bytes() + b"later")
    assert_is_live(root, old)
    assert "language: ok" in skd(root, "check")
    runner.write_text('#!/bin/sh\necho "$@"\n')
    [manifest] = root.glob("files/*/manifest.json")
    assert skd(root, "run", "Hi") == f"run --bundle {manifest.parent} Hi\n"
    assert "runner is truncated or damaged" in skd(root, "check", status=1)
    push(old, busybox.device)
    assert (root / "skd").read_bytes() == runner.read_bytes()

    manifest.write_text(manifest.read_text().replace('"kernels": true', '"kernels": false'))
    assert "manifest.json is truncated or damaged" in skd(root, "check", status=1)
    (root / "skdeploy.json").write_text('{"layout": 2}')
    assert "later skdeploy" in skd(root, "check", status=1)


def test_a_file_of_that_name_that_is_not_ours_is_left_alone(busybox, old):
    (busybox.home / "skd").write_text("mine")
    warnings = push(old, busybox.device, remote_dir="~").warnings
    assert "foreign-program" in [warning.code for warning in warnings]
    assert (busybox.home / "skd").read_text() == "mine"
