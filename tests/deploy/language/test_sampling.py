"""Penalties, filters and log-probabilities in the runtime, against transformers."""

import json
from collections import Counter

import numpy as np
import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy import SkdeployError, connect, generate
from skdeploy.deploy.device.runtime import Reuse, Rules
from skdeploy.deploy.device.session import Session
from tests.support import checkpoints
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.needs import need

REFERENCE = json.loads((checkpoints.REFERENCE_FOLDER / "sampling.json").read_text())
PROMPT = REFERENCE["prompt_ids"]
FIELDS = {"suppress_tokens": "suppressed_ids", "begin_suppress_tokens": "first_suppressed_ids"}
TOOLS = {"host": [], "arm32": ["qemu-arm"], "valhall4": ["lavapipe"]}


@pytest.fixture(params=TOOLS)
def anywhere(request):
    need(*TOOLS[request.param])
    with connect(tiny_bundle("llama", request.param), "emulator", check=False) as deployment:
        yield deployment


@pytest.fixture
def here():
    with connect(tiny_bundle()) as deployment:
        yield deployment


def run(session, count, logit_rows=0, **options):
    rules = Rules(**{FIELDS.get(key, key): value for key, value in options.items()})
    request = Request(PROMPT, count, ignore_stops=True, logit_rows=logit_rows)
    return list(session.run(request, reuse=Reuse(), rules=rules))


def test_penalties_give_the_tokens_of_transformers(anywhere):
    with Session(anywhere) as session:
        for case in REFERENCE["greedy"]:
            assert [x.token for x in run(session, 40, **case["options"])] == case["token_ids"]


def test_draws_follow_the_distribution_of_transformers(anywhere):
    is_host = anywhere.bundle.manifest.profile.name == "host"
    draws = 2500 if is_host else 300
    with Session(anywhere) as session:
        for case in REFERENCE["sampled"][: None if is_host else 1]:
            made = [run(session, 1, seed=n, **case["options"])[0].token for n in range(draws)]
            expected = draws * np.array(case["chances"])
            seen = np.bincount(made, minlength=len(expected))
            assert not seen[expected == 0].any()
            # Rare tokens share a cell. The limit is the 99.9th percentile, by Wilson and Hilferty.
            cells = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
            cells[(expected < 5) & (expected[expected < 5].sum() >= 5)] = len(expected)
            seen, expected = (np.bincount(cells, x)[np.unique(cells)] for x in (seen, expected))
            freedom = len(seen) - 1
            limit = freedom * (1 - 2 / (9 * freedom) + 3.09 * (2 / (9 * freedom)) ** 0.5) ** 3
            assert freedom >= 3 and ((seen - expected) ** 2 / expected).sum() < limit


def test_presence_frequency_and_logprobs_follow_from_the_logits(here):
    with Session(here) as session:
        steps = run(session, 200, 200, presence_penalty=0.4, frequency_penalty=0.15, logprobs=3)
    counts = Counter()
    for step in steps:
        scores, exact = step.logits.copy(), step.logits - np.logaddexp.reduce(step.logits)
        scores[list(counts)] -= [0.4 + 0.15 * count for count in counts.values()]
        counts[step.token] += 1
        assert step.token == scores.argmax()
        assert step.logprob == pytest.approx(exact[step.token], abs=1e-4)
        ids, values = zip(*step.alternatives, strict=True)
        assert list(ids) == np.argsort(-exact)[:3].tolist()
        np.testing.assert_allclose(values, exact[list(ids)], atol=1e-4)
    assert max(counts.values()) > 1


def test_a_seed_repeats_its_reply_with_or_without_speculation(here):
    options = {"max_tokens": 400, "ignore_eos": True, "temperature": 0.02, "raw": True}
    drafted = [generate(here, "a" * 30, seed=seed, **options) for seed in range(4)]
    assert any(result.steps < 400 for result in drafted)
    assert len({tuple(result.token_ids) for result in drafted}) > 1
    for result in [*drafted, generate(here, "a" * 30, **options)]:
        plain = generate(here, "a" * 30, seed=result.seed, speculation=False, **options)
        assert (plain.token_ids, plain.steps) == (result.token_ids, 400)


def test_the_models_own_penalty_applies_or_is_named(here, tmp_path):
    options = {"max_tokens": 60, "ignore_eos": True}
    plain, penalised = (generate(here, "Hi", repetition_penalty=x, **options) for x in (1, 1.3))
    assert plain.token_ids != penalised.token_ids
    bundle = copy_of(here.bundle, tmp_path / "bundle", model="penalised")
    (bundle.folder / "generation_config.json").write_text(
        '{"repetition_penalty": 1.3, "num_beams": 4}'
    )
    with connect(bundle) as deployment:
        result = generate(deployment, "Hi", **options)
        assert result.token_ids == penalised.token_ids and "num_beams" in result.warnings[0]
        assert (
            generate(deployment, "Hi", repetition_penalty=1, **options).token_ids == plain.token_ids
        )
    with connect(bundle, runner="iree") as deployment:
        assert "repetition_penalty" in generate(deployment, "Hi", **options).warnings[1]
        with pytest.raises(SkdeployError, match="need our own runtime"):
            generate(deployment, "Hi", temperature=1)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"stop": [""]},
        {"logprobs": 21},
        {"temprature": 1},
        {"max_tokens": "3"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(here, options):
    with pytest.raises(SkdeployError, match=next(iter(options))):
        generate(here, "Hi", **options)
