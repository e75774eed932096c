"""A step writes only its own rows of the cache."""

import pytest

from skdeploy.boards.protocol import GENERATE, NO_STATE, Request
from skdeploy.deploy.release.connection import connect
from tests.support.bundles import tiny_bundle

CAPACITY_BYTES = 400e6


@pytest.mark.parametrize("threads", [1, 2])
def test_room_that_no_token_has_filled_takes_no_memory(threads):
    """One copy of the cache, or clearing it, would make all of it resident."""
    bundle = tiny_bundle()
    positions = int(CAPACITY_BYTES / bundle.manifest.cache_bytes_per_position)
    request = Request([1] * 150, positions, ignore_stops=True)
    inputs = [NO_STATE, f"{request.words}xi32=@/dev/stdin"]
    with (
        connect(bundle) as deployment,
        deployment.start(GENERATE, inputs, ["", ""], threads=threads, measure_memory=True) as run,
    ):
        run.send(request.encode())
        traces = run.traces()
        for _ in range(20):
            next(traces)
        run.peak_memory = None
        while run.peak_memory is None:
            next(traces)
        assert run.peak_memory < CAPACITY_BYTES / 10
