"""Runs candidates on the GPU, as ordinary jitted calls on memory from JAX's allocator.

Use it on one of `hardware.threads`. A trial's program makes its own random operands, so that a candidate
costs one compilation and holds no memory between its runs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._backends import hardware, native
from .._backends.protocol import Runner
from .._backends.table import BACKENDS
from .._base.errors import logger
from .._base.options import current_options
from .._passes.base import FLOAT_TYPES
from .._passes.problem import SizedPass
from . import turns
from .plan import Plan
from .search import Trial

Build = Callable[[Plan], Plan | None]

_THREADS = 16
_DIGEST_LENGTH = 256
_HEAD_START_NS = 250_000  # For the host to queue the candidate's kernels.
_NAME_BYTES = 256
_TIME = {"time": jax.ShapeDtypeStruct((2,), np.uint32)}  # Nanoseconds, in two words.
_WATCH_NS, _LEAST_PAUSE_NS = 5_000_000, 100_000  # A process's turn lasts about 2 ms.


class MemoryShortError(Exception):
    """Timing would not fit beside the caller's arrays."""


def _check_memory(problem: SizedPass, scratch: int) -> None:
    stats = hardware.cuda_device().memory_stats() or {}
    # The cuda_async allocator reports a limit of 0 unless it preallocates.
    free = (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)
    if 2 * problem.traffic + scratch > free:
        raise MemoryShortError


def _compile(function: Callable[..., Any], *operands: Any, x64: bool = False, tune: bool = False) -> Any:
    options: dict[str, Any] = {
        # A CUDA graph would be recorded anew for each run's buffers, and may reorder the clocks.
        "xla_gpu_enable_command_buffer": "",
        # No other process of a distributed job compiles this program.
        "xla_gpu_shard_autotuning": False,
    }
    if not tune:
        options["xla_gpu_autotune_level"] = 0
    here = jax.sharding.SingleDeviceSharding(hardware.cuda_device())
    with jax.enable_x64(x64):
        compiled = jax.jit(function, out_shardings=here).lower(*operands).compile(options)
    if compiler := native.compiler():
        compiler.wait()  # Otherwise the first run would, at the cost of the search's budget.
    return compiled


def _call(kernel: str, result: dict[str, Any], operands: dict[str, Array], **settings: float) -> Array:
    options = current_options()
    call = native.KernelCall(kernel, operands, result, settings, hardware.target(options))
    call.compile_ahead(0, options.cache_dir)
    return call(list(operands.values()))[0]


def _after(arrays: Sequence[Array]) -> dict[str, Array]:
    """Operands that only make a kernel wait for them."""
    return {f"after{i}": array for i, array in enumerate(arrays)}


def _noise(problem: SizedPass) -> list[Array]:
    """Operands. Those that hold indices or masks are zeros."""
    return [
        _call("noise", {"noise": operand}, {}, seed=seed, scale=scale)
        if operand.dtype in FLOAT_TYPES
        else jnp.zeros(operand.shape, operand.dtype)
        for seed, (operand, scale) in enumerate(zip(problem.operands, problem.typical_magnitudes))
    ]


def _digest(out: Array, *after: Array) -> Array:
    sums = jax.ShapeDtypeStruct((_DIGEST_LENGTH,), np.float32)
    return _call("digest", {"sums": sums}, {"data": out} | _after(after))


def _clock(delay: int, *after: Array) -> Array:
    return _call("clock", _TIME, _after(after), nanoseconds=delay)


@functools.cache
def _pause_finder(device: Any) -> Any:
    return _compile(lambda: _call("longest_pause", _TIME, {}, nanoseconds=_WATCH_NS))


def is_disturbed() -> bool:
    """Whether another process is using the GPU, which then stops our kernels to give it turns."""
    with turns.timing(), hardware.threads(1) as fresh_thread:
        pause = fresh_thread.submit(lambda: jax.device_get(_pause_finder(hardware.cuda_device())())).result()
    return bool(pause.view(np.uint64)[0] > _LEAST_PAUSE_NS)


