"""Runs each of our tensor-core kernels, whether or not a search would choose it, against its twin."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from .._backends import cuda
from .._base.options import current_options
from .._passes.conv import ROLES, ConvPass
from .._passes.geometry import Axis, Geometry
from .._passes.problem import Problem

_GEOMETRY, _BATCH, _CHANNELS = Geometry.of([Axis(19, 3, 1, 1, 1), Axis(26, 3, 1, 1, 1)]), 3, (32, 80)


@dataclasses.dataclass(frozen=True)
class KernelCheck:
    problem: Problem
    configuration: str
    workspace: int

    def run(self) -> str:
        """Small whole numbers make every sum exact, so both sides must round to the same."""
        rng, pass_, types = np.random.default_rng(0), self.problem.pass_, self.problem.operands
        operands = [rng.integers(-3, 4, of.shape).astype(of.dtype) for of in types]
        run = cuda.OwnKernels().runner(pass_, types, self.configuration, self.workspace)
        (got,) = jax.device_get(jax.jit(run)(*operands))
        with jax.default_device(jax.devices("cpu")[0]):
            (expected,) = jax.device_get(pass_.cpu_twin(*operands))
        if wrong := np.count_nonzero(got != expected):
            raise AssertionError(f"{wrong} of {got.size} values are wrong")
        return "cuda"


def kernel_checks() -> Iterator[tuple[str, KernelCheck]]:
    """Those that this machine's GPU has."""
    for dtype in ("float32", "bfloat16"):
        for op in ROLES:
            pass_ = ConvPass(op=op, geometry=_GEOMETRY, options=current_options())
            problem = Problem(pass_, _BATCH, *_CHANNELS, jnp.dtype(dtype))
            for name, needs in cuda.offers(pass_, problem.operands).items():
                yield f"{name} {op}, {dtype}", KernelCheck(problem, name, needs.workspace)
