"""The policy of a timed search: its budget, what it drops, and which result it believes."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from .._base.errors import logger
from .plan import CUDNN_ROUTES, Plan

BATCH = 16  # Candidates that are built side by side.
_ROUNDS = 5
_DROP_BEYOND = 1.5  # Times the best, after two rounds.
_TOO_SLOW_TO_REPEAT = 0.05
_WORST_CASE = 100  # A run cannot be stopped, so the budget must have room for a candidate this much slower.
_MOST_RESERVED = 1.0  # Seconds of such room. Or a slow first candidate would end the search, and win.
_MARGIN = 0.98  # A later candidate must beat an earlier one by more than noise.
_TOLERANCE = 0.05
_LEAST_OVERHEAD, _MOST_OVERHEAD = 0.7, 2.5  # Times its estimate.
_LEAST_HEATS = 2
_PROGRESS_SECONDS = 5.0


class Trial(Protocol):
    plan: Plan

    def digest(self) -> np.ndarray:
        """Runs once, and returns sums that depend on every element of the result."""

    def seconds(self) -> float:
        """Runs again, and returns the device's time for one run."""


Prepare = Callable[[Sequence[Plan]], list[Trial]]  # Leaves out the plans that cannot run.


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.max(np.abs(a - b)) <= _TOLERANCE * np.sqrt(np.mean(np.square(b))))


def _trusted(digests: dict[Plan, np.ndarray]) -> list[Plan]:
    """The largest set that agrees with one of its members. A tie goes to the earlier candidate."""
    camps = ([plan for plan, digest in digests.items() if _agree(digest, own)] for own in digests.values())
    return max(camps, key=len, default=[])


def fastest(
    name: str,
    plans: Sequence[Plan],
    prepare: Prepare,
    budget: float,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Plan, float] | None:
    """The best plan and its time."""
    deadline = clock() + budget
    times: dict[Plan, float] = {}
    digests: dict[Plan, np.ndarray] = {}

    def best() -> float:
        return min(times.values(), default=0.0)

    def out_of_time() -> bool:
        return bool(times) and clock() + min(_WORST_CASE * best(), _MOST_RESERVED) > deadline

    for start in range(0, len(plans), BATCH):
        if out_of_time():
            break
        began = clock()
        trials, live = prepare(plans[start : start + BATCH]), []
        if not times:  # Compiling was the dear part, so what it made gets time to run.
            deadline = max(deadline, clock() + min(clock() - began, budget / 2))
        for trial in trials:
            if out_of_time():
                break
            digests[trial.plan] = trial.digest()
            times[trial.plan] = trial.seconds()
            if times[trial.plan] < _TOO_SLOW_TO_REPEAT:
                live.append(trial)
        for _ in range(_ROUNDS - 1):
            for trial in live:
                times[trial.plan] = min(times[trial.plan], trial.seconds())
            live = [trial for trial in live if times[trial.plan] <= _DROP_BEYOND * best()]

    trusted, winner = _trusted(digests), None
    for plan, seconds in times.items():
        logger.debug("%s: %.1f us with %s", name, seconds * 1e6, plan)
        if plan not in trusted:
            logger.warning("%s: rejected %s, whose result disagrees with the others'", name, plan)
        elif winner is None or seconds < _MARGIN * winner[1]:
            winner = plan, seconds
    return winner


def in_two_stages(
    name: str,
    heats: Sequence[Sequence[Plan]],
    engines: Prepare,
    whole: Prepare,
    overhead: Callable[[Plan], float],
    budget: float,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Plan, float] | None:
    """Times each form's engines alone, which is cheap, and then as whole plans the winners that are close."""
    deadline = clock() + budget / 2
    bounds: dict[Plan, tuple[float, float]] = {}
    for heat in heats:
        if heat[0].route not in CUDNN_ROUTES:
            bounds[heat[0]] = 0, math.inf
            continue
        if len(bounds) >= _LEAST_HEATS and clock() > deadline:
            continue
        if winner := fastest(f"{name}, cuDNN alone", heat, engines, budget / 2, clock):
            plan, seconds = winner
            extra = overhead(plan)
            bounds[plan] = seconds + _LEAST_OVERHEAD * extra, seconds + _MOST_OVERHEAD * extra
    bar = min((most for _, most in bounds.values()), default=0)
    finalists = [plan for plan, (least, _) in bounds.items() if least <= bar]
    if len(finalists) == 1:
        return finalists[0], bounds[finalists[0]][0]
    return fastest(name, finalists, whole, budget / 2, clock)


class Progress:
    """Writes a line to stderr for every few seconds spent tuning, so that a long first call is no mystery."""

    def __init__(self) -> None:
        self._problems, self._seconds, self._reported = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._problems += 1
        self._seconds += seconds
        if self._seconds - self._reported >= _PROGRESS_SECONDS:
            self._reported = self._seconds
            print(
                f"jax_cudnn_conv: tuned {self._problems} convolution passes in {self._seconds:.0f} s so far; "
                "the results are cached",
                file=sys.stderr,
            )
