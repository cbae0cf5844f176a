"""Runs a test on the default route and, on a GPU, on each native route forced."""

import jax
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import cuda
from jax_cudnn_conv._tuning import choice

# The named problems for which cuDNN has no engine. Forcing it on them must raise.
WITHOUT_CUDNN_ENGINE = {
    "norm-elu-scaled-float64",
    "norm-rank-4-float64-first",
}


class Refused:
    """Stands in for a problem that its route cannot run."""

    def __init__(self, problem):
        self.problem = problem

    def check(self, **arrays):
        with pytest.raises(jcc.UnsupportedError, match="cuDNN"):
            self.problem.check(**arrays)


def forced(*routes):
    """Parameters for `implementation`: the default, then `routes`, which are skipped without a GPU."""
    natives = [pytest.param(route, marks=pytest.mark.gpu) for route in routes]
    return [pytest.param(None, id="default"), *natives]


def over_routes(prefix, problems, on_gpu=None):
    """Parametrises `problem` over a dictionary of named problems and the routes that support each.

    Those in `on_gpu` reach paths of the native code, and would only repeat the others on a CPU.
    """
    parameters = []
    for suffix, problem in (problems | (on_gpu or {})).items():
        name = f"{prefix}-{suffix}"
        marks = () if suffix in problems else pytest.mark.gpu
        parameters.append(pytest.param(problem, id=f"{name}-default", marks=marks))
        for route in problem.native_routes:
            bound = problem.but(implementation=route)
            if route == "cudnn" and name in WITHOUT_CUDNN_ENGINE:
                bound = Refused(bound)
            parameters.append(pytest.param(bound, id=f"{name}-{route}", marks=pytest.mark.gpu))
    return pytest.mark.parametrize("problem", parameters)


def prefer_kernel(name, monkeypatch):
    """Where that kernel of ours takes a pass, no other one does."""
    configurations = cuda.OwnKernels.configurations

    def preferred(*arguments):
        names = configurations(*arguments)
        return [name] if name in names else names

    monkeypatch.setattr(cuda.OwnKernels, "configurations", preferred)
    monkeypatch.setattr(choice, "_choose", choice._choose.__wrapped__)


def all_passes(geometry):
    """A convolution's result and both gradients, on our kernels."""

    def run(x, kernel, dy):
        y, pullback = jax.vjp(
            lambda *operands: jcc.conv(*operands, **geometry, implementation="cuda"), x, kernel
        )
        return y, *pullback(dy)

    return run
