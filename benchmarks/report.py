"""Rewrites the docs' tables and chart from the benchmark's JSON.

A page marks a table's place with `<!-- benchmark: NAME -->` and `<!-- /benchmark -->`, on lines of their own.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.results import Row

ROOT = Path(__file__).parent.parent
REGION = re.compile(r"^(<!-- benchmark: (\S+) -->\n).*?(^<!-- /benchmark -->)", re.DOTALL | re.MULTILINE)
BARS = {
    "xla": ("XLA / Flax", "#9aa0a6"),
    "torch": ("PyTorch", "#f0a35e"),
    "compile": ("torch.compile", "#c8553d"),
}
BARS["jcc"] = ("jax_cudnn_conv", "#1a73e8")


def fill_regions(page: str, texts: Mapping[str, str]) -> str:
    def fill(region: re.Match[str]) -> str:
        if region[2] not in texts:
            raise ValueError(f"the results have no table {region[2]!r}, only {', '.join(texts)}")
        return f"{region[1]}\n{texts[region[2]]}\n\n{region[3]}"

    return REGION.sub(fill, page)


def with_most_peers(cases: Sequence[tables.Entry]) -> list[tables.Entry]:
    """A case that lacks the fastest peer would flatter the mean."""
    counts = [sum(bool(tables.value(entry, peer)) for peer in tables.PEERS) for entry in cases]
    return [entry for entry, count in zip(cases, counts) if count == max(counts)]


def draw_chart(machine: Row, rows: Sequence[Row]) -> Figure:
    """Each contender's speed as a multiple of the fastest peer's."""
    panels = {
        "Training step": {name: [entry] for name, entry in tables.entries(rows, "networks").items()},
        "Operators, forward and gradients (geometric mean)": {
            name: with_most_peers(list(cases.values()))
            for name in tables.OPERATOR_SETS
            if (cases := tables.entries(rows, name))
        },
    }
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    legend = {}
    for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items()):
        groups = {name: group for name, group in panel.items() if tables.speedups(group, "jcc")}
        for position, group in enumerate(groups.values()):
            gains = {who: each for who in BARS if (each := tables.speedups(group, who))}
            for index, (who, each) in enumerate(gains.items()):
                label, colour = BARS[who]
                offset = 0.2 * (index - (len(gains) - 1) / 2)
                legend[label] = bar = axes.barh(position + offset, geometric_mean(each), 0.19, color=colour)
                axes.bar_label(
                    bar, fmt="%.2f", padding=2, size=8, weight="bold" if who == "jcc" else "normal"
                )
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.set_yticks(range(len(groups)), list(groups))
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set(title=title, xlabel=f"speed / fastest peer shown, on {machine.get('device')}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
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
