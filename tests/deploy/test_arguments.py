"""An argument of the wrong type is named, before anything is done."""

import inspect
import math
from pathlib import Path

import numpy as np
import pytest

from skdeploy import boards, deploy, export
from skdeploy.deploy import Chat, SkdeployError, connect, generate, push_all
from skdeploy.deploy.language.reply import DEFAULT_MAX_TOKENS
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.models import load_model
from tests.support import checkpoints
from tests.support.talking import scripted_bundle

CHECKED = [
    *filter(inspect.isfunction, (getattr(deploy, name) for name in deploy.__all__)),
    *(deploy.Chat, deploy.ServerSettings, deploy.Transcription, deploy.Bundle.open),
    *(export.export_functions, export.export_model, export.to_stablehlo),
    *(boards.compiler_flags, boards.load_profile),
]


@pytest.fixture(scope="module")
def deployment():
    with connect(scripted_bundle()) as connected:
        yield connected


@pytest.mark.parametrize("function", CHECKED)
def test_each_parameter_names_itself(deployment, function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = deployment.bundle
    sound = {"deployment": deployment, "profile": bundle.manifest.profile, "prompt": "2"}
    sound |= {"device": "local", "devices": ["local"], "board": "host", "format": "tar"}
    sound |= dict.fromkeys(["bundle", "bundles"], bundle) | {"entries": {}, "graphs": {}}
    sound |= dict.fromkeys(["audio", "folder", "model", "output", "path"], "./absent")
    if function is deploy.build_language_model:
        sound["model"] = load_model(Checkpoint.open(checkpoints.tiny()))
    parameters = [
        x for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD
    ]
    required = {x.name: sound[x.name] for x in parameters if x.default is x.empty}
    for parameter in parameters:
        with pytest.raises(SkdeployError, match=f"^{parameter.name} must be .*, not "):
            function(**required | {parameter.name: object()})
    assert not list(tmp_path.iterdir())


def test_likely_slips(deployment):
    slips = {
        "devices must be a list of strings, not 'local'": lambda: push_all("bundle", "local"),
        "deployment must be a Deployment": lambda: generate(deployment.bundle, "2"),
        "prompts must be a list": lambda: deploy.verify(deployment, "Hello"),
        "arrays must be a list": lambda: deployment.call("main", 1),
        "raw must be True or False": lambda: generate(deployment, "2", raw="false"),
        "threads must be a whole number": lambda: generate(deployment, "2", threads=1.5),
        "tools must be a list": lambda: generate(deployment, "2", tools="tools.json"),
        "JSON cannot": lambda: generate(deployment, "2", tools=[{"name": "a", "run": print}]),
        r"password must be .*, not int\.": lambda: connect("bundle", password=1234),
    }
    for words, slip in slips.items():
        with pytest.raises(SkdeployError, match=words):
            slip()


def test_what_python_takes_for_a_number_a_flag_or_a_list_is_taken(deployment):
    tools = iter([{"name": "a"}])
    result = generate(deployment, "6", max_tokens=np.int64(3), threads=1.0, raw=0, tools=tools)
    assert result.text == "tick\ntock\ntick\n"
    assert len(generate(deployment, "6", max_tokens=None).token_ids) == DEFAULT_MAX_TOKENS
    with pytest.raises(SkdeployError, match="runner absent is neither"):
        connect(deployment.bundle, runner=Path("absent"))


def test_a_chat_reads_its_turns_and_its_history_alike(deployment):
    parts = {"role": "user", "content": [{"type": "text", "text": "2"}]}
    with Chat(deployment) as plain, Chat(deployment) as chat:
        assert chat.send(parts).prompt_ids == plain.send("2").prompt_ids
        chat.messages[0] = parts
        assert chat.send("1").prompt_ids == plain.send("1").prompt_ids
        with pytest.raises(SkdeployError, match=r"Message 1 is not valid .*messages like"):
            chat.send([[parts]])
        chat.messages.append("Hello")
        with pytest.raises(SkdeployError, match="Message 5 is not valid"):
            chat.send("2")


def test_what_earlier_releases_took_is_taken(deployment):
    expected = generate(deployment, "2").text
    taken = [{"max_tokens": math.inf}, {"tools": None}, {"raw": ""}, {"speculation": "1"}]
    for options in [*taken, *({"prefix_cache_mb": x} for x in (None, 0.5, math.inf))]:
        assert generate(deployment, "2", **options).text == expected
    with connect(deployment.bundle, kind=None, progress=None, password=b"") as other:
        assert generate(other, "2").text == expected
    with connect(deployment.bundle, remote_dir=Path("models")) as other:
        assert generate(other, "2").text == expected
    with pytest.raises(SkdeployError, match=r"1 to .* steps"):  # It has got past the prompts.
        deploy.verify(deployment, None, steps=0)
    with pytest.raises(SkdeployError, match="device must be a string"):
        connect(deployment.bundle, None)
