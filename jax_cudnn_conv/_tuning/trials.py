"""Runs candidates on the GPU, as ordinary jitted calls on memory from JAX's allocator.

Use it on a fresh thread, which has none of the caller's trace, mesh or options.
"""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .._backends import native
from .._base.errors import logger
from .._passes.problem import Problem
from .plan import CUDNN_ROUTES, Plan, route_of
from .search import BATCH, Trial

Build = Callable[[Plan], Plan | None]

_DIGEST_LENGTH = 256
_HEAD_START_NS = 250_000  # For the host to queue the candidate's kernels.
_NAME_BYTES = 256


class MemoryShortError(Exception):
    """Timing would not fit beside the caller's arrays."""


def _check_memory(problem: Problem, scratch: int) -> None:
    stats = native.cuda_device().memory_stats() or {}
    # The cuda_async allocator reports a limit of 0 unless it preallocates.
    if 3 * problem.bytes() + scratch > (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0):
        raise MemoryShortError


def _compile(problem: Problem, function: Callable[..., Any], *operands: Any, tune: bool = False) -> Any:
    with jax.enable_x64(problem.dtype == np.float64), jax.default_device(native.cuda_device()):
        # A CUDA graph would be recorded anew for each run's buffers, and may reorder the clocks.
        options: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}
        if not tune:
            options["xla_gpu_autotune_level"] = 0
        return jax.jit(function).lower(*operands).compile(options)


def _random_operands(problem: Problem) -> list[Array]:
    """Scaled so that results are of the order of 1, and an epilogue's terms show in them."""
    _check_memory(problem, 0)
    terms = problem.flops / 2 / math.prod(problem.results[0].shape)
    scales = np.array([1, 3 / math.sqrt(max(terms, 1)), 1, 1])

    def make() -> list[Array]:
        return [
            native.call("noise", [operand], [], {"seed": np.int64(i), "scale": scales[i]})[0]
            for i, operand in enumerate(problem.operands)
        ]

    return _compile(problem, make)()


def _digest(out: Array, *after: Array) -> Array:
    return native.call("digest", [jax.ShapeDtypeStruct((_DIGEST_LENGTH,), np.float32)], [out, *after], {})[0]


def _clock(delay: int, *after: Array) -> Array:
    words = jax.ShapeDtypeStruct((2,), np.uint32)
    return native.call("clock", [words], after, {"delay": np.int64(delay)})[0]


def _between_clocks(run: Callable[..., Sequence[Array]], *operands: Array) -> Any:
    """One program for all, so that neither Python nor the allocator comes between the clocks."""
    start, operands = lax.optimization_barrier((_clock(_HEAD_START_NS), operands))
    out, *moments = run(*operands)
    end = _clock(0, start, out, *moments)
    return [start, end], _digest(out, end), moments


@dataclasses.dataclass
class _GpuTrial:
    plan: Plan
    run: Callable[[], Any]  # Gives the clocks, the first result's digest, and any moments.

    def digest(self) -> np.ndarray:
        _, sums, moments = jax.device_get(self.run())
        return np.concatenate([sums, *(rows[1:].ravel() for rows in moments)])

    def seconds(self) -> float:
        start, end = np.concatenate(jax.device_get(self.run()[0])).view(np.uint64)
        return int(end - start) * 1e-9


def of_engines(problem: Problem, build: Build, plans: Sequence[Plan]) -> list[Trial]:
    """cuDNN's call alone, for plans that differ only in their engine. XLA has no kernel to compile."""
    inner, route = plans[0].problems(problem)[-1], CUDNN_ROUTES[plans[0].route]
    with concurrent.futures.ThreadPoolExecutor(BATCH) as pool:
        building = pool.map(build, plans)
        operands = _random_operands(inner)
        built = list(filter(None, building))
    if not built:
        return []
    workspace = max(plan.workspace for plan in built)
    _check_memory(inner, workspace)

    def timed(*operands: Array) -> Any:
        results = [jax.ShapeDtypeStruct((4,), np.uint32), *route.buffers(inner)]
        attributes = {"graph": route.graph(inner), "delay": np.int64(_HEAD_START_NS)}
        clocks, out, *_ = native.call("cudnn_trial", results, operands, attributes, workspace)
        return [clocks], _digest(out), []

    names = [np.frombuffer(plan.engine.encode().ljust(_NAME_BYTES, b"\0"), np.uint8) for plan in built]
    run = _compile(inner, timed, names[0], *inner.operands)
    return [_GpuTrial(plan, functools.partial(run, name, *operands)) for plan, name in zip(built, names)]


def of_plans(problem: Problem, plans: Sequence[Plan]) -> list[Trial]:
    """Whole plans, already built, with their rewrites and epilogues. Each costs a compilation."""

    def executable(plan: Plan) -> Any:
        _check_memory(problem, plan.workspace + plan.copied_bytes(problem))
        try:
            timed = functools.partial(_between_clocks, route_of(plan, problem).run)
            return _compile(problem, timed, *problem.operands, tune=plan.route == "xla")
        except jax.errors.JaxRuntimeError as error:
            logger.info("%s: %s does not compile: %s", problem, plan, error)
            return None

    with concurrent.futures.ThreadPoolExecutor(BATCH) as pool:
        runs = list(pool.map(executable, plans))
    operands = _random_operands(problem)
    return [_GpuTrial(plan, functools.partial(run, *operands)) for plan, run in zip(plans, runs) if run]