def _seconds(clocks: Sequence[Array]) -> np.ndarray:
    """From each reading to the next."""
    return np.diff(np.concatenate(jax.device_get(clocks)).view(np.uint64)) * 1e-9


@dataclasses.dataclass
class _GpuTrial:
    plan: Plan
    run: Callable[[], Any]  # Gives the clock's readings and the results' digests.

    def digest(self) -> np.ndarray:
        return np.concatenate(jax.device_get(self.run()[1]))

    def seconds(self) -> float:
        return float(_seconds(self.run()[0])[0])


def _between_clocks(problem: SizedPass, plan: Plan, run: Runner) -> list[Trial]:
    """One program for all, so that neither Python nor the allocator comes between the clocks."""

    def timed() -> Any:
        operands = _noise(problem)
        start, operands = lax.optimization_barrier((_clock(_HEAD_START_NS, *operands), operands))
        results = run(*operands)
        end = _clock(0, start, *results)
        # The first row of moments is a count, which would outweigh all else.
        checked = [out[1:] if r.combine == "moments" else out for r, out in zip(problem.results, results)]
        return [start, end], [_digest(out, end) for out in checked if out.dtype in FLOAT_TYPES]

    try:
        return [_GpuTrial(plan, _compile(timed, x64=problem.dtype == np.float64, tune=plan.backend == "xla"))]
    except jax.errors.JaxRuntimeError as error:
        logger.info("%s: %s does not compile: %s", problem, plan, error)
        return []


def _heat(problem: SizedPass, fallback: Runner, plans: Sequence[Plan]) -> list[Trial]:
    if plans[0] == Plan("xla"):
        return whole(problem, fallback, plans)
    inner, backend = plans[0].problems(problem)[-1], BACKENDS[plans[0].backend]
    call = plans[0].inner(problem)
    workspace = max(plan.workspace for plan in plans)
    _check_memory(inner, workspace + backend.scratch_bytes(*call))
    stopwatch = backend.stopwatch(*call, workspace, _HEAD_START_NS)
    if stopwatch is None:
        runners = {plan: backend.runner(*call, plan.configuration, plan.workspace) for plan in plans}
        return [trial for plan, run in runners.items() for trial in _between_clocks(inner, plan, run)]

    def timed(name: Array) -> Any:
        clocks, out = stopwatch(name, *_noise(inner))
        return [clocks], [_digest(out)]

    names = [np.frombuffer(plan.configuration.encode().ljust(_NAME_BYTES, b"\0"), np.uint8) for plan in plans]
    run = _compile(timed, names[0], x64=inner.dtype == np.float64)
    on_gpu = jax.device_put(names, hardware.cuda_device())  # A transfer guard allows only explicit ones.
    return [_GpuTrial(plan, functools.partial(run, name)) for plan, name in zip(plans, on_gpu)]


def alone(problem: SizedPass, fallback: Runner, build: Build, plans: Sequence[Plan]) -> list[Trial]:
    """The back ends' calls without rewrites or separate epilogues, so XLA has no kernel to compile."""
    heats: dict[Plan, list[Plan]] = {}
    with hardware.threads(_THREADS) as pool:
        for plan in filter(None, pool.map(build, plans)):
            heats.setdefault(plan.heat, []).append(plan)
        return list(itertools.chain(*pool.map(functools.partial(_heat, problem, fallback), heats.values())))


def whole(problem: SizedPass, fallback: Runner, plans: Sequence[Plan]) -> list[Trial]:
    """Plans that are already built, with their rewrites and epilogues."""

    def prepare(plan: Plan) -> list[Trial]:
        _check_memory(problem, plan.workspace + plan.copied_bytes(problem))
        return _between_clocks(problem, plan, fallback if plan == Plan("xla") else plan.runner(problem))

    with hardware.threads(_THREADS) as pool:
        return list(itertools.chain(*pool.map(prepare, plans)))
