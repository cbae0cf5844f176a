"""Runs several chains together where no backward pass needs the images between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._passes.base import accumulator_type
from .._passes.conv import ConvPass
from .._passes.joined.forward_only import GatedFprop, SqueezedFprop, WidenedDepthwise
from .._primitive.primitive import run_pass
from .._tuning import outlook
from . import labels
from .chain import Chain, Operands
from .strategies import fold, run_chain

STRATEGY = "forward only"


class Layer(NamedTuple):
    """A chain with its operands, or with anything of their types."""

    chain: Chain
    operands: Operands

    @property
    def is_one_pass(self) -> bool:
        """Whether it is an fprop with nothing but an epilogue."""
        chain, operands = self
        if not (chain.conv and chain.conv.op == "fprop" and len(operands.inputs) == 1):
            return False
        is_bare = chain.without("conv", "norm", "activation") == Chain(chain.options)
        is_fixed = not chain.norm or fold.supports(chain, operands)
        return is_bare and is_fixed and not chain.activation.operand_count

    @property
    def is_pointwise(self) -> bool:
        geometry = self.chain.conv and self.chain.conv.geometry
        return bool(self.is_one_pass and geometry and geometry.is_product)

    @property
    def is_depthwise(self) -> bool:
        kernel, conv = self.operands.kernel, self.chain.conv
        if not (self.is_one_pass and conv and kernel is not None):
            return False
        return kernel.shape[-2:] == (1, conv.geometry.groups) and conv.geometry.groups > 1

    def as_pass(self) -> tuple[ConvPass, list[Any]]:
        """With its operands after x."""
        chain, operands = self
        if chain.norm:
            return fold.as_pass(chain, operands)
        given = [v for v in (operands.kernel, operands.bias, operands.residual) if v is not None]
        return chain.with_epilogue(operands, chain.activation), given

    def as_types(self) -> tuple[ConvPass, list[Any]]:
        """The same with the types of all its operands, and without tracing."""
        chain, operands = self
        assert chain.conv and operands.kernel is not None
        given = [operands.x, operands.kernel, operands.bias, operands.residual]
        pass_ = chain.with_epilogue(operands, chain.activation)
        if chain.norm:
            vector = jax.ShapeDtypeStruct(operands.kernel.shape[-1:], accumulator_type(operands.x.dtype))
            given[2:3] = [vector, vector]  # type: ignore[list-item]
            pass_ = fold.with_epilogue(chain, operands)
        return pass_, [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in given if v is not None]


def squeezes(depthwise: Layer) -> bool:
    conv, types = depthwise.as_types()
    return outlook.has_kernel(SqueezedFprop(conv=conv, options=conv.options), *types)


def widens(widening: Layer, depthwise: Layer) -> bool:
    (first, of_first), (second, (wide, *of_second)) = widening.as_types(), depthwise.as_types()
    if first.epilogue.residual or first.options != second.options or wide.shape[-1] < of_first[0].shape[-1]:
        return False
    joined = WidenedDepthwise.of(first, second)
    return outlook.outgrows_cache(first.options, wide) and outlook.has_kernel(joined, *of_first, *of_second)


def takes_gate(projection: Layer) -> bool:
    conv, (x, *others) = projection.as_types()
    gate = jax.ShapeDtypeStruct((1, x.shape[0], x.shape[-1]), accumulator_type(x.dtype))
    return outlook.has_kernel(GatedFprop(conv=conv, options=conv.options), x, *others, gate)


@dataclasses.dataclass(frozen=True)
class MobileBlock:
    """Adjacent layers of those below. Each takes the result of the one before in place of its own input."""

    widening: Layer | None = None
    depthwise: Layer | None = None
    gate: Layer | None = None
    projection: Layer | None = None

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in (self.widening, self.depthwise, self.gate, self.projection) if layer]

    def run(self) -> Array:
        links = ", ".join(layer.chain.describe(layer.operands) for layer in self.layers)
        with labels.fused(links, STRATEGY):
            y, *sums = self._up_to_the_gate(self.layers[0].operands.x)
            return self._from_the_gate(self.gate, y, sums) if self.gate else y

    def _up_to_the_gate(self, x: Array) -> Sequence[Array]:
        if not self.depthwise:
            return [x]
        conv, operands = self.depthwise.as_pass()
        depthwise = SqueezedFprop(conv=conv, options=conv.options) if self.gate else conv
        if not self.widening:
            return run_pass(depthwise, x, *operands)
        widening, of_widening = self.widening.as_pass()
        return run_pass(WidenedDepthwise.of(widening, depthwise), x, *of_widening, *operands)

    def _from_the_gate(self, gate: Layer, x: Array, sums: Sequence[Array]) -> Array:
        chain, operands = gate
        assert chain.norm
        measured = _moments(sums[0][0], x) if sums else None
        if not self.projection:
            return run_chain(chain, operands._replace(inputs=[x], measured=measured)).y
        moments = chain.norm.moments_of(x, chain.options, measured=measured)
        (_, gain, _), _ = chain.norm.rows(list(moments), operands.norm)
        conv, of_conv = self.projection.as_pass()
        return run_pass(GatedFprop(conv=conv, options=conv.options), x, *of_conv, gain[None])[0]


def _moments(sums: Array, x: Array) -> Array:
    """Without the variance, which a gate does not use."""
    pixels = jnp.full_like(sums, x.size // sums.size)
    return jnp.stack([pixels, sums / pixels, jnp.zeros_like(sums)])
