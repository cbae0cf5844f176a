"""Runs candidate plans on the GPU, as ordinary jitted calls on memory from JAX's allocator."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.errors import logger
from . import native
from .plan import Plan, route_of
from .problem import Problem
from .search import BATCH, Trial

_DIGEST_LENGTH = 256
_HEAD_START_NS = 250_000  # For the host to queue the candidate's kernels.


class MemoryShortError(Exception):
    """Timing would not fit beside the caller's arrays."""


def _noise(shape: Sequence[int], seed: int) -> Array:
    """Uniform in [-1, 1), from a hash of the index, which compiles far faster than jax.random."""
    bits = lax.iota(np.uint32, math.prod(shape)).reshape(shape) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return (bits >> 8).astype(np.float32) * 2.0**-23 - 1


def _random_operands(problem: Problem) -> list[Array]:
    """Scaled so that results are of the order of 1, and an epilogue's terms show in them."""
    terms = problem.flops / 2 / math.prod(problem.results[0].shape)
    scales = [1.0, 3 / math.sqrt(max(terms, 1)), 1.0, 1.0]
    return [(_noise(o.shape, i) * scales[i]).astype(o.dtype) for i, o in enumerate(problem.operands)]


def _digest(out: Array, *moments: Array) -> Array:
    length = min(_DIGEST_LENGTH, out.size)
    chunks = jnp.pad(out.ravel(), (0, -out.size % length)).reshape(length, -1).astype(np.float32)
    sums = (chunks * _noise(chunks.shape, 9)).sum(1) / math.sqrt(chunks.shape[1])
    return jnp.concatenate([sums, *(rows[1:].ravel().astype(np.float32) for rows in moments)])


def _compile(
    function: Callable[..., Any], operands: Sequence[Any], x64: bool = False, tune: bool = False
) -> Any:
    with jax.enable_x64(x64), jax.default_device(native.cuda_device()):
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(o.shape, o.dtype) for o in operands))
        # A CUDA graph would be recorded anew for each run's buffers, and may reorder the clocks.
        options: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}
        if not tune:
            options["xla_gpu_autotune_level"] = 0
        return lowered.compile(options)


def _clock(delay: int, *after: Array) -> Array:
    words = jax.ShapeDtypeStruct((2,), np.uint32)
    return native.call("clock", [words], after, {"delay": np.int64(delay)})[0]


def _between_clocks(run: Callable[..., Sequence[Array]], *operands: Array) -> Any:
    """One program for all, so that neither Python nor the allocator comes between the clocks."""
    start, operands = lax.optimization_barrier((_clock(_HEAD_START_NS), operands))
    results = run(*operands)
    return results, (start, _clock(0, *results))


@dataclasses.dataclass
class _GpuTrial:
    plan: Plan
    run: Callable[[], Any]
    summarise: Any

    def digest(self) -> np.ndarray:
        return jax.device_get(self.summarise(*self.run()[0]))

    def seconds(self) -> float:
        start, end = (int(words.view(np.uint64)[0]) for words in jax.device_get(self.run()[1]))
        return (end - start) * 1e-9


class Bench:
    """Use it on a fresh thread, which has none of the caller's trace, mesh or options."""

    def __init__(self, problem: Problem, build: Callable[[Plan], Plan | None]) -> None:
        self._problem, self._build = problem, build
        self._compile = functools.partial(_compile, x64=problem.dtype == np.float64)
        self._operands: list[Array] = []
        self._summarise: Any = None
        if self._free_bytes() < 3 * problem.bytes():
            raise MemoryShortError

    @staticmethod
    def _free_bytes() -> float:
        stats = native.cuda_device().memory_stats() or {}
        # The cuda_async allocator reports a limit of 0 unless it preallocates.
        return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)

    def _executable(self, candidate: Plan) -> tuple[Plan, Any] | None:
        problem, plan = self._problem, self._build(candidate)
        if plan is None:
            return None
        if 3 * problem.bytes() + plan.workspace + plan.copied_bytes(problem) > self._free_bytes():
            raise MemoryShortError
        try:
            timed = functools.partial(_between_clocks, route_of(plan, problem).run)
            return plan, self._compile(timed, problem.operands, tune=plan.route == "xla")
        except jax.errors.JaxRuntimeError as error:
            logger.info("%s: %s does not compile: %s", problem, plan, error)
            return None

    def prepare(self, plans: Sequence[Plan]) -> list[Trial]:
        problem = self._problem
        with concurrent.futures.ThreadPoolExecutor(BATCH) as pool:
            executables = pool.map(self._executable, plans)
            if not self._operands:
                make = pool.submit(self._compile, functools.partial(_random_operands, problem), [])
                self._summarise = self._compile(_digest, problem.results)
                self._operands = make.result()()
            ready = list(filter(None, executables))
        return [
            _GpuTrial(plan, functools.partial(run, *self._operands), self._summarise) for plan, run in ready
        ]
