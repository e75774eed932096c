"""Each family exports as StableHLO alone, which another compiler turns into the same tokens."""

import pytest

from skdeploy.export import export_model
from tests.support import checkpoints
from tests.support.exports import LoadedExport, operation_names, parse_with_jaxlib
from tests.support.targets import matrix


@pytest.mark.parametrize(
    ("family", "is_run"),
    matrix(checkpoints.ALL_FAMILIES, [True], usually=[("gemma2", False), ("gemma4", False)]),
)
def test_export(tmp_path, family, is_run):
    exported = export_model(checkpoints.tiny(family), tmp_path / "m.mlir", weights="f32")
    names = set(operation_names(parse_with_jaxlib(exported.module.read_text())))
    assert {name.partition(".")[0] for name in names} == {"builtin", "func", "stablehlo"}
    assert not names & {"stablehlo.custom_call", "stablehlo.composite"}
    if is_run:
        case = checkpoints.reference(family)[-1]
        logits = LoadedExport(exported, tmp_path).decode(case.prompt_ids, case.token_ids[:-1])
        assert logits.argmax(-1).tolist() == case.token_ids
