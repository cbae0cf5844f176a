"""The pass that joins batch norm's last one with the gradients of a depthwise convolution before it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from .activations import Activation
from .base import Pass, Result
from .conv import ConvPass
from .norm import BackwardApply

# Kernel sizes with their strides. Others are bound by arithmetic or by registers, and gain nothing.
_WINDOWS = {(3, 1), (3, 2), (5, 2)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthwiseBackward(Pass):
    """(dy, z, vectors, sums, x, kernel) -> dx, dkernel, where z is the convolution's result."""

    name = "depthwise_norm_backward"
    conv: ConvPass
    activation: Activation

    @staticmethod
    def applies(conv: ConvPass, x: Any, kernel: Any) -> bool:
        geometry, channels = conv.geometry, x.shape[-1]
        return (
            geometry.groups == channels == kernel.shape[-1]
            and channels % 2 == 0
            and geometry.square_window in _WINDOWS
            and x.dtype.itemsize <= 4
            and conv.options.implementation in (None, "cuda")
        )

    def data_operands(self) -> Sequence[bool]:
        return [True, True, False, False, True, False]

    def results(self, *operands: Any) -> list[Result]:
        *_, x, kernel = operands
        return [Result(x.shape, x.dtype), Result(kernel.shape, kernel.dtype, "sum")]

    def stacked(self, size: int) -> "DepthwiseBackward":
        return dataclasses.replace(self, conv=self.conv.stacked(size))

    def apart(self, run: Callable[..., Sequence[Array]], *operands: Array) -> list[Array]:
        """As three passes, each given to `run` with its operands."""
        *norm_operands, x, kernel = operands
        (dz,) = run(BackwardApply(activation=self.activation, options=self.options), *norm_operands)
        return [*run(self.conv.bare("dgrad"), dz, kernel), *run(self.conv.bare("wgrad"), x, dz)]

    def twin(self, *operands: Array) -> list[Array]:
        def run(pass_: Pass, *operands: Array) -> list[Array]:
            return pass_.twin(*operands, widen=True) if isinstance(pass_, ConvPass) else pass_.twin(*operands)

        return self.apart(run, *operands)
