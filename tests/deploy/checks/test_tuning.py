"""`bench --tune`, and the thread counts that it leaves on a board."""

import json
from pathlib import Path

import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy import SkdeployError, bench, connect, generate, push
from skdeploy.deploy.checks.benchmarking import fewest_that_keep_up
from skdeploy.deploy.device.session import Session
from skdeploy.deploy.device.tuning import store_tuned_threads
from tests.boards.runtime import library as skd
from tests.support.bundles import tiny_bundle
from tests.support.command import skdeploy
from tests.support.servers import wait_until


def own_threads():
    return len(list(Path("/proc/self/task").iterdir()))


def test_threads_that_gain_almost_nothing_are_left_out():
    assert fewest_that_keep_up({1: 2, 2: 1.02, 3: 1, 4: 1.3}) == 2
    assert fewest_that_keep_up({1: 2, 2: 1.2, 3: 1}) == 3


def test_the_counts_stay_on_the_board_and_serve_each_phase(board):
    bundle = tiny_bundle()
    push(bundle, board.device)
    options = [
        "--bundle",
        bundle.folder,
        "--device",
        board.device,
        "--depth",
        "8",
        "--repeats",
        "1",
    ]
    report = json.loads(skdeploy("bench", *options, "--tune", "--json").stdout)
    with connect(bundle, board.device) as deployment:
        assert deployment.tuned_threads == (report["threads"], report["prefill_threads"])
        expected = generate(deployment, "Hello", max_tokens=4).token_ids
        store_tuned_threads(deployment, 3, 5)
    with connect(bundle, board.device) as deployment:

        def threads_after(tokens, **options):
            with Session(deployment, **options) as session:
                list(session.run(Request([1, 2], tokens, ignore_stops=True)))
            return len(list(Path(f"/proc/{deployment.runtime().pid}/task").iterdir()))

        assert [threads_after(4), threads_after(4, threads=2)] == [3, 2]
        assert generate(deployment, "Hello", max_tokens=4).token_ids == expected
        with pytest.raises(SkdeployError, match="Leave out --threads"):
            bench(deployment, tune=True, threads=2)


def test_a_prompt_is_computed_on_its_own_count_of_threads():
    with skd.open_model(tiny_bundle().folder) as model:
        session, before = skd.Session(model), own_threads()
        session.start([1, 2], skd.IGNORE_STOPS, max_tokens=2, threads=2, prefill_threads=5)
        for threads in (5, 2):
            session.step()
            wait_until(lambda n=threads: own_threads() == before + n - 1, "threads end")
