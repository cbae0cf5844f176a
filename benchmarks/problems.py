"""The three kinds of case, with the least work that each needs. Shapes are channels last."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.networks import Layers, Tensor

Shape = tuple[int, ...]
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Work(NamedTuple):
    """One pass over the data. `flops` counts a TF32 operation as two of a half type."""

    flops: float
    bytes: float


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    is_kernel: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def spread(self) -> float:
        return math.prod(self.shape[:-1]) ** -0.5 if self.is_kernel else 1.0

    @property
    def channels_first_axes(self) -> Shape:
        last = len(self.shape) - 1
        if self.is_kernel:
            return (last, last - 1, *range(last - 1))
        return (0, last, *range(1, last)) if last else (0,)


@dataclass(frozen=True)
class Conv:
    """A convolution or a transposed one, with all of its gradients unless `forward_only`."""

    name: str
    batch: int
    size: Shape
    cin: int
    cout: int
    k: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False
    dtype: str = "bfloat16"
    channels_first: bool = False
    activation: str | None = None  # Comes with a bias.
    forward_only: bool = False
    valid: bool = False
    per_sample: bool = False  # A kernel gradient for each sample, by vmap.
    xla_seconds: float = 3  # Roughly how long XLA compiles, so that slow cases start first.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.cin > 1

    @property
    def padding(self) -> int:
        if self.valid or self.k == self.stride:
            return 0
        return (self.k - self.stride) // 2 if self.transposed else self.dilation * (self.k - 1) // 2

    @property
    def inputs(self) -> list[Operand]:
        channels = (self.cout, self.cin) if self.transposed else (self.cin // self.groups, self.cout)
        x = Operand((self.batch, *self.size, self.cin), self.dtype)
        kernel = Operand((self.k,) * len(self.size) + channels, self.dtype, is_kernel=True)
        return [x, kernel, Operand((self.cout,), self.dtype)] if self.activation else [x, kernel]

    @property
    def output(self) -> Operand:
        reach = self.dilation * (self.k - 1) + 1 - 2 * self.padding
        if self.transposed:
            size = [(d - 1) * self.stride + reach for d in self.size]
        else:
            size = [(d - reach) // self.stride + 1 for d in self.size]
        return Operand((self.batch, *size, self.cout), self.dtype)

    def work(self) -> list[Work]:
        x, kernel, *_ = self.inputs
        positions = math.prod((x if self.transposed else self.output).shape[:-1])
        one_pass = Work(positions * kernel.bytes, x.bytes + kernel.bytes + self.output.bytes)
        return [one_pass] * (1 if self.forward_only else 3)

    def tiny(self) -> "Conv":
        cin, cout = min(self.cin, 8), min(self.cout, 8)
        groups = cin if self.groups == self.cin else min(self.groups, 2)
        k, stride = (self.k, self.stride) if self.k <= 16 else (4, 2) if self.transposed else (5, 1)
        size = tuple(min(d, 8) for d in self.size)
        return replace(self, batch=2, size=size, cin=cin, cout=cout, groups=groups, k=k, stride=stride)


@dataclass(frozen=True)
class Norm:
    """Batch norm in training, an optional residual and ReLU, with all of their gradients."""

    name: str
    shape: Shape
    residual: bool = False
    dtype: str = "bfloat16"

    activation = "relu"
    channels_first = False
    forward_only = False
    xla_seconds = 2

    @property
    def inputs(self) -> list[Operand]:
        vector = Operand(self.shape[-1:], "float32")
        return [self.output, vector, vector] + [self.output] * self.residual

    @property
    def output(self) -> Operand:
        return Operand(self.shape, self.dtype)

    def work(self) -> list[Work]:
        return [Work(0, self.output.bytes)] * (10 if self.residual else 8)

    def tiny(self) -> "Norm":
        return replace(self, shape=tuple(min(d, 8) for d in self.shape))


@dataclass(frozen=True)
class Network:
    """One bfloat16 training step: mean squared error, and SGD with momentum on float32 parameters."""

    name: str
    apply: Callable[[Layers, Tensor], Tensor]
    shape: Shape
    xla_seconds: float
    torch_gib: float  # Roughly what PyTorch needs, which unlike XLA cannot tell before it runs.

    def work(self) -> list[Work]:
        """The convolutions alone. The first one has no gradient for its input."""
        layers = ShapeLayers()
        self.apply(layers, self.shape)
        return layers.work[1:]

    def tiny(self) -> "Network":
        _, *size, channels = self.shape
        side = 48 if len(size) == 2 else 16
        return replace(self, shape=(2, *(min(d, side) for d in size), min(channels, 8)))


class ShapeLayers(Layers):
    """Follows shapes through a network and notes each convolution's work."""

    def __init__(self) -> None:
        self.work: list[Work] = []

    def _run(self, conv: Conv) -> Shape:
        self.work += conv.work()
        return conv.output.shape

    def conv(self, x: Shape, features: int, k: int, stride: int = 1, groups: int = 1) -> Shape:
        return self._run(Conv("", x[0], x[1:-1], x[-1], features, k, stride, groups))

    def conv_transpose(self, x: Shape, features: int, k: int, stride: int) -> Shape:
        return self._run(Conv("", x[0], x[1:-1], x[-1], features, k, stride, transposed=True))

    def norm(self, x: Shape, activation: str | None, residual: Shape | None = None) -> Shape:
        return x

    def max_pool(self, x: Shape) -> Shape:
        return (x[0], x[1] // 2, x[2] // 2, x[3])

    def concatenate(self, a: Shape, b: Shape) -> Shape:
        return (*a[:-1], a[-1] + b[-1])

    def classify(self, x: Shape) -> Shape:
        return x


Operator = Conv | Norm
Case = Operator | Network


def floor_ms(case: Case, tflops: float, terabytes: float) -> float:
    """The time that each pass would take at the card's peak arithmetic or bandwidth, summed."""
    return sum(max(work.flops / tflops, work.bytes / terabytes) for work in case.work()) / 1e9
