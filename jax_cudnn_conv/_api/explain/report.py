"""What `explain` returns, and how it prints."""

import dataclasses
from collections.abc import Mapping, Sequence

_MOST_TOTALS = 8  # Of what is left, so that the advice is on the first screen.


@dataclasses.dataclass(frozen=True)
class Row:
    operation: str
    shapes: str
    route: str
    engine: str
    workspace: int
    reason: str
    layer: str = ""  # Where the framework names its layers.


@dataclasses.dataclass(frozen=True)
class Leftover:
    """Work that XLA runs in one layer, forwards and backwards."""

    what: str
    layer: str
    share: float  # Of the step's memory traffic, from 0 to 1. It is an estimate.
    reason: str


def _table(lines: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[str(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _section(title: str, lines: Sequence[Sequence[object]]) -> str:
    return f"{title}\n{_table(lines, '  ')}" if lines else ""


def _counted(totals: Mapping[tuple[str, str], int]) -> list[Sequence[object]]:
    return [(f"{count} x", *key) for key, count in totals.items()]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    rows: tuple[Row, ...]
    # How many chains there are, by their links and their strategy.
    fused: Mapping[tuple[str, str], int] = dataclasses.field(default_factory=dict, hash=False)
    # How many layers XLA runs, by their kind and the reason.
    left: Mapping[tuple[str, str], int] = dataclasses.field(default_factory=dict, hash=False)
    # How many convolutions and dense products there are, by their kind and their operands' type.
    types: Mapping[tuple[str, str], int] = dataclasses.field(default_factory=dict, hash=False)

    # How many convolutions run as our passes with nothing fused, by their kind and the reason.
    rerouted: Mapping[tuple[str, str], int] = dataclasses.field(default_factory=dict, hash=False)
    leftovers: tuple[Leftover, ...] = ()  # The largest share comes first.
    advice: str = ""  # The one change that would gain the most, if we know of any.

    def __repr__(self) -> str:
        sections = [
            _section("Fused, and by which strategy:", _counted(self.fused)),
            _section("Left to XLA, with its share of the memory traffic, and why:", self._left_by_share()),
            _section("Rerouted with nothing fused, and why:", _counted(self.rerouted)),
            self.advice and f"Next: {self.advice}",
            _section("Products, and their types:", _counted(self.types)),
            _section(
                "XLA's work in each layer:",
                [(f"{part.share:5.1%}", part.layer, part.what, part.reason) for part in self.leftovers],
            ),
            self._passes(),
        ]
        return "\n\n".join(filter(None, sections))

    def _left_by_share(self) -> list[Sequence[object]]:
        shares = dict.fromkeys(self.left, 0.0)
        for part in self.leftovers:
            shares[part.what, part.reason] = shares.get((part.what, part.reason), 0) + part.share
        ranked = sorted(shares, key=lambda key: -shares[key])
        lines: list[Sequence[object]] = [
            (f"{self.left[key]} x" if key in self.left else "", key[0], f"{shares[key]:4.0%}", key[1])
            for key in ranked[:_MOST_TOTALS]
        ]
        if rest := ranked[_MOST_TOTALS:]:
            lines.append(
                ("", f"{len(rest)} more kinds", f"{sum(map(shares.__getitem__, rest)):4.0%}", "see below")
            )
        return lines

    def _passes(self) -> str:
        if not self.rows:
            return "The function has no operations of jax_cudnn_conv."
        columns = [field.name for field in dataclasses.fields(Row)]
        if not any(row.layer for row in self.rows):
            columns.remove("layer")
        return _table([columns, *([getattr(row, name) for name in columns] for row in self.rows)])
