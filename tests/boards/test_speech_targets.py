"""Each speech family, compiled and run on each target, against what transformers computed."""

import numpy as np
import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy import connect
from skdeploy.deploy.device.listener import Listener
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.evaluation import evaluate
from skdeploy.export.speech import forward_graph, load_speech_model
from tests.support import speech_checkpoints as speech
from tests.support.bundles import tiny_bundle
from tests.support.runners import runner_command

WHISPER, MOONSHINE = speech.FAMILIES
# Every target meets both families and both kinds of weights.
EXACT = [
    *((family, "host") for family in speech.FAMILIES),
    (WHISPER, "arm32"),
    (MOONSHINE, "arm64"),
    (MOONSHINE, "valhall4"),
]
QUANTISED = [(MOONSHINE, "arm32"), (WHISPER, "arm64"), (WHISPER, "valhall4")]


def deploy(family, target, weights="f32"):
    """Connecting runs the self test too."""
    runner_command(target)  # Skips without the target's emulator.
    return connect(
        tiny_bundle(family, target, weights), "local" if target == "host" else "emulator"
    )


def moonshine():
    return load_speech_model(Checkpoint.open(speech.tiny(MOONSHINE)))


def cases(family, target):
    """An emulator takes only the first."""
    plain = [case for case in speech.reference(family) if not any(case["changes"].values())]
    return plain if target == "host" else plain[:1]


def score(deployment, case, *, forced):
    """The device's tokens and logits, and transformers' logits."""
    expected, ids = np.array(case["logits"]), case["token_ids"]
    request = Request(
        case["prompt_ids"], len(ids), forced=ids if forced else (), logit_rows=len(ids)
    )
    with Listener(deployment) as listener:
        tokens, logits = listener.score(speech.babble(case["samples"]), request)
    return tokens, logits[:, : expected.shape[1]], expected


@pytest.mark.parametrize(("family", "target"), EXACT)
def test_f32_equals_transformers(family, target):
    with deploy(family, target) as deployment:
        for case in cases(family, target):
            tokens, logits, expected = score(deployment, case, forced=False)
            assert tokens == case["token_ids"]
            np.testing.assert_allclose(logits, expected, atol=2e-3)


@pytest.mark.parametrize(("family", "target"), QUANTISED)
def test_q8_is_close_to_transformers(family, target):
    with deploy(family, target, "q8") as deployment:
        _, logits, expected = score(deployment, cases(family, target)[0], forced=True)
    assert speech.cosines(logits, expected).min() > 0.99


@pytest.mark.parametrize(
    ("target", "weights"), [("host", "f32"), ("arm32", "q8"), ("arm64", "f32"), ("valhall4", "f32")]
)
def test_audio_in_pieces_is_heard_as_numpy_hears_it_whole(target, weights):
    sound, request = speech.babble(50_000), Request([1], 4, logit_rows=1)
    # Pieces shorter than a frame, than the look-ahead and than a window, and longer than a chunk.
    ends = [400, 1000, 2000, 2100, 2400, 4000, 13_000] if target == "host" else [2400]

    def after(ends):
        for end in ends:
            listener.decode_so_far(sound[:end], Request([1], 1))
        return listener.score(sound, request)

    with deploy(MOONSHINE, target, weights) as deployment, Listener(deployment) as listener:
        (tokens, logits), (tokens_at_once, at_once) = after([*ends, 48_001]), after([])
    assert tokens == tokens_at_once
    [expected] = evaluate(forward_graph(moonshine(), [1]), sound)
    # At q8 a sum's last bit can round an activation the other way, but pieces may be no worse than
    # quantisation makes the whole anyway.
    tolerance = 2e-4 if weights == "f32" else 1.5 * abs(at_once - expected).max()
    assert tolerance < 0.4
    np.testing.assert_allclose(logits, expected, atol=tolerance)


def test_long_audio_is_encoded_in_chunks_as_numpy_encodes_it_whole():
    """The lengths lie around the end of a chunk, 128 frames, and of its 5 frames of look-ahead."""
    graph = forward_graph(moonshine(), [1])
    with deploy(MOONSHINE, "host") as deployment, Listener(deployment) as listener:
        for frames in (0.1, 5, 6, 128, 129, 133, 133.1, 134, 261, 262, 400):
            sound = speech.babble(round(frames * 320))
            _, logits = listener.score(sound, Request([1], 1, logit_rows=1))
            np.testing.assert_allclose(logits, evaluate(graph, sound)[0], atol=2e-4)


def test_a_piece_that_is_cut_back_forgets_the_audio_after_the_cut():
    case = speech.reference(MOONSHINE)[0]
    sound, request = speech.babble(case["samples"]), Request([1], len(case["token_ids"]))
    with deploy(MOONSHINE, "host") as deployment, Listener(deployment) as listener:
        listener.decode_so_far(np.concatenate([sound, speech.babble(9000, seed=1)]), request)
        assert list(listener.decode(sound, request)) == case["token_ids"]
