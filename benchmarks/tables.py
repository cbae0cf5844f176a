"""Markdown tables from the benchmark's rows."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from benchmarks import headline, markdown
from benchmarks.results import Row
from benchmarks.speedups import PEERS, Entry, against_all, entries, is_wrong, ratio, speedup, speedups, value
from benchmarks.tasks import CONTENDERS, DEFAULT_CONTENDERS, FLAX, WARM_SETS

OPERATOR_SETS = ("dense", "transposed", "depthwise", "norm", "pools", "cliffs", "mixed", "unseen", "sweep")
WORST_SHOWN = 10
LABELS = {
    "jcc": "ours",
    "cudnn": "cuDNN forced",
    "cuda": "CUDA forced",
    "import": "the import alone",
    "layers": "our layers with `activation=`",
    "rewritten": "`ConvBatchNorm`",
    "inplace": "in place",
    "heuristic": '`search="heuristic"`',
    "as_a100": "as on an A100",
    "as_l4": "as on an L4",
    "step": "`accelerate(step)`",
    "mixed": "`dtype=jnp.bfloat16`",
    "xla": "XLA",
    "conv_fusion": "Flax with XLA's fusion",
    "torch": "PyTorch",
    "compile": "`torch.compile`",
}
NETWORK_LABELS = LABELS | {"jcc": "`accelerate(model)`", "xla": "Flax"}


def _cell(entry: Entry, contender: str, field: str = "ms") -> str:
    row = entry.get(contender, {})
    if "error" in row and field not in row:
        return "unsupported" if _unsupported(row) else "failed"
    return "wrong" if is_wrong(row) else markdown.number(row.get(field))


def _unsupported(row: Row) -> bool:
    return row["contender"] in ("cudnn", "cuda") and row["error"].startswith("UnsupportedError")


def _floor(entry: Entry, contender: str = "jcc") -> float:
    """One for all who compute in the same type."""
    return next(row["floor_ms"] for who, row in entry.items() if (who == "mixed") == (contender == "mixed"))


def _worst(cases: dict[str, Entry]) -> dict[str, Entry]:
    """Those that are slowest beside PyTorch, and those that are furthest from the floor."""
    by_peer = sorted(cases, key=lambda name: speedup(cases[name], "jcc") or 0)
    by_floor = sorted(cases, key=lambda name: ratio(_floor(cases[name]), value(cases[name], "jcc")) or 0)
    return {name: cases[name] for name in by_peer[:WORST_SHOWN] + by_floor[:WORST_SHOWN]}


def operator_table(rows: Sequence[Row], set_name: str) -> str:
    cases = entries(rows, set_name)
    return markdown.table(
        [
            {
                f"{set_name} (ms)": name,
                "route": entry.get("jcc", {}).get("route", ""),
                **{LABELS.get(who, who): _cell(entry, who) for who in CONTENDERS},
                "floor": markdown.number(_floor(entry)),
                "ours / floor": markdown.times(ratio(value(entry, "jcc"), _floor(entry))),
                "vs XLA": markdown.times(speedup(entry, "jcc", ["xla"])),
                "vs PyTorch": markdown.times(speedup(entry, "jcc", ["torch"])),
            }
            for name, entry in (_worst(cases) if set_name == "sweep" else cases).items()
        ]
    )


def operator_summary(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    def summary(reduce: Callable[[list[float]], float], gains: list[float]) -> str:
        return markdown.times(reduce(gains) if gains else None)

    lines = []
    for set_name in OPERATOR_SETS:
        cases = entries(rows, set_name).values()
        for who in contenders:
            if gains := speedups(cases, who):
                hardest = [gain for entry in cases if (gain := against_all(entry, who))]
                count = str(len(gains)) + f" of {len(cases)}" * (len(gains) < len(cases))
                lines.append(
                    {
                        "geometric mean": set_name if who == "jcc" else f"{set_name}, {LABELS.get(who, who)}",
                        "cases": count
                        + f" ({len(hardest)} with both peers)" * (0 < len(hardest) < len(gains)),
                        "vs XLA": summary(geometric_mean, speedups(cases, who, ["xla"])),
                        "vs PyTorch": summary(geometric_mean, speedups(cases, who, ["torch"])),
                        "vs fastest peer": summary(geometric_mean, hardest),
                        "worst vs XLA": summary(min, speedups(cases, who, ["xla"])),
                        "worst vs PyTorch": summary(min, speedups(cases, who, ["torch"])),
                    }
                )
    return markdown.table(lines)


def network_summary(rows: Sequence[Row]) -> str:
    return markdown.table(
        [
            {
                "training step (ms)": f"`{name}`",
                NETWORK_LABELS["jcc"]: _cell(entry, "jcc"),
                NETWORK_LABELS["import"]: _cell(entry, "import"),
                **{NETWORK_LABELS[who]: _cell(entry, who) for who in PEERS},
                "vs Flax": markdown.times(speedup(entry, "jcc", FLAX)),
                "vs fastest peer": markdown.times(against_all(entry, "jcc")),
            }
            for name, entry in entries(rows, "networks").items()
        ]
    )


def network_table(rows: Sequence[Row], set_name: str) -> str:
    return markdown.table(
        [
            {
                "network": f"`{name}`",
                "written with": NETWORK_LABELS.get(who, who),
                "step (ms)": _cell(entry, who),
                "floor (ms)": markdown.number(_floor(entry, who)),
                "vs Flax": markdown.times(speedup(entry, who, FLAX)),
                "vs fastest peer": markdown.times(against_all(entry, who)),
                "temporaries (GiB)": markdown.number(value(entry, who, "gib")),
                "first result (s)": markdown.number(value(entry, who, "first_s")),
                "warm cache (s)": markdown.number(value(entry, who, "warm_first_s")),
            }
            for name, entry in entries(rows, set_name).items()
            for who in CONTENDERS
            if who in entry
        ]
    )


def wrapping_table(rows: Sequence[Row], set_name: str) -> str:
    return markdown.table(
        [
            {
                "step (ms)": name,
                NETWORK_LABELS["jcc"]: _cell(entry, "jcc"),
                "unwrapped": _cell(entry, "xla"),
                "gain": markdown.times(speedup(entry, "jcc")),
                # The peers compute in the model's own type, so this is compared with ours in that type.
                LABELS["mixed"]: _cell(entry, "mixed"),
                "further gain": markdown.times(speedup(entry, "mixed", ["jcc"])),
            }
            for name, entry in entries(rows, set_name).items()
        ]
    )


def simulation_table(rows: Sequence[Row]) -> str:
    """The networks that have run as on both of the earlier GPUs."""
    half, single = entries(rows, "networks"), entries(rows, "float32")
    return markdown.table(
        [
            {"bfloat16 / float32 (ms)": f"`{name}`"}
            | {
                LABELS[who]: f"{_cell(entry, who)} / {_cell(single.get(name, {}), who)}"
                for who in ("as_a100", "as_l4")
            }
            for name, entry in half.items()
            if {"as_a100", "as_l4"} <= entry.keys()
        ]
    )


def inplace_table(rows: Sequence[Row]) -> str:
    return markdown.table(
        [
            {
                name: NETWORK_LABELS[who],
                "step (ms)": _cell(entry, who),
                "time / not in place": markdown.times(ratio(value(entry, who), value(entry, "layers"))),
                "temporaries (GiB)": markdown.number(value(entry, who, "gib")),
                "memory / Flax's": markdown.times(
                    ratio(value(entry, who, "gib"), value(entry, "xla", "gib"))
                ),
            }
            for name, entry in entries(rows, "inplace").items()
            for who in DEFAULT_CONTENDERS["inplace"]
        ]
    )


def scaling_table(rows: Sequence[Row]) -> str:
    cases, lines = entries(rows, "scaling"), []
    for name, usual in cases.items():
        if tenfold := cases.get(name + "0"):
            line = {"ten times the batch": name}
            for field, title, unit in ("ms", "time", "ms"), ("gib", "memory", "GiB"):
                line[f"{title} ({unit})"] = f"{_cell(usual, 'jcc', field)} to {_cell(tenfold, 'jcc', field)}"
                line[f"{title} grows"] = markdown.times(
                    ratio(value(tenfold, "jcc", field), value(usual, "jcc", field))
                )
            lines.append(line)
    return markdown.table(lines)


def compile_table(rows: Sequence[Row]) -> str:
    searches = {"heuristic": "heuristic", "jcc": "auto", "exhaustive": "exhaustive"}
    return markdown.table(
        [
            {"compile time (s)": name}
            | {label: _cell(entry, who, "compile_s") for who, label in searches.items()}
            for name, entry in entries(rows, "compile").items()
        ]
    )


def first_result_table(rows: Sequence[Row]) -> str:
    """Sums over the operator cases that have all three times."""
    columns = {"ours, cold cache": ("jcc", "first_s"), "ours, warm cache": ("jcc", "warm_first_s")}
    columns["XLA"] = ("xla", "first_s")
    sets = {name: list(entries(rows, name).values()) for name in WARM_SETS if name in OPERATOR_SETS}
    sets["all"] = [entry for cases in sets.values() for entry in cases]
    lines = []
    for name, cases in sets.items():
        times = [[value(entry, *source) for source in columns.values()] for entry in cases]
        if complete := [each for each in times if all(each)]:
            totals = {title: markdown.number(sum(column)) for title, column in zip(columns, zip(*complete))}
            lines.append({"time to first result (s)": name, "cases": str(len(complete)), **totals})
    return markdown.table(lines)


def machine_line(machine: Row, rows: Sequence[Row]) -> str:
    names = {"jax": "JAX", "flax": "Flax", "torch": "PyTorch", "cudnn": "cuDNN", "driver": "driver"}
    versions = ", ".join(f"{label} {machine[name]}" for name, label in names.items() if machine.get(name))
    counts = sorted({row["jobs"] for row in rows if "jobs" in row})
    jobs = " to ".join(map(str, counts[:1] + counts[1:][-1:]))
    by_wall = sum(row.get("clock") == "wall" for row in rows if row["set"] in OPERATOR_SETS)
    return (
        f"Measured on {machine.get('device')}, {machine.get('date')}: {versions}. "
        f"Processes compiling at once: {jobs}, on {machine.get('cores')} cores."
        + f" Operator rows timed by the wall clock, for want of device events: {by_wall}."
        * bool(by_wall)
    )


def render(machine: Row, rows: Sequence[Row]) -> dict[str, str]:
    """Every table that has rows, by the name of its region in the docs."""
    variants = [who for who, contender in CONTENDERS.items() if contender.ours and who != "jcc"]
    tables = {
        **{name: operator_table(rows, name) for name in OPERATOR_SETS},
        "compile": compile_table(rows),
        "scaling": scaling_table(rows),
        "inplace": inplace_table(rows),
        "simulation": simulation_table(rows),
        "frameworks": wrapping_table(rows, "frameworks"),
        "public": wrapping_table(rows, "public"),
        "public-inference": wrapping_table(rows, "public-inference"),
        "first-result": first_result_table(rows),
        "networks": network_table(rows, "networks"),
        "float32": network_table(rows, "float32"),
        "inference": network_table(rows, "inference"),
        "float32-inference": network_table(rows, "float32-inference"),
        "forced-summary": operator_summary(rows, variants),
        "operator-summary": operator_summary(rows, ["jcc"]),
        "network-summary": network_summary(rows),
        "headline": headline.table(rows),
        "machine": machine_line(machine, rows),
    }
    return {name: text for name, text in tables.items() if text}


def faults(rows: Iterable[Row]) -> list[str]:
    """A line for each row that failed or disagrees. A forced route may lack a case."""
    lines = []
    for row in rows:
        who = f"{row['contender']} on {row['case']} ({row['set']})"
        if "error" in row and not _unsupported(row):
            lines.append(f"FAILED: {who}: {row['error']}")
        if "warm_error" in row:
            lines.append(f"FAILED: {who}, with a warm cache: {row['warm_error']}")
        if not row.get("agrees", True):
            lines.append(f"DISAGREES: {who} differs from the nearest peer by {row['difference']:.2g}")
    return lines
