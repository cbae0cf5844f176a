"""Times a step by the wall clock or by the device's own record of its kernels."""

import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

WINDOW_SECONDS = 0.03
Run = Callable[[int], object]  # Runs so many steps and waits for the device.


class Event(NamedTuple):
    name: str
    start_ms: float
    end_ms: float


Trace = Callable[[Callable[[], object]], list[Event]]  # What the GPU ran during a call.


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def busy_ms(events: Iterable[Event]) -> float:
    """The length of the union of the events' intervals: overlap counts once, and gaps not at all."""
    total, reached = 0.0, -math.inf
    for event in sorted(events, key=lambda event: event.start_ms):
        total += max(0.0, event.end_ms - max(reached, event.start_ms))
        reached = max(reached, event.end_ms)
    return total


def kernel_table(events: Sequence[Event], steps: int) -> list[dict[str, Any]]:
    """Each kernel's time and calls in one step, longest first. XLA's numbered fusions are merged."""
    times = defaultdict(list)
    for event in events:
        times[re.sub(r"([_.]\d+)+$", "", event.name)[:300]].append(event.end_ms - event.start_ms)
    rows = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [{"name": name, "ms": round(sum(ms) / steps, 4), "calls": len(ms) / steps} for name, ms in rows]


def time_operator(run: Run, trace: Trace) -> dict[str, Any]:
    """The device's work per step, so that a peer's launch overhead is not counted against it."""
    once = seconds(run, 1)
    if once < 0.25:  # The first step also allocates. A very long one is warm-up enough.
        once = seconds(run, 2) / 2
    steps = max(1, min(30, int(WINDOW_SECONDS / once)))
    if steps > 1:
        run(steps)
    if events := trace(lambda: run(steps)):
        return {"ms": busy_ms(events) / steps, "clock": "device", "kernels": kernel_table(events, steps)}
    return {"ms": 1e3 * seconds(run, steps) / steps, "clock": "wall"}


def time_network(run: Run, trace: Trace | None) -> dict[str, Any]:
    """The median of five runs of several steps, by the wall clock, as a training loop sees it."""
    run(1)
    steps = max(1, min(30, math.ceil(0.3 / seconds(run, 1))))
    row = {"ms": 1e3 * statistics.median(seconds(run, steps) for _ in range(5)) / steps, "clock": "wall"}
    return {**row, "kernels": kernel_table(trace(lambda: run(1)), 1)} if trace else row
