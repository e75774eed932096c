"""Deployments and sessions that are dropped, closed or forked."""

import gc
import multiprocessing
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.protocol import GENERATE, NO_STATE, Request
from skdeploy.deploy import RunnerError, connect, generate
from skdeploy.deploy.device.session import Session
from tests.support.bundles import tiny_bundle
from tests.support.servers import wait_until


def tokens(deployment):
    return generate(deployment, "Hi", max_tokens=3).token_ids


def test_sessions_that_are_dropped_are_closed_on_the_device():
    with connect(tiny_bundle()) as deployment:
        expected = tokens(deployment)
        for _ in range(4200):  # More than may be open.
            list(Session(deployment).run(Request([1], 0)))
        assert tokens(deployment) == expected


def test_a_deployment_that_is_dropped_ends_its_runtime():
    deployment = connect(tiny_bundle())
    tokens(deployment)
    process = Path(f"/proc/{deployment.runtime().pid}")
    del deployment
    gc.collect()
    wait_until(lambda: not process.exists(), "the runtime has ended")


def test_a_closed_deployment_starts_nothing():
    with connect(tiny_bundle()) as deployment:
        tokens(deployment)
    with pytest.raises(RunnerError, match="was closed"):
        tokens(deployment)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_parents_tokens():
    context = multiprocessing.get_context("fork")
    with connect(tiny_bundle()) as deployment:
        expected, answers = tokens(deployment), context.Queue()
        context.Process(target=lambda: answers.put(tokens(deployment)), daemon=True).start()
        assert answers.get(timeout=60) == expected == tokens(deployment)


def test_this_computer_needs_no_writable_cache_folder(monkeypatch):
    bundle = tiny_bundle()
    with connect(bundle) as deployment:
        expected = tokens(deployment)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{__file__}/cache")
    with connect(bundle) as deployment:
        assert tokens(deployment) == expected


def test_an_output_can_be_appended_to_a_file(tmp_path):
    inputs = [NO_STATE, "9xi32=0,0,1,0,2,0,1,0,1"]
    with connect(tiny_bundle()) as deployment:
        for _ in range(2):
            with deployment.start(GENERATE, inputs, ["", f"+{tmp_path}/out.npy"]) as invocation:
                invocation.wait()
    with (tmp_path / "out.npy").open("rb") as file:
        np.testing.assert_array_equal(np.load(file), np.load(file))
