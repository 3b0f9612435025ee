"""Draws the README's chart from the first table of docs/performance.md.

python benchmarks/chart.py
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def first_table():
    paragraphs = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n\n")
    lines = next(paragraph for paragraph in paragraphs if paragraph.startswith("|")).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main():
    rows = [row for row in first_table() if row["Cost"]][::-1]
    ratios = [float(row["Ratio"]) for row in rows]
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    names = [row["Kernel"] + ("" if row["Against"] == "forward" else " *") for row in rows]
    bars = axes.barh(names, ratios, color="#2b6cb0")
    axes.bar_label(bars, [row["Ratio"] for row in rows], padding=3)
    axes.set_xlim(0, 1.1 * max(ratios))
    axes.set_xlabel("Cost over the forward, or (*) PyTorch's backward; lower is better")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=120)


if __name__ == "__main__":
    main()
