"""Seeded inputs that every process and framework can rebuild, and the comparison of their results."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from benchmarks.problems import AnyNetwork, Case, Conv, Operand, Operator, Shape

PERIOD = 262_147  # A prime, so that no row or channel repeats another.
SAMPLE_SIZE = 256
Samples = Sequence[Sequence[float]]


@cache
def noise(seed: int) -> np.ndarray:
    """Normal values, which the device repeats to fill an operand of any size."""
    return np.random.default_rng(seed).standard_normal(PERIOD, np.float32)


def arguments(case: Operator) -> list[Operand]:
    """The output's cotangent and the inputs. An argument's position is its seed."""
    return [case.output, *case.inputs]


def results(case: Operator) -> list[Operand]:
    """The output and the inputs' gradients."""
    return [case.output] if case.forward_only else arguments(case)


def sample_positions(shape: Shape) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.integers(size, size=SAMPLE_SIZE) for size in shape)


def difference(samples: Samples, expected: Samples) -> float:
    """The largest relative error of any result, without the worst hundredth of its elements.

    Where rounding moves a value across ReLU's kink, two right gradients differ entirely.
    """
    errors = []
    for got, want in zip(samples, expected, strict=True):
        gaps = np.sort(np.abs(np.subtract(got, want)))
        kept = gaps[: gaps.size - gaps.size // 100]
        errors.append(np.linalg.norm(kept) / np.linalg.norm(want) if np.isfinite(gaps).all() else np.inf)
    return float(np.array(errors).max())


def tolerance(case: Case) -> float:
    """A few bfloat16 roundings. Flipped ReLUs add up to more, as does XLA's bfloat16 sum for a bias."""
    if isinstance(case, AnyNetwork) and case.dtype == "float32":
        return 0.02  # Its products round to TF32, which has three more bits.
    return 0.02 if isinstance(case, Conv) and not case.activation else 0.1
