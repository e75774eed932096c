"""Bundles of the tiny checkpoints, each built once in a test run, across xdist's workers too."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.bundles.bundle import Bundle
from tests.support import checkpoints, speech_checkpoints


@functools.cache
def _root():
    # Keeps the bundles between runs, for work on what only runs them.
    if kept := os.environ.get("SKDEPLOY_TEST_BUNDLES"):
        Path(kept).mkdir(exist_ok=True)
        return Path(kept)
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    root = Path(tempfile.gettempdir(), f"skdeploy-bundles-{run or os.getpid()}")
    root.mkdir(exist_ok=True)
    users = (root / "users").open("w")
    fcntl.flock(users, fcntl.LOCK_SH)
    atexit.register(_remove_if_last, root, users)
    return root


def _remove_if_last(root, users):
    with users:
        try:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        shutil.rmtree(root, ignore_errors=True)


def shared_file(name, make):
    """A file that `make(path)` writes once in a test run, whichever worker needs it first."""
    path = _root() / f"{name}.{os.environ.get('PYTEST_XDIST_TESTRUNUID', os.getpid())}"
    with Path(f"{path}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make(path)
    return path


def tiny_bundle(family="llama", board="host", weights="f32", kernels=True, external=False):
    """A bundle that every test shares. To change one, take a `copy_of` it."""
    folder = _root() / f"{family}-{board}-{weights}-{kernels}-{external}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return Bundle.open(folder)
        source = speech_checkpoints if family in speech_checkpoints.FAMILIES else checkpoints
        # `verify` reads the checkpoint, in a worker that may outlive this one and its files.
        checkpoint = Path(f"{folder}.source", source.tiny(family).name)
        shutil.copytree(source.tiny(family), checkpoint, dirs_exist_ok=True)
        return build(
            checkpoint,
            board,
            weights=weights,
            kernels=kernels,
            external_weights=external,
            output=folder,
        )


def smollm2_bundle():
    return Bundle.open(shared_file("smollm2", lambda path: build(checkpoints.SMOLLM2, output=path)))


def whisper_tiny_bundle():
    name = speech_checkpoints.WHISPER_TINY
    return Bundle.open(shared_file("whisper-tiny", lambda path: build(name, output=path)))


def copy_of(bundle, folder, **changes):
    """A valid bundle in `folder`, with `changes` to its manifest."""
    shutil.copytree(bundle.folder, folder)
    bundle.manifest.model_copy(update=changes).write(folder)
    return Bundle.open(folder)
