"""Speculation changes no token and no bit of a logit, on any target."""

import random

import numpy as np
import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy import connect
from skdeploy.deploy.device.runtime import Reuse
from skdeploy.deploy.device.session import Session, score
from tests.boards.runtime import library as skd
from tests.support.bundles import tiny_bundle
from tests.support.needs import need
from tests.support.targets import matrix

# gemma3_text has windows of 24 positions, and qwen2 of 70.
TARGETS = [
    ("gemma3_text", "host", "f32"),
    ("qwen2", "host", "q4"),
    ("gemma3_text", "arm32", "q8"),
    ("llama", "arm64-dotprod", "q8"),
    ("qwen3", "valhall4", "q8"),
    *matrix(
        ["lfm2", "qwen3_5_text"],
        ["host", "arm32", "valhall4"],
        ["f32"],
        usually=[("qwen3_5_text", "host", "f32"), ("qwen3_5_text", "valhall4", "f32")],
    ),
]
TOOLS = {"arm32": ["qemu-arm"], "arm64-dotprod": ["qemu-aarch64"], "valhall4": ["lavapipe"]}


@pytest.fixture(params=TARGETS, ids="-".join)
def deployment(request):
    need(*TOOLS.get(request.param[1], []))
    with connect(tiny_bundle(*request.param), "emulator", check=False) as opened:
        yield opened


def repetitive(pick, length):
    """Most of it repeats what came before, so that drafts are made, and many are wrong."""
    ids = [pick.randrange(256) for _ in range(5)]
    while len(ids) < length:
        start = pick.randrange(len(ids))
        ids += [*ids[start : start + pick.randrange(1, 20)], pick.randrange(256)]
    return ids[:length]


def test_a_chunk_gives_the_bits_that_decoding_does(deployment):
    ids = repetitive(random.Random(0), 140)
    decoded = score(deployment, ids[:120], ids[120:])
    for end in (121, 127, 130, 140):
        np.testing.assert_array_equal(score(deployment, ids[:end])[0], decoded[end - 120])


def test_conversations_are_the_same_with_and_without_it(deployment):
    for seed in range(6 if deployment.bundle.manifest.profile.name == "host" else 1):
        pick = random.Random(seed)
        ids = repetitive(pick, pick.randrange(1, 150))
        with Session(deployment) as drafting, Session(deployment, speculation=False) as plain:
            for _ in range(3):
                count = pick.randrange(1, 60)
                request = Request(ids, count, ignore_stops=True, logit_rows=pick.choice([0, count]))
                ours, expected = (
                    list(drafting.run(request, reuse=Reuse())),
                    list(plain.run(request)),
                )
                assert [x.token for x in ours] == [x.token for x in expected]
                np.testing.assert_equal([x.logits for x in ours], [x.logits for x in expected])
                ids = [*ids, *(x.token for x in ours), *ids[-pick.randrange(1, 30) :]]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_reply_that_repeats_takes_fewer_steps_and_may_be_left_anywhere(family):
    with skd.open_model(tiny_bundle(family).folder) as model:
        session, plain = skd.Session(model), skd.Session(model)
        flags = skd.IGNORE_STOPS | skd.NO_REUSE
        expected = plain.run([5] * 30, 400, flags | skd.NO_SPECULATION).tokens
        assert plain.event.step_count == 400
        assert session.run([5] * 30, 400, flags).tokens == expected
        assert session.event.step_count < 400
        for count in range(300, 309):
            session.start([5] * 30, flags, max_tokens=400)
            while len(session.tokens) < count:
                session.step()
            longer = [5] * 30 + expected[:count]
            assert session.run(longer, 20).tokens == expected[count : count + 20]
            assert session.event.cached_count == len(longer) - 1
