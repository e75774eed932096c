"""The step entries by themselves, called through IREE's own runtime."""

import iree.runtime as iree
import numpy as np
import pytest

from skdeploy.deploy.bundles.bundle import MODULE
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle

CAPACITY, EXACT = 128, 1


class Steps:
    """Passes the same tensors to every call, and drops the state that comes back."""

    def __init__(self, family):
        config = iree.Config("local-sync")
        path = tiny_bundle(family).folder / MODULE
        module = iree.VmModule.mmap(config.vm_instance, str(path))
        self.entries = iree.load_vm_module(module, config)
        self.state = []
        for part in module.lookup_function("decode").reflection["skd.state"].split(","):
            words, positions, fixed_rows = map(int, part.split()[2:])
            # Nothing may depend on what the state held before it was written.
            garbage = np.full([fixed_rows or CAPACITY // positions, words], np.nan, np.float32)
            self.state.append(iree.asdevicearray(config.device, garbage))

    def __call__(self, entry, *arguments):
        ids, logits, *_ = self.entries[entry](*arguments, EXACT, *self.state)
        return ids.to_host().tolist(), logits.to_host().copy()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_any_rows_equal_transformers_and_the_state_is_written_in_place(family):
    case, steps = checkpoints.reference(family)[0], Steps(family)
    ids, prompt = np.array(case.prompt_ids + case.token_ids, np.int32), len(case.prompt_ids)
    assert steps.entries["prefill_limit"](len(ids)) >= 40

    steps("prefill", ids[:2], 0, 0)
    best, logits = steps("prefill", ids[2 : prompt + 3], 2, 4)
    assert best == case.token_ids[:4]
    np.testing.assert_allclose(logits[0], case.logits, rtol=0, atol=1e-3)

    past = prompt + 3
    for count, rows in [(1, 1), (40, 40), (9, 2), (20, 1)]:
        best, logits = steps("prefill", ids[past : past + count], past, rows)
        past += count
        assert best == ids[past - rows + 1 : past + 1].tolist() == logits.argmax(axis=1).tolist()
    for at in range(past, len(ids) - 1):
        best, logits = steps("decode", int(ids[at]), at)
        assert best == [ids[at + 1]] == logits.argmax(axis=1).tolist()
