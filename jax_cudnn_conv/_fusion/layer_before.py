"""A prologue's own steps, around the passes of the convolution that it belongs to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from .._passes.activations import IDENTITY, Activation
from .._passes.base import Axes
from .._passes.conv import ConvPass
from .._passes.joined.prologue import PrologueFprop
from .._passes.norm import BackwardApply
from .._primitive.primitive import run_pass
from .._primitive.sharding import align_images
from . import gram_layer
from .chain import Operands, Prologue
from .norms import Coefficients


class Loaded(NamedTuple):
    """What the convolution loads, and what the way back from it needs."""

    x: Array
    moments: Array | None = None
    coefficients: Coefficients | None = None  # Of a norm that the convolution applies.
    of_gram: gram_layer.Kept | None = None

    @property
    def rows(self) -> Array | None:
        return self.coefficients.rows if self.coefficients else None


def aligned(operands: Operands) -> Operands:
    """`align_images` for all of a chain's operands, with those of its prologue."""
    before = operands.prologue or Operands([])
    images = [operands.x, operands.residual, before.residual]
    shared = [operands.kernel, operands.bias, before.kernel]
    x, residual, residual_before, kernel, bias, kernel_before, mask = align_images(
        [*[Axes.IMAGE] * len(images), *[Axes.SHARED] * len(shared), Axes.MASK],
        [*images, *shared, operands.mask],
        (operands.norm, operands.gate, before.norm),
    )
    before = before._replace(kernel=kernel_before, residual=residual_before)
    return operands._replace(
        inputs=[x],
        kernel=kernel,
        bias=bias,
        mask=mask,
        residual=residual,
        prologue=operands.prologue and before,
    )


def make_pass(kind: type, prologue: Prologue, conv: ConvPass, **fields: Any) -> Any:
    return kind(
        conv=conv,
        prologue_activation=prologue.activation,
        normalises=prologue.norm is not None and not prologue.gram,
        per_sample=bool(prologue.norm and prologue.norm.per_sample),
        options=conv.options,
        **fields,
    )


def _load(prologue: Prologue, conv: ConvPass, operands: Operands) -> Loaded:
    x, norm = operands.x, prologue.norm
    if not norm:
        return Loaded(x)
    if prologue.gram:
        activation = prologue.activation if prologue.is_applied else IDENTITY
        of_gram = operands.prologue._replace(inputs=[x])
        ((y, moments), _), kept = gram_layer.forward(prologue.gram, norm, activation, of_gram)
        return Loaded(y, moments, of_gram=kept)
    moments = norm.moments_of(x, conv.options, measured=operands.measured)
    return Loaded(x, moments, norm.linearised(x, moments, operands.prologue.norm)[0])


def forward(prologue: Prologue | None, conv: ConvPass, operands: Operands) -> tuple[list[Array], Loaded]:
    """Runs the convolution, with those of the operands that its epilogue has."""
    others = [operands.kernel, *(getattr(operands, name) for name in conv.epilogue.operands())]
    loaded = _load(prologue, conv, operands) if prologue else Loaded(operands.x)
    if prologue and not prologue.is_applied:
        return run_pass(make_pass(PrologueFprop, prologue, conv), loaded.x, *others, loaded.rows), loaded
    return run_pass(conv, loaded.x, *others), loaded


def backward(
    prologue: Prologue,
    conv: ConvPass,
    loaded: Loaded,
    of_dgrad: Sequence[Array],
    dmoments: Array,
    activation_left: Activation = IDENTITY,
) -> dict[str, Any]:
    """The gradients of the chain's `inputs` and `prologue`, from dgrad's gradient and sums."""
    gradient, *sums = of_dgrad
    if prologue.gram and loaded.of_gram:
        gradients = gram_layer.backward(
            prologue.gram, prologue.has_residual, loaded.of_gram, gradient, sums[0][0], dmoments
        )
        return {"inputs": gradients.inputs, "prologue": gradients._replace(inputs=[])}
    if not (prologue.norm and loaded.coefficients):
        return {"inputs": [gradient]}
    correction, dnorm = loaded.coefficients.backward(sums[0], dmoments)
    apply = BackwardApply(
        activation=activation_left, per_sample=prologue.norm.per_sample, options=conv.options
    )
    return {
        "inputs": run_pass(apply, gradient, loaded.x, loaded.rows, correction),
        "prologue": Operands([], norm=dnorm),
    }
