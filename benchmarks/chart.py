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
    rows = [row for row in first_table() if row["`pullback`"]][::-1]
    ratios = [float(row["Ratio"]) for row in rows]
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["Workload"] for row in rows], ratios, color="#2b6cb0")
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=-32, color="white")
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xlabel("Generated gradient's time over the expert's backward kernel (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=120)


if __name__ == "__main__":
    main()
