"""What every pass has in common.

A pass is one step that native code can run. Its arrays are channels last. Each is either *data*, whose
first axis is the batch, or *whole*: a kernel or per-channel values, the same for every sample.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.options import Options
from .geometry import Shape

FLOAT_TYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def accumulator_type(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_half(dtype: Any) -> bool:
    return np.dtype(dtype).itemsize == 2


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype
    # How the results of several shards of the batch combine: side by side, added, or as rows of
    # count, mean and variance.
    kind: Literal["data", "sum", "moments", "whole"] = "data"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pass(abc.ABC):
    options: Options
    name: ClassVar[str]

    @abc.abstractmethod
    def data_operands(self) -> Sequence[bool]:
        """For each operand, whether its first axis is the batch."""

    @abc.abstractmethod
    def results(self, *operands: Any) -> list[Result]:
        """The results' types, from anything with a shape and a dtype."""

    @abc.abstractmethod
    def twin(self, *operands: Array) -> list[Array]:
        """The pass in plain JAX: its definition, and what runs wherever native code does not."""

    def stacked(self, size: int) -> "Pass":
        """This pass for `size` independent problems, laid side by side along the channels."""
        return self
