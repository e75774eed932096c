"""The manual's links, chart and output are true. test_packaging.py runs its first commands."""

import re
import shlex

import pytest

from benchmarks import chart
from tests.support.bundles import smollm2_bundle
from tests.support.command import skdeploy
from tests.support.manual import BLOCK, README, ROOT, blocks, commands

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *MANUAL]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each link within the project."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_lists_every_page():
    assert set(MANUAL) <= {target for target, _ in links(README)}


def test_the_pages_that_the_code_names_exist():
    folders = ("benchmarks", "boards", "deploy", "examples", "export")
    sources = (path for name in folders for path in (ROOT / name).rglob("*"))
    texts = (
        path.read_text("utf-8") for path in sources if path.suffix in (".py", ".c", ".h", ".sh")
    )
    named = set(re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", "".join(texts)))
    assert "docs/runner.md" in named
    for path, _, anchor in (name.partition("#") for name in named):
        assert ROOT / path in MANUAL
        assert not anchor or anchor in anchors(ROOT / path), path


def test_the_chart_shows_the_performance_pages_figures():
    assert chart.CHART.read_text("utf-8") == chart.draw(), "Run `python -m benchmarks.chart`."


def test_the_readmes_test_command_is_the_one_that_ci_runs():
    [command] = [line for line in commands(README) if "pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()


def test_the_readme_shows_what_the_real_model_prints(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "skdeploy.toml").write_text(
        f"bundle = '{smollm2_bundle().folder}'\nmax_tokens = 32"
    )
    [console] = blocks(README, "console")
    examples = re.findall(r"\$ skdeploy (.*)\n(.*)", console)
    assert len(examples) == console.count("$") > 0
    for arguments, shown in examples:
        printed = skdeploy(*shlex.split(arguments), cwd=tmp_path).stdout
        assert printed.startswith(shown.removesuffix("…") if "…" in shown else f"{shown}\n")
