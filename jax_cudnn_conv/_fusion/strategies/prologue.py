"""A convolution that applies the norm and activation before it as it loads its input.

The activated image is never stored. Backwards, dgrad takes the norm's sums or goes through the activation,
and wgrad takes the bias's gradient. Where applying it would slow the kernels down, and after a Gram layer,
the image is stored, and the gain is in dgrad alone.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import accumulator_type
from ..._passes.conv import ConvPass
from ..._passes.joined.forward_only import WidePrologueFprop
from ..._passes.joined.prologue import PrologueDgrad, PrologueWgrad, SummingDgrad
from ..._primitive.primitive import run_pass
from ..._tuning import outlook
from .. import kernel_gradient, layer_before
from ..activation_backward import through_activation
from ..chain import BlockEnd, Chain, GramBefore, LayerBefore, Operands, Outcome, Prologue, RunChain
from ..differentiation import with_backward
from . import for_norms, norm_passes

# A kernel applies the prologue once for each 64 outputs. A rectifier alone costs much less than a norm.
_MOST_CHANNELS, _MOST_RECTIFIED_CHANNELS = 64, 128
_MOST_CHANNELS_FORWARDS = 256  # With more outputs, a prologue slows fprop by more than its own pass takes.
_SPARED_IMAGES = 2  # For each pass, of the traffic of a rectifier, a bias and a skip that run apart.
_SPARED_BY_SUMS = 0.5  # The norm's own pass would read one image more, but the sums slow dgrad down.


def fitted(before: LayerBefore, chain: Chain, operands: Operands) -> LayerBefore | None:
    """The layer before in the form in which it pays off, if any.

    Only our own kernels have a prologue, so they must be about the best for its passes anyway.
    """
    conv = chain.conv
    if not conv or conv.op != "fprop" or chain.upsampling or len(operands.inputs) > 1:
        return None
    if chain.norm and not chain.norm.uses_moments:  # The epilogue of `fold` gains as much.
        return None
    if not (before.activation.is_cheap and outlook.outgrows_cache(conv.options, operands.x)):
        return None
    if norm_passes.joins(chain, operands):
        return before if _pays_before_depthwise(before, chain, operands) else None
    if not isinstance(before, Prologue):
        return before if _pays_after_block(before, chain, operands) else None
    if not layer_before.has_kernel(_dgrad(before, conv), conv, operands):
        return None
    if _pays_as_it_loads(before, conv, operands):
        return before
    sums_pay = before.norm and outlook.favours_own_pass(
        conv, "dgrad", operands.x, operands.kernel, _SPARED_BY_SUMS
    )
    return dataclasses.replace(before, is_stored=True) if sums_pay else None


def _pays_before_depthwise(before: LayerBefore, chain: Chain, operands: Operands) -> bool:
    if not (before.norm and before.activation) or before.norm.per_sample or before.hands_on or chain.pool:
        return False
    if isinstance(before, BlockEnd) or (isinstance(before, GramBefore) and before.has_residual):
        return False
    return norm_passes.joins(dataclasses.replace(chain, prologue=before), operands)


def _pays_after_block(before: GramBefore | BlockEnd, chain: Chain, operands: Operands) -> bool:
    """As in a residual block's first layer, whose dgrad can go on through the last block's end."""
    assert chain.conv
    if not (before.is_applied and chain.norm) or for_norms.trains_as_gram_layer(chain, operands):
        return False
    is_favoured = chain.conv.geometry.taps == 1 or (
        isinstance(before, BlockEnd)
        and outlook.favours_own_pass(chain.conv, "dgrad", operands.x, operands.kernel, _SPARED_IMAGES)
    )
    return is_favoured and layer_before.has_kernel(_dgrad(before, chain.conv), chain.conv, operands)


def _fetches_once(conv: ConvPass) -> bool:
    """Where the kernels fetch a pixel several times, its prologue costs more than a pass of its own."""
    geometry = conv.geometry
    return (geometry.rank < 3 or geometry.kernel_size[0] == 1) and max(geometry.strides) == 1


def _pays_as_it_loads(prologue: Prologue, conv: ConvPass, operands: Operands) -> bool:
    assert operands.kernel is not None
    if prologue.norm or not prologue.activation.is_rectifier:
        most, spared = _MOST_CHANNELS, 0
    else:  # In float32 it has twice the traffic to spare.
        most, spared = _MOST_RECTIFIED_CHANNELS * (operands.x.dtype.itemsize // 2), _SPARED_IMAGES
    is_narrow = max(operands.kernel.shape[-2:]) <= most
    return (
        is_narrow
        and _fetches_once(conv)
        and outlook.favours_own_kernels(conv, operands.x, operands.kernel, spared)
    )


def _stores_only_for_wgrad(before: LayerBefore, conv: ConvPass, operands: Operands) -> bool:
    """Whether fprop alone may be faster if it applies a stored prologue itself."""
    assert operands.kernel is not None
    if not (isinstance(before, Prologue) and before.is_stored):
        return False
    is_narrow_enough = operands.kernel.shape[-1] <= _MOST_CHANNELS_FORWARDS
    joined = layer_before.make_pass(WidePrologueFprop, before, conv)
    return is_narrow_enough and _fetches_once(conv) and layer_before.has_kernel(joined, conv, operands)


def _dgrad(before: LayerBefore, conv: ConvPass) -> PrologueDgrad:
    kind = PrologueDgrad if isinstance(before, Prologue) else SummingDgrad
    return layer_before.make_pass(
        kind, before, conv.bare("dgrad"), residual=before.hands_on and not before.normalises
    )


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.prologue is not None


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    assert chain.prologue
    if norm_passes.joins(chain, operands):
        return norm_passes.run(chain, operands, run_chain)
    if chain.norm or chain.pool:
        head = Chain(chain.options, conv=chain.conv, prologue=chain.prologue, measures=chain.norm)
        z = run_chain(head, operands._replace(bias=None, residual=None, norm=None, gate=None))
        outcome = run_chain(chain.without("prologue", "conv"), operands.after_conv(z.y, z.measured))
        return outcome._replace(prologue_moments=z.prologue_moments, x=z.x)

    in_epilogue = chain.activation.output_gives_slope
    passes = _Passes(
        chain.prologue, chain.with_epilogue(operands, chain.activation if in_epilogue else IDENTITY)
    )
    value = passes.without_storing if _stores_only_for_wgrad(chain.prologue, passes.conv, operands) else None
    convolve = with_backward(passes.forward, passes.backward, value)
    (y, moments, again), measured = convolve(layer_before.aligned(operands))
    if not in_epilogue:
        y = chain.activation(y.astype(accumulator_type(y.dtype))).astype(y.dtype)
    return Outcome([y], measured=measured, prologue_moments=moments, x=again)


class _Kept(NamedTuple):
    loaded: layer_before.Loaded
    kernel: Array
    y: Array | None  # For the slope of the activation after the convolution.


@dataclasses.dataclass(frozen=True)
class _Passes:
    prologue: LayerBefore
    conv: ConvPass

    def forward(self, operands: Operands) -> Any:
        (y, *measured), loaded = layer_before.forward(self.prologue, self.conv, operands)
        results = y, loaded.moments, self._source(loaded) if self.prologue.hands_on else None
        assert operands.kernel is not None
        kept = _Kept(loaded, operands.kernel, y if self.conv.epilogue.activation else None)
        return (results, measured[0] if measured else None), kept

    def without_storing(self, operands: Operands) -> Any:
        assert isinstance(self.prologue, Prologue)
        prologue = dataclasses.replace(self.prologue, is_stored=False)
        (y, *measured), loaded = layer_before.forward(prologue, self.conv, operands, WidePrologueFprop)
        return (y, loaded.moments, loaded.x if prologue.hands_on else None), measured[0] if measured else None

    def _source(self, loaded: layer_before.Loaded) -> Array | None:
        """What a skip connection starts from, and dgrad finds the activation's slope from."""
        return loaded.activated if self.prologue.is_applied else loaded.x

    def backward(self, kept: _Kept, cotangents: Any) -> Operands:
        (loaded, kernel, y), (dy, dmoments, dskip) = kept, cotangents
        prologue, epilogue = self.prologue, self.conv.epilogue
        g = through_activation(epilogue.activation, y, dy)
        dkernel, *dbias = self._kernel_gradient(loaded, kernel, g)
        gradients = Operands([], dkernel.astype(kernel.dtype), residual=g if epilogue.residual else None)
        if dbias:
            gradients = gradients._replace(bias=dbias[0] if epilogue.wide_bias else dbias[0].astype(g.dtype))

        # Behind a norm, the skip connection's gradient joins in the norm's last pass.
        in_dgrad, in_norm = (None, dskip) if prologue.normalises else (dskip, None)
        rows, left = (None, IDENTITY) if prologue.is_applied else (loaded.rows, prologue.activation)
        of_dgrad = run_pass(_dgrad(prologue, self.conv), g, kernel, self._source(loaded), in_dgrad, rows)
        return gradients._replace(
            **layer_before.backward(prologue, self.conv, loaded, of_dgrad, dmoments, left, in_norm)
        )

    def _kernel_gradient(self, loaded: layer_before.Loaded, kernel: Array, g: Array) -> Sequence[Array]:
        """And the bias's, if there is one."""
        wgrad, has_bias = self.conv.bare("wgrad"), self.conv.epilogue.bias
        if loaded.activated is None:
            joined = layer_before.make_pass(PrologueWgrad, self.prologue, wgrad, gives_bias=has_bias)
            return run_pass(joined, loaded.x, g, loaded.rows)
        if has_bias:
            return kernel_gradient.with_bias(self.conv, loaded.activated, kernel, g)
        return run_pass(wgrad, loaded.activated, g)
