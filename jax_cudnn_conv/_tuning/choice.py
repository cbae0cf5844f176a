"""Chooses the plan of a convolution pass: from the cache, by timing, or by fixed rules."""

import concurrent.futures
import dataclasses
import functools
import itertools
import threading
import time
from typing import NamedTuple

import jax

from .._backends import native
from .._base.errors import UnsupportedError, logger
from .._passes.problem import Problem
from . import cache, forms, search, shortlist, trials
from .candidates import Candidates
from .plan import Plan

_one_search_at_a_time = threading.Lock()
_progress = search.Progress()


class Choice(NamedTuple):
    plan: Plan
    reason: str


def _by_rule(candidates: Candidates, reason: str) -> Choice:
    problem = candidates.problem
    for candidate in candidates.by_rule():
        if plan := candidates.built(candidate):
            return Choice(plan, reason)
    refusal = candidates.refusals[0] if candidates.refusals else "no rewrite fits within workspace_limit_mb"
    if forced := problem.options.implementation:
        raise UnsupportedError(f"implementation={forced!r} cannot run {problem}: {refusal}")
    if problem.options.deterministic:
        logger.warning(
            "%s runs on XLA, which is deterministic only with --xla_gpu_deterministic_ops", problem
        )
    logger.info("%s falls back to XLA: %s", problem, refusal)
    return Choice(Plan("xla"), refusal)


def _unfused(problem: Problem) -> Choice:
    plan, reason = choose(problem.bare())
    return Choice(dataclasses.replace(plan, fused=False), reason)


def _time(candidates: Candidates, heats: list[list[Plan]]) -> tuple[Plan, float] | None:
    problem = candidates.problem
    winner = search.in_two_stages(
        str(problem),
        heats,
        functools.partial(trials.of_engines, problem, candidates.built),
        functools.partial(trials.of_plans, problem),
        functools.partial(forms.overhead, problem),
        shortlist.budget_seconds(problem),
    )
    for plan in itertools.chain(*heats):
        if plan.fused and not (winner and dataclasses.replace(winner[0], workspace=0) == plan):
            candidates.forget(plan)
    return winner


def _by_timing(candidates: Candidates, gpu: native.Gpu) -> Choice:
    problem = candidates.problem
    if plan := cache.load(problem, gpu):
        return Choice(plan, "timed, from the cache")
    heats = shortlist.heats(candidates, _unfused(problem).plan if problem.pass_.epilogue else None)
    with _one_search_at_a_time, concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        start = time.monotonic()
        try:
            winner = fresh_thread.submit(_time, candidates, heats).result()
        except (trials.MemoryShortError, jax.errors.JaxRuntimeError) as error:
            short = isinstance(error, trials.MemoryShortError) or "RESOURCE_EXHAUSTED" in str(error)
            cause = "memory is short" if short else str(error)
            logger.warning("%s is not tuned: %s", problem, cause)
            return _by_rule(candidates, f"by rule: {cause}")
        _progress.add(time.monotonic() - start)
    if winner is None:
        return _by_rule(candidates, "by rule: no candidate could be timed")
    logger.info(
        "Tuned %s in %.1f s: %s takes %.1f us", problem, time.monotonic() - start, winner[0], winner[1] * 1e6
    )
    cache.store(problem, gpu, *winner)
    return Choice(winner[0], "timed")


def _untimed(candidates: Candidates, gpu: native.Gpu) -> Choice:
    """A fused engine is slow to build. A later process that knows it can build many at once."""
    problem = candidates.problem
    if plan := cache.load(problem, gpu):
        return Choice(plan, "by rule, from the cache")
    chosen = _by_rule(candidates, "by rule")
    if dataclasses.replace(chosen.plan, workspace=0) in candidates.compiled_at_runtime:
        cache.store(problem, gpu, chosen.plan, None)
    return chosen


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem) -> Choice:
    candidates, gpu, options = Candidates(problem), native.gpu(), problem.options
    # The processes of one job must compile the same program, so neither timing nor a cache may decide.
    fixed = options.search == "heuristic" or options.deterministic or jax.distributed.is_initialized()
    if gpu and not fixed and shortlist.worth_timing(candidates):
        return _by_timing(candidates, gpu)
    if problem.pass_.epilogue.moments and not candidates.own_kernel():
        return _unfused(problem)
    return _untimed(candidates, gpu) if gpu and not fixed else _by_rule(candidates, "by rule")
