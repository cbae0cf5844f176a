"""One description of the layers that can run together:

    y = pool(gate(activation(norm(conv(prologue(upsample(concatenate(inputs)))) + bias) + residual)))

Any link may be missing. The activation may be any elementwise program, with further operands.
The public functions and `fuse` both build chains, and a strategy runs one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base.options import Options
from .._passes.activations import IDENTITY, Activation
from .._passes.base import has_symbolic_size
from .._passes.conv import ConvPass, Epilogue
from .._passes.geometry import Shape
from .._passes.pool import MaxPool, SumPool
from .norms import Norm

# From the sum over each sample's pixels, (N, C), and its parameters to a factor of that shape.
Gate = Callable[[Array, Any], Array]


@dataclasses.dataclass(frozen=True)
class Prologue:
    """The norm and activation of the layer before, which the convolution applies as it loads its input."""

    norm: Norm | None
    activation: Activation
    # The chain returns what it loads as well, for a skip connection, whose gradient dgrad can then add.
    hands_on: bool = False
    # A pass of its own applies it and the result is kept, so only the norm's sums are joined.
    is_stored: bool = False
    follows_relu: bool = False  # The norm's last pass back goes on through a ReLU that has made its input.

    is_applied = False  # What the convolution loads has not been through the activation.

    @property
    def normalises(self) -> bool:
        return self.norm is not None

    def describe(self) -> list[Any]:
        return [self.norm and self.norm.name, self.activation and self.activation.name]


@dataclasses.dataclass(frozen=True)
class GramBefore:
    """A whole Gram layer, which joins the next convolution since its way back needs that dgrad's sums.

    Its result is stored. Forwards, the convolution applies at most its activation.
    """

    conv: ConvPass
    norm: Norm
    activation: Activation
    has_residual: bool
    hands_on: bool = False  # As for a prologue.

    normalises = False  # The convolution does not.

    @property
    def is_applied(self) -> bool:
        """Whether the Gram layer applies the activation, so that dgrad finds its slope from its result."""
        return self.activation.is_idempotent

    def describe(self) -> list[Any]:
        return [
            "conv",
            self.norm.name,
            self.has_residual and "residual",
            self.activation and self.activation.name,
        ]


@dataclasses.dataclass(frozen=True)
class BlockEnd:
    """A norm with a residual and a ReLU or a ReLU6, whose result is stored.

    The next convolution's dgrad adds a skip connection's gradient, and goes back through the activation.
    """

    norm: Norm
    activation: Activation
    hands_on: bool = False  # As for a prologue.

    is_applied = True
    normalises = False

    def describe(self) -> list[Any]:
        return [self.norm.name, "residual", self.activation.name]


LayerBefore = Prologue | GramBefore | BlockEnd


@dataclasses.dataclass(frozen=True)
class Chain:
    """What is known while tracing. A gate needs a norm, and a pool follows neither a gate nor a residual."""

    options: Options
    upsampling: Shape | None = None  # How often each pixel is repeated, along each axis.
    conv: ConvPass | None = None  # fprop or dgrad, without an epilogue.
    norm: Norm | None = None
    activation: Activation = IDENTITY
    gate: Gate | None = None
    pool: MaxPool | SumPool | None = None
    prologue: LayerBefore | None = None  # Only before an fprop of one input, without upsampling.
    measures: Norm | None = None  # A later chain's norm, whose moments this one takes of its result.
    hands_on: bool = False  # Its input where a strategy `can_hand_on`, or else its activation's.
    # It ends the convolution's epilogue, before any norm. Its output gives its slope.
    early_activation: Activation = IDENTITY
    # After an early activation, the activation proper only masks pixels, by its one further operand.
    masks_by: Literal["product", "where"] | None = None

    def without(self, *links: str) -> "Chain":
        return dataclasses.replace(self, **{link: getattr(Chain, link) for link in links})

    def with_epilogue(self, operands: "Operands", activation: Activation) -> ConvPass:
        """The convolution with its bias and residual, this activation, and the moments that it measures."""
        assert self.conv
        epilogue = Epilogue.of(operands.x.dtype, operands.bias, operands.residual, activation)
        if self.measures:
            epilogue = dataclasses.replace(epilogue, moments=True, per_sample=self.measures.per_sample)
        return dataclasses.replace(self.conv, epilogue=epilogue)

    def describe(self, operands: "Operands") -> str:
        early, residual = self.early_activation, None if operands.residual is None else "residual"
        norm = self.norm and self.norm.name
        links = [
            "concatenation" if len(operands.inputs) > 1 else None,
            "upsampling" if self.upsampling else None,
            *(self.prologue.describe() if self.prologue else ()),
            self.conv and ("conv" if self.conv.op == "fprop" else "transposed conv"),
            None if operands.bias is None else "bias",
            *((residual, early.name, norm) if early else (norm, residual)),
            self.activation and self.activation.name,
            self.gate and "gate",
            self.pool and self.pool.name.replace("_", " "),
        ]
        return ", ".join(link for link in links if isinstance(link, str))


class Operands(NamedTuple):
    """Images are channels last, and have one type. So has the kernel, unless the passes round it."""

    inputs: Sequence[Array]  # Several stand for their concatenation along the channels.
    kernel: Array | None = None
    bias: Array | None = None  # Only without a norm, whose coefficients can hold one.
    norm: Any = None  # The norm's parameters, as any pytree.
    mask: Array | None = None  # False leaves a value out of the moments.
    residual: Array | None = None
    gate: Any = None  # The gate's parameters.
    prologue: Any = None  # Its `Operands`, without inputs.
    measured: Array | None = None  # The input's moments, if an earlier chain has measured them.
    activation: Array | None = None  # The rows of its operands, after any that a norm's coefficients hold.
    # Its last operands: images, and values for each pixel. Some may be boolean.
    further: tuple[Array, ...] = ()

    @property
    def x(self) -> Array:
        (x,) = self.inputs
        return x

    @property
    def is_symbolic(self) -> bool:
        """As under `jax.export`, where no rule can go by a size."""
        return has_symbolic_size([self.x])

    def after_conv(self, z: Array, measured: Array | None = None) -> "Operands":
        return self._replace(inputs=[z], kernel=None, prologue=None, measured=measured)


class Outcome(NamedTuple):
    parts: Sequence[Array]  # Of y, along the channels. Only a norm of several inputs gives several.
    moments: Array | None = None  # Of the norm's input, on this device. They have gradients.
    statistics: Any = None  # What the norm reports. It has no gradient.
    measured: Array | None = None  # The moments that the chain measures. They have none either.
    prologue_moments: Array | None = None
    x: Array | None = None  # What the chain or its prologue hands on.

    @property
    def y(self) -> Array:
        return self.parts[0] if len(self.parts) == 1 else jnp.concatenate(self.parts, -1)


RunChain = Callable[[Chain, Operands], Outcome]

# While this is true, a chain that ends before its activation stays open to what follows it. It is part of
# jit's cache key.
open_ends = jax.make_user_context(False)
