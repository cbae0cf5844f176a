"""The README's table and chart: each network in the ways that users run it, beside the fastest peer."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks import markdown
from benchmarks.results import Row
from benchmarks.speedups import entries, speedup, value


class Use(NamedTuple):
    title: str
    sets: tuple[str, ...]
    contender: str


class Outcome(NamedTuple):
    ms: float
    gain: float


USES = (
    Use("training", ("float32", "public"), "jcc"),
    Use("with `dtype=jnp.bfloat16`", ("float32", "public"), "mixed"),
    Use("inference in bfloat16", ("inference", "public-inference"), "jcc"),
)
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": geometric_mean,
    "median": median,
    "worst": min,
}


def outcomes(rows: Sequence[Row], use: Use) -> dict[str, Outcome]:
    """Of each network that both we and a peer have run."""
    return {
        name: Outcome(ms, gain)
        for set_name in use.sets
        for name, entry in entries(rows, set_name).items()
        if (ms := value(entry, use.contender)) and (gain := speedup(entry, use.contender))
    }


def columns(rows: Sequence[Row]) -> dict[str, dict[str, Outcome]]:
    return {use.title: found for use in USES if (found := outcomes(rows, use))}


def networks(by_use: dict[str, dict[str, Outcome]]) -> list[str]:
    return list(dict.fromkeys(name for column in by_use.values() for name in column))


def table(rows: Sequence[Row]) -> str:
    def cell(outcome: Outcome | None) -> str:
        return f"{markdown.number(outcome.ms)} ({markdown.times(outcome.gain)})" if outcome else ""

    by_use = columns(rows)
    lines = {
        f"`{name}`": {title: cell(column.get(name)) for title, column in by_use.items()}
        for name in networks(by_use)
    }
    for label, summarise in SUMMARIES.items() if by_use else ():
        lines[f"**{label}**"] = {
            title: markdown.times(summarise([outcome.gain for outcome in column.values()]))
            for title, column in by_use.items()
        }
    return markdown.table([{"ms (gain)": label, **cells} for label, cells in lines.items()])
