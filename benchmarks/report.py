"""Rewrites the docs' tables and chart from the benchmark's JSON.

A page marks a table's place with `<!-- benchmark: FILE NAME -->` and `<!-- /benchmark -->`, on lines of their
own. FILE is that of the results without its suffix, so no table mixes two files.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import headline, tables
from benchmarks.results import Row

ROOT = Path(__file__).parent.parent
RECORDED = [ROOT / "benchmarks/h200.json", ROOT / "benchmarks/h200-simulated.json"]
REGION = re.compile(r"^(<!-- benchmark: (\S+ \S+) -->\n).*?(^<!-- /benchmark -->)", re.DOTALL | re.MULTILINE)
COLOURS = ("#1a73e8", "#f0a35e", "#34a853")


def fill_regions(page: str, texts: Mapping[str, str]) -> str:
    def fill(region: re.Match[str]) -> str:
        if region[2] not in texts:
            raise ValueError(f"the results have no table {region[2]!r}, only {', '.join(texts)}")
        return f"{region[1]}\n{texts[region[2]]}\n\n{region[3]}"

    return REGION.sub(fill, page)


def draw_chart(machine: Row, rows: Sequence[Row]) -> Figure:
    """The headline table's gains. The scale is logarithmic, since some are tenfold."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    axes, by_use = figure.subplots(), headline.columns(rows)
    names, width = headline.networks(by_use), 0.8 / len(by_use)
    for index, ((title, column), colour) in enumerate(zip(by_use.items(), COLOURS)):
        shift = width * (index - (len(by_use) - 1) / 2)
        positions = [names.index(name) + shift for name in column]
        heights = [outcome.gain - 1 for outcome in column.values()]
        axes.bar(positions, heights, width, bottom=1, color=colour, label=title.replace("`", ""))
    axes.set_yscale("log", base=2)
    axes.yaxis.set(major_formatter="{x:g}x", minor_locator=NullLocator())
    axes.grid(axis="y", color="#e0e0e0")
    axes.set_xticks(range(len(names)), names, size=8.5, rotation=35, ha="right", rotation_mode="anchor")
    axes.margins(x=0.01, y=0.15)
    title = f"jcc.accelerate(model) on {machine.get('device')}"
    axes.set(title=title, ylabel="speed / fastest peer's", axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", ncols=len(by_use), frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=RECORDED, help="default: those of the docs")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder with README.md and docs/")
    args = parser.parse_args(argv)
    try:
        files = {path.stem: json.loads(path.read_text()) for path in args.results}
        texts = {
            f"{file} {name}": text
            for file, results in files.items()
            for name, text in tables.render(results["machine"], results["rows"]).items()
        }
        pages = [args.root / "README.md", *(args.root / "docs").glob("*.md")]
        filled = {page: fill_regions(page.read_text(), texts) for page in pages}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for page, text in filled.items():
        page.write_text(text)
    for results in files.values():
        if headline.columns(results["rows"]):
            draw_chart(results["machine"], results["rows"]).savefig(
                args.root / "docs/performance.png", dpi=120
            )
        for fault in tables.faults(results["rows"]):
            print(fault)


if __name__ == "__main__":
    main()
