"""Draw docs/benchmarks.svg from the tables in docs/benchmarks.md. Nothing is measured here."""

import itertools
import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")

BLUE, ORANGE, GREEN, GREY = "#2f74d0", "#d9730d", "#2a9d78", "#8c959f"
# By the heading above a table: the panel's title, and the name and colour of each column drawn.
PANELS = {
    "Speed": ("convert", {"Default": ("default", BLUE), "`--xla`": ("--xla", ORANGE)}),
    "Engines": (
        "load, and its peers",
        {
            "`auto`": ("load", BLUE),
            "OpenVINO": ("OpenVINO", GREY),
            "ONNX Runtime": ("ONNX Runtime", GREEN),
        },
    ),
}
WIDTH, LABELS, AXIS = 400, 112, 250  # Of a panel, of its models' names and of its bars.
TOP, ROW, BAR = 76, 46, 12
# The chart brings its own background, since a site's theme need not be the system's.
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 }
.small { font-size: 11px }
.paper { fill: #fff }
line { stroke: #d8dee4 }
line.original { stroke: #57606a }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .paper { fill: #0d1117 }
  line { stroke: #30363d }
  line.original { stroke: #9198a1 }
}
"""


def rows_at_batch_1(page, heading):
    """Of the first table under a heading, each as a dict of cells."""
    lines = page.split(f"\n## {heading}\n")[1].splitlines()
    table = next(group for found, group in itertools.groupby(lines, _is_row) if found)
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    rows = (dict(zip(names, row, strict=True)) for row in rows)
    return [row for row in rows if row["Batch"] == "1" and row["Model"] != "Geometric mean"]


def _is_row(line):
    return line.startswith("|")


def speedup(cell):
    return float(re.search(r"([\d.]+)x", cell)[1])


def text(x, y, words, kind="", anchor="start"):
    return f'<text x="{x:g}" y="{y:g}" class="{kind}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height}" fill="{colour}"/>'


def panel(title, columns, rows, most, bottom):
    yield text(16, 26, title, "title")
    for index, (name, colour) in enumerate(columns.values()):
        yield box(16 + 88 * index, 38, 10, 10, colour)
        yield text(31 + 88 * index, 47, name)
    for tick in range(most + 1):
        x, kind = LABELS + AXIS * tick / most, "original" if tick == 1 else ""
        yield f'<line x1="{x:g}" x2="{x:g}" y1="{TOP - 14}" y2="{bottom}" class="{kind}"/>'
        yield text(x, bottom + 15, f"{tick}x", "small", "middle")
    for place, row in enumerate(rows):
        middle = TOP + ROW * place + BAR
        yield text(LABELS - 8, middle + 4, row["Model"], anchor="end")
        for index, (column, (_, colour)) in enumerate(columns.items()):
            y, value = middle + BAR * (index - len(columns) / 2), speedup(row[column])
            length, note = round(AXIS * value / most, 1), "*" * ("refuses" in row[column])
            yield box(LABELS, y, length, BAR - 1, colour)
            yield text(LABELS + length + 4, y + BAR - 2.5, f"{value:.2f}{note}", "small")


def draw(page):
    panels = [(*PANELS[heading], rows_at_batch_1(page, heading)) for heading in PANELS]
    values = (speedup(row[c]) for _, columns, rows in panels for row in rows for c in columns)
    most = math.ceil(max(values))
    bottom = TOP + ROW * max(len(rows) for *_, rows in panels) - 8
    width, height = WIDTH * len(panels), bottom + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">',
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="6"/>',
    ]
    for index, one in enumerate(panels):
        parts += [f'<g transform="translate({WIDTH * index})">', *panel(*one, most, bottom), "</g>"]
    caption = "Speed-up over the original at batch 1. * The network alone, without decoding."
    return "\n".join([*parts, text(16, height - 12, caption, "small"), "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
