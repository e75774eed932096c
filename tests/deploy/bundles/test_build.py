import json
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.profile import load_profile
from skdeploy.deploy.bundles.building import REUSED, build, build_functions, build_language_model
from skdeploy.deploy.bundles.bundle import MANIFEST, MODULE, Bundle
from skdeploy.deploy.bundles.staging import staged
from skdeploy.deploy.device.session import score
from skdeploy.deploy.release.connection import connect
from skdeploy.export import ops
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.graph import trace
from skdeploy.export.language import AttentionSpec
from skdeploy.export.models import load_model
from skdeploy.export.primitives import Parameter
from skdeploy.export.shapes import Dim, TensorType
from skdeploy.export.tensor import apply, weight
from tests.support import checkpoints
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import interruptible, skdeploy
from tests.support.shipping import assert_runs


class CompilingStarted(Exception):
    pass


def would_rebuild(model, output, **options):
    """Stops a build at the first step that a reused one would not take."""

    def progress(step, done, total):
        if step != REUSED and not step.startswith("Reading"):
            raise CompilingStarted

    try:
        build(model, output=output, progress=progress, **{"weights": "f32"} | options)
    except CompilingStarted:
        return True
    return False


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_bare_commands_follow_a_build_which_is_reused_until_something_changes(tmp_path):
    model = checkpoints.write(tmp_path / "it's a $(model)", num_hidden_layers=1)
    first = skdeploy("build", model.name, "--weights", "f32", cwd=tmp_path)
    assert first.stdout == ".skdeploy/bundle\n" and "Compiling" in first.stderr
    again = skdeploy("build", "--json", cwd=tmp_path)
    assert REUSED in again.stderr and "Compiling" not in again.stderr
    assert json.loads(again.stdout)["model"] == model.name
    assert json.loads(skdeploy("verify", "--json", "--steps", 4, cwd=tmp_path).stdout)["passed"]

    output = tmp_path / ".skdeploy/bundle"
    other_board = load_profile("host").model_copy(
        update={"compiler_flags": ("--iree-opt-level=O1",)}
    )
    for change in (
        {"weights": "q8"},
        {"kernels": False},
        {"context": 100},
        {"external_weights": True},
        {"board": other_board},
    ):
        assert would_rebuild(model, output, **change)
    for path in (model / "model.safetensors", model / "tokenizer.json", output / MODULE):
        original = path.read_bytes()
        path.write_bytes(original + b" " if path.suffix == ".json" else original[:-2] + b"\1\1")
        assert would_rebuild(model, output)
        path.write_bytes(original)
    assert Bundle.open(output).id == json.loads(again.stdout)["id"][:16]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_build_leaves_the_previous_bundle_whole(tmp_path, ending):
    previous = copy_of(tiny_bundle(), tmp_path / "bundle")
    before = snapshot(previous.folder)
    arguments = ["build", checkpoints.tiny("qwen2"), "-o", previous.folder]
    with interruptible(*arguments, cwd=tmp_path) as process:
        assert any(line.startswith("Tracing") for line in process.stderr)
        process.send_signal(ending)
        assert "Traceback" not in process.stderr.read()
    assert snapshot(previous.folder) == before
    if ending == signal.SIGKILL:
        assert would_rebuild(checkpoints.tiny("qwen2"), previous.folder)
    else:
        assert process.returncode == 128 + ending
    assert list(tmp_path.iterdir()) == [previous.folder]


def test_a_build_killed_between_its_two_renames_is_undone_by_the_next(tmp_path):
    previous = copy_of(tiny_bundle(), tmp_path / ".bundle.building/old")
    assert would_rebuild(checkpoints.tiny("qwen2"), tmp_path / "bundle")
    assert Bundle.open(tmp_path / "bundle").id == previous.id


def test_a_space_in_the_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "my temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "my temp"))
    bundle = build(checkpoints.tiny("llama"), weights="f32", output=tmp_path / "my bundle")
    assert {x.name for x in bundle.folder.iterdir()} == {MANIFEST, *bundle.manifest.files}
    assert_runs(bundle, "local")


def test_two_builds_into_one_folder(tmp_path):
    with staged(tmp_path / "bundle") as folder:
        (folder / "first").touch()
        with pytest.raises(SkdeployError, match="Another build"):
            build(checkpoints.tiny(), output=tmp_path / "bundle")
    assert (tmp_path / "bundle/first").exists()


