"""What `build` records about the board's text, and what `skd` and the self test make of it."""

import json
import shutil
import subprocess

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.runtime.portable import portable_runner
from skdeploy.deploy import connect, generate
from skdeploy.deploy.bundles import text_tables
from skdeploy.deploy.bundles.bundle import Bundle, FileEntry
from skdeploy.deploy.bundles.text_tables import REFUSED, UNCHECKED, write_language_tables
from skdeploy.deploy.device.selftest import SelfTestError, self_test
from skdeploy.deploy.text.prompt import Prompter
from skdeploy.export.errors import SkdeployError
from tests.support.bundles import tiny_bundle
from tests.support.tiny_tokenizers import CHAT_TEMPLATE


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_bundle("qwen3").folder, tmp_path / "bundle")


def rebuilt(folder):
    return write_language_tables(folder, tiny_bundle("qwen3").manifest.vocab_size)


def sealed(folder):
    names = [path.name for path in folder.iterdir() if path.name != "manifest.json"]
    files = {name: FileEntry.of(folder / name) for name in names}
    tiny_bundle("qwen3").manifest.model_copy(update={"files": files}).write(folder)
    return Bundle.open(folder)


def skd_run(folder, *arguments):
    command = [portable_runner(host_arch()), "run", "--bundle", folder, "--json", "--max-tokens=9"]
    return subprocess.run(
        [*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def test_a_build_checks_its_tables_and_writes_the_same_bytes_again(folder):
    assert not {REFUSED, UNCHECKED} & tiny_bundle("qwen3").manifest.details.keys()
    assert rebuilt(folder) == {}
    assert sealed(folder).manifest.files == tiny_bundle("qwen3").manifest.files


def test_a_template_that_prints_the_date_has_answers_for_any_day(folder):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y %S') }}" + CHAT_TEMPLATE)
    assert rebuilt(folder) == {}
    assert '"prompt":"2023 20' in (folder / "answers.table").read_text()


def test_a_template_that_the_board_lacks_still_runs_from_the_host_and_raw(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content | urlize }}")
    refused = rebuilt(folder)[REFUSED]
    assert list(refused) == ["template"] and "urlize" in refused["template"]
    with connect(sealed(folder)) as deployment:
        expected = generate(deployment, "Hello", max_tokens=9)
    done = skd_run(folder, "Hello")
    assert done.returncode == 1 and "urlize" in done.stderr and "skdeploy run" in done.stderr
    assert json.loads(skd_run(folder, "Hello", "--raw").stdout)["token_ids"] == expected.token_ids


@pytest.mark.parametrize("part", ["tokenizer", "template"])
def test_a_table_that_differs_from_the_host_is_refused(folder, monkeypatch, part):
    other = tiny_bundle("llama").folder / "tokenizer.table"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{{ '!' if tools }}")
    wrong = (other if part == "tokenizer" else folder / "template.table").read_bytes()
    monkeypatch.setattr(text_tables, f"compile_{part}", lambda _: wrong)
    refused = rebuilt(folder)[REFUSED]
    assert list(refused) == [part] and "differ from the host's" in refused[part]
    assert f"because of its {part}" in skd_run(sealed(folder).folder, "Hello").stderr


def test_the_self_test_finds_what_a_build_could_not_check(folder, monkeypatch):
    def no_checker():
        raise SkdeployError("no compiler")

    wrong = text_tables.compile_tokenizer(Prompter(tiny_bundle("llama").folder).tokenizer)
    monkeypatch.setattr(text_tables, "text_checker", no_checker)
    monkeypatch.setattr(text_tables, "compile_tokenizer", lambda _: wrong)
    assert rebuilt(folder) == {UNCHECKED: "no compiler"}
    deployment = connect(sealed(folder), check=False)
    with deployment, pytest.raises(SelfTestError, match="tokenizer: the board's ids differ"):
        self_test(deployment)


def test_the_board_applies_generation_config_as_the_host_does(folder):
    first = json.loads(skd_run(folder, "Hello").stdout)["token_ids"]
    config = {"repetition_penalty": 1.5, "begin_suppress_tokens": first[:1], "num_beams": 2}
    (folder / "generation_config.json").write_text(json.dumps(config | {"suppress_tokens": [7]}))
    assert rebuilt(folder) == {}
    with connect(sealed(folder), check=False) as deployment:
        for penalty, flags in [(None, []), (1, ["--repetition-penalty=1"])]:
            expected = generate(deployment, "Hello", max_tokens=9, repetition_penalty=penalty)
            result = json.loads(skd_run(folder, "Hello", *flags).stdout)
            assert result["token_ids"] == expected.token_ids != first
            assert result["warnings"] == expected.warnings != []


def test_a_table_of_another_release_is_refused(folder):
    shutil.copy(tiny_bundle().folder / "tokenizer.table", folder)
    assert "another size than its manifest" in skd_run(folder, "Hello").stderr
