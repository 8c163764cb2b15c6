"""Draws docs/images/performance.svg from the gateway's table in docs/performance.md, so that the two cannot differ.

python bench/chart.py
"""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|`]+) \(`\w+`\) \|.*\| \**([\d,.]+)×\** \| ([\d,]+)× \|$", re.MULTILINE)
WIDTH, LEFT, TOP, ROW_HEIGHT, DECADES = 760, 250, 56, 26, 4
DECADE_WIDTH = (WIDTH - LEFT - 40) / DECADES
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #222 } .note { fill: #666 } .grid { stroke: #ddd }
.met { fill: #c2452d } .missed { fill: #dba79d } .target { stroke: #222; stroke-width: 2 }
"""


def x_of(ratio):
    return round(LEFT + math.log10(max(ratio, 1)) * DECADE_WIDTH, 1)


def grid(bottom):
    for decade in range(DECADES + 1):
        x = x_of(10**decade)
        yield f'<line class="grid" x1="{x}" x2="{x}" y1="{TOP - 6}" y2="{bottom}"/>'
        yield f'<text class="note" x="{x}" y="{bottom + 18}" text-anchor="middle">{10**decade:,}×</text>'


def bar(y, name, ratio, target):
    end, mark = x_of(ratio), x_of(target)
    yield f'<text x="{LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>'
    look = "met" if ratio >= target else "missed"
    yield f'<rect class="{look}" x="{LEFT}" y="{y + 1}" width="{end - LEFT:.1f}" height="17" rx="2"/>'
    yield f'<line class="target" x1="{mark}" x2="{mark}" y1="{y - 1}" y2="{y + 20}"/>'
    yield f'<text x="{max(end, mark) + 7}" y="{y + 14}">{ratio:,g}×</text>'


def main():
    found = ROW.findall((DOCS / "performance.md").read_text())
    rows = [(name, *(float(number.replace(",", "")) for number in numbers)) for name, *numbers in found]
    bottom = TOP + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 32}" width="{WIDTH}">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-weight="600">How many times faster or lighter than the better OpenClaw</text>',
        '<text class="note" x="12" y="40">Logarithmic. The black mark is the target.</text>',
        *grid(bottom),
        *(part for number, row in enumerate(rows) for part in bar(TOP + number * ROW_HEIGHT, *row)),
        "</svg>\n",
    ]
    (DOCS / "images/performance.svg").write_text("\n".join(parts))


if __name__ == "__main__":
    main()