def test_nothing_of_the_users_is_replaced(tmp_path, monkeypatch):
    model = checkpoints.write(tmp_path / "model")
    (copy_of(tiny_bundle(), tmp_path / "annotated").folder / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / MANIFEST).write_text('{"name": "a web app", "files": []}')
    (tmp_path / "file").write_text("mine")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = snapshot(tmp_path)
    for name, message in {
        "model": "not a bundle",
        "site": "not a bundle",
        "annotated": "not the bundle's: notes.txt",
        "file": "is a file",
        "here": "you are in it",
    }.items():
        with pytest.raises(SkdeployError, match=message):
            build(model, output=tmp_path / name)
    assert snapshot(tmp_path) == before


def test_an_output_that_is_a_mount_point_is_refused_before_the_build(tmp_path, monkeypatch):
    """A container's volume is one, and cannot be renamed."""
    (tmp_path / "volume").mkdir()
    monkeypatch.setattr(Path, "is_mount", lambda path: path.name == "volume")
    with pytest.raises(SkdeployError, match=r"mount point.*-o .*/volume/bundle"):
        would_rebuild(checkpoints.tiny(), tmp_path / "volume")


@dataclass
class Wide:
    """A model whose weights cannot be read, so a refusal must come from its shapes."""

    vocab_size: int
    max_positions = 1024
    attention = (AttentionSpec(10, 10, 100),)

    @property
    def table(self):
        return apply(Parameter("table", (self.vocab_size, 1000), load=None))

    def hidden(self, tokens, cache):
        x = ops.embed(tokens, self.table)
        return cache.attend(0, x, x, x)

    def logits(self, hidden):
        return ops.linear(hidden, self.table)


@pytest.mark.parametrize(
    ("millions", "board", "weights", "message"),
    [
        (1000, "arm32", "f16", r"32-bit address.*2,000 MB of weights.*fit: q8 \(1,064 MB\), q6"),
        (
            1100,
            "rpi2",
            "q8",
            r"memory of rpi2 \(memory_mb = 1024\).*would fit: q6 \(895 MB\), q4 \(620 MB\)\.",
        ),
        (4000, "arm32", "q4", r"Even q4 needs 2,251 MB.* 1,769 million parameters would fit as q8"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_would(tmp_path, millions, board, weights, message):
    with pytest.raises(SkdeployError, match=f"(?s){message}"):
        build_language_model(Wide(millions * 1000), board, weights=weights, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_language_model_of_ones_own_replaces_a_bundle(tmp_path):
    output = copy_of(tiny_bundle(), tmp_path / "bundle").folder
    model = load_model(Checkpoint.open(checkpoints.tiny("qwen3")))
    bundle = build_language_model(model, output=output, weights="f32", external_weights=True)
    assert not (output / "tokenizer.json").exists() and bundle.manifest.external_weights
    case = checkpoints.reference("qwen3")[0]
    with connect(bundle) as deployment:
        np.testing.assert_allclose(score(deployment, case.prompt_ids)[0], case.logits, atol=1e-3)


def test_functions_are_built_tested_and_called(tmp_path):
    matrix = np.random.RandomState(0).standard_normal((5, 40)).astype(np.float32)
    rows = TensorType([Dim("rows"), 40])
    graphs = {"project": trace(lambda x: ops.linear(x, weight("matrix", matrix)), rows)}
    graphs["add"] = trace(lambda a, b: a + b, rows, rows)
    with pytest.raises(SkdeployError, match=r"(?s)do not suit project.*examples="):
        build_functions(graphs, output=tmp_path / "out", examples={"project": [np.zeros(3)]})
    bundle = build_functions(graphs, output=tmp_path / "out")
    x = np.ones((3, 40), np.float32)
    with connect(bundle) as deployment:
        np.testing.assert_allclose(deployment.call("project", [x])[0], x @ matrix.T, rtol=1e-4)
        with pytest.raises(SkdeployError, match="Input 1 must be"):
            deployment.call("add", [x, x[:2]])
    timed = skdeploy("bench", "--bundle", bundle.folder, "--repeats", 1, "--json", cwd=tmp_path)
    assert json.loads(timed.stdout)["project_call_s"] > 0
