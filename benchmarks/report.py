"""Rewrites the docs' tables and chart from the benchmark's JSON.

A page marks a table's place with `<!-- benchmark: NAME -->` and `<!-- /benchmark -->`, on lines of their own.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.results import Row

ROOT = Path(__file__).parent.parent
REGION = re.compile(r"^(<!-- benchmark: (\S+) -->\n).*?(^<!-- /benchmark -->)", re.DOTALL | re.MULTILINE)
BARS = {
    "xla": ("Flax", "#9aa0a6"),
    "torch": ("PyTorch", "#f0a35e"),
    "compile": ("torch.compile", "#c8553d"),
    "jcc": ("Flax with jcc.accelerate", "#1a73e8"),
}


def fill_regions(page: str, texts: Mapping[str, str]) -> str:
    def fill(region: re.Match[str]) -> str:
        if region[2] not in texts:
            raise ValueError(f"the results have no table {region[2]!r}, only {', '.join(texts)}")
        return f"{region[1]}\n{texts[region[2]]}\n\n{region[3]}"

    return REGION.sub(fill, page)


def draw_chart(machine: Row, rows: Sequence[Row]) -> Figure:
    """Each contender's speed on each network, as a multiple of the fastest peer's."""
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    axes, legend = figure.subplots(), {}
    networks = {
        name: e for name, e in tables.entries(rows, "networks").items() if tables.speedups([e], "jcc")
    }
    for position, entry in enumerate(networks.values()):
        gains = {who: each[0] for who in BARS if (each := tables.speedups([entry], who))}
        for index, (who, gain) in enumerate(gains.items()):
            label, colour = BARS[who]
            legend[label] = bar = axes.bar(
                position + 0.2 * (index - (len(gains) - 1) / 2), gain, 0.19, color=colour
            )
            if who == "jcc":
                axes.bar_label(bar, fmt="%.2fx", padding=2, size=9, weight="bold")
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(networks)), list(networks), size=8.5)
    axes.margins(x=0.01, y=0.1)
    axes.set(title=f"One training step on {machine.get('device')}", ylabel="speed / fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(legend.values(), legend.keys(), loc="upper left", ncols=4, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=ROOT / "benchmarks/h100.json")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder with README.md and docs/")
    args = parser.parse_args(argv)
    try:
        results = json.loads(args.results.read_text())
        texts = tables.render(results["machine"], results["rows"])
        pages = [args.root / "README.md", *(args.root / "docs").glob("*.md")]
        filled = {page: fill_regions(page.read_text(), texts) for page in pages}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for page, text in filled.items():
        page.write_text(text)
    draw_chart(results["machine"], results["rows"]).savefig(args.root / "docs/performance.png", dpi=120)
    for fault in tables.faults(results["rows"]):
        print(fault)


if __name__ == "__main__":
    main()
