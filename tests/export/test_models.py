"""Each family, evaluated with NumPy, against values that transformers computed."""

import json

import numpy as np
import pytest

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from tests.support import checkpoints

VARIANTS = [
    json.loads(line)
    for line in (checkpoints.REFERENCE_FOLDER / "variants.jsonl").read_text().splitlines()
]


def logits_along(model, case):
    """The logits that choose each of the case's tokens, given all those before it."""
    ids = case.prompt_ids + case.token_ids[:-1]
    return reference_logits(model, ids, start=len(case.prompt_ids) - 1)


@pytest.mark.parametrize("family", checkpoints.ALL_FAMILIES)
def test_family_matches_transformers(family):
    model = load_model(Checkpoint.open(checkpoints.tiny(family)))
    for case in checkpoints.reference(family):
        logits = logits_along(model, case)
        np.testing.assert_allclose(logits[0], case.logits, atol=1e-4)
        assert logits.argmax(-1).tolist() == case.token_ids


@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: "-".join(case["changes"]))
def test_setting_matches_transformers(tmp_path, case):
    folder = checkpoints.write(tmp_path, case["family"], **case["changes"])
    logits = reference_logits(load_model(Checkpoint.open(folder)), case["prompt_ids"])
    np.testing.assert_allclose(logits[-1, : len(case["logits"])], case["logits"], atol=1e-4)


def test_smollm2_matches_transformers():
    checkpoint = Checkpoint.open(checkpoints.SMOLLM2)
    case = checkpoints.reference("smollm2")[0]
    assert logits_along(load_model(checkpoint), case).argmax(-1).tolist() == case.token_ids
    assert checkpoint.stop_ids == (2,)
