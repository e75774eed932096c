"""Draws the README's chart from the first table of speeds in docs/performance.md.

    python -m benchmarks.chart

It times nothing. Run it after changing that table.
"""

from collections.abc import Iterator
from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"
MODEL = "SmolLM2-135M"
TITLE = f"{MODEL}, in tokens a second, on two cores of an x86-64 machine (Zen 3)"
PANELS = {"q8 decode": "8-bit decode", "q4 decode": "4-bit decode", "q8 prefill": "8-bit prefill"}

OURS, PEERS, INK = "#0b6bcb", "#aab2bd", "#1f2328"
MARGIN, NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR = 16, 170, 210, 155
FIRST_ROW, ROW_HEIGHT, BAR_HEIGHT = 68, 24, 17


def read_speeds() -> dict[str, dict[str, int]]:
    """Returns each panel's speeds on two threads, by engine."""
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    table = takewhile(bool, dropwhile(lambda line: not line.startswith(f"| {MODEL} |"), lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-2]] for line in table)
    cells = {task: dict(zip(header[1:], speeds, strict=True)) for task, *speeds in rows}
    return {
        panel: {engine: int(x.split("/")[1].replace(",", "")) for engine, x in cells[task].items()}
        for task, panel in PANELS.items()
    }


def label(x: float, y: float, text: object, is_bold: bool = False) -> str:
    weight = ' font-weight="bold"' if is_bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{escape(str(text))}</text>'


def draw_panel(left: int, title: str, speeds: dict[str, int]) -> Iterator[str]:
    yield label(left, FIRST_ROW - 10, title)
    for row, speed in enumerate(speeds.values()):
        top, length = FIRST_ROW + row * ROW_HEIGHT, LONGEST_BAR * speed / max(speeds.values())
        size, colour = f'width="{length:.0f}" height="{BAR_HEIGHT}"', PEERS if row else OURS
        yield f'<rect x="{left}" y="{top}" {size} fill="{colour}"/>'
        yield label(left + length + 6, top + BAR_HEIGHT - 4, f"{speed:,}", row == 0)


def draw() -> str:
    """Returns the SVG, which has a background so that it can be read on a dark page."""
    panels = read_speeds()
    engines = list(next(iter(panels.values())))
    width = NAMES_WIDTH + len(panels) * PANEL_WIDTH
    height = FIRST_ROW + len(engines) * ROW_HEIGHT + MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="{INK}">',
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
        label(MARGIN, MARGIN + 10, TITLE, is_bold=True),
    ]
    for row, engine in enumerate(engines):
        parts.append(label(MARGIN, FIRST_ROW + row * ROW_HEIGHT + BAR_HEIGHT - 4, engine, row == 0))
    for column, (title, speeds) in enumerate(panels.items()):
        parts += draw_panel(NAMES_WIDTH + column * PANEL_WIDTH, title, speeds)
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(draw(), "utf-8")
