"""Times this package beside XLA, Flax and PyTorch, checks that their results agree, and writes JSON."""

import argparse
import contextlib
import datetime
import importlib.util
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import schedule, tables
from benchmarks.results import Results
from benchmarks.sets.cases import case_sets
from benchmarks.tasks import CONTENDERS, DEFAULT_CONTENDERS, Task, select


def make_parser() -> argparse.ArgumentParser:
    epilog = ["contenders:"] + [f"  {name:11} {who.description}" for name, who in CONTENDERS.items()]
    epilog += ["", "sets:"] + [f"  {name:11} {' '.join(who)}" for name, who in DEFAULT_CONTENDERS.items()]
    epilog += ["", "The package's options come from its JAX_CUDNN_CONV_* environment variables."]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--sets", nargs="+", choices=DEFAULT_CONTENDERS, metavar="SET", help="default: all")
    add("--cases", nargs="+", default=(), metavar="TEXT", help="only cases whose name contains a TEXT")
    add("--contenders", nargs="+", choices=CONTENDERS, default=(), metavar="WHO", help="default: by set")
    add("--output", type=Path, default=Path("out/benchmark.json"), help="extended if it exists (%(default)s)")
    add("--resume", action="store_true", help="skip the rows that the output already has")
    add("--seed", type=int, default=0, help="draws the unseen set and the sweep")
    add("--jobs", type=int, default=1, help="processes that compile at once; measurements are never shared")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop after so long")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="give up a case after so long")
    add("--no-warm", action="store_true", help="skip the second start, in which networks are timed best")
    add("--profile", action="store_true", help="store each case's kernels and explanation")
    add("--tiny", action="store_true", help="shrink every case, to try the benchmark without a GPU")
    add("--tflops", type=float, default=798, help="the card's bfloat16 rate, for floors (H100: %(default)s)")
    add("--terabytes", type=float, default=3.0, help="its bandwidth per second (H100: %(default)s)")
    return parser


def choose_tasks(args: argparse.Namespace) -> list[Task]:
    sets = {
        name: [case.tiny() if args.tiny else case for case in cases]
        for name, cases in case_sets(args.seed).items()
        if not args.sets or name in args.sets
    }
    tasks = select(sets, args.cases, args.contenders)
    if not args.contenders and not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so it is left out.", file=sys.stderr)
        return [task for task in tasks if CONTENDERS[task.contender].framework != "torch"]
    return tasks


def describe_card(results: Results) -> float:
    """Records the driver, and gives the GiB that the workers may share."""
    if not shutil.which("nvidia-smi"):
        return math.inf
    query = [
        "nvidia-smi",
        "--id=0",
        "--format=csv,noheader,nounits",
        "--query-gpu=driver_version,memory.total",
    ]
    driver, total_mib = subprocess.check_output(query, text=True).split(",")
    results.describe({"driver": driver})
    return 0.85 * float(total_mib) / 1024


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.deadline
    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {args.jobs}")
    if not (tasks := choose_tasks(args)):
        parser.error("no case matches these --sets, --cases and --contenders")
    results = Results(args.output, args.tflops, args.terabytes, args.profile)
    draw = {"tiny": args.tiny} | (
        {"seed": args.seed} if any(task.set in ("unseen", "sweep") for task in tasks) else {}
    )
    for name, value in draw.items():
        if results.machine.get(name, value) != value:
            parser.error(f"{args.output} was made with another --{name}: choose another --output")
    tasks = [task for task in tasks if not (args.resume and results.has(task))]
    options = {name: value for name, value in os.environ.items() if name.startswith("JAX_CUDNN_CONV_")}
    today = datetime.date.today().isoformat()
    results.describe({"date": today, "cores": os.cpu_count(), "options": options, **draw})
    with contextlib.closing(results):
        gib = describe_card(results)
        settings = schedule.Settings(args.jobs, deadline, args.timeout, gib, not args.no_warm, args.profile)
        unfinished = schedule.run(tasks, results, settings)
    for text in tables.render(results.machine, results.rows).values():
        print(text, end="\n\n")
    faults = tables.faults(results.rows)
    print(*faults, f"{len(tasks) - len(unfinished)} of {len(tasks)} rows ran; see {args.output}", sep="\n")
    return 1 if faults or unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
