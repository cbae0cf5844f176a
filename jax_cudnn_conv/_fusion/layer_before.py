"""A prologue's own steps, around the passes of the convolution that it belongs to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._passes.activations import IDENTITY, Activation
from .._passes.base import Axes, Pass, accumulator_type
from .._passes.conv import ConvPass
from .._passes.joined.prologue import PrologueFprop
from .._passes.norm import NORM_ROWS, Apply, BackwardApply, BackwardReduce
from .._primitive.primitive import run_pass
from .._primitive.sharding import align_images
from .._tuning import outlook
from . import gram_layer
from .activation_backward import as_if_rectified
from .chain import BlockEnd, GramBefore, LayerBefore, Operands, Prologue
from .norms import Coefficients


class Loaded(NamedTuple):
    """What the convolution loads, and what the way back from it needs."""

    x: Array
    moments: Array | None = None
    coefficients: Coefficients | None = None  # Of a norm that the convolution applies.
    of_gram: gram_layer.Kept | None = None
    activated: Array | None = None  # What it loads instead of x, where it applies no prologue itself.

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


def make_pass(kind: type, prologue: LayerBefore, conv: ConvPass, **fields: Any) -> Any:
    return kind(
        conv=conv,
        prologue_activation=prologue.activation,
        normalises=prologue.normalises,
        per_sample=bool(prologue.normalises and prologue.norm and prologue.norm.per_sample),
        options=conv.options,
        **fields,
    )


def loaded_type(conv: ConvPass, operands: Operands) -> jax.ShapeDtypeStruct:
    """Of this fprop's input. After a Gram layer, the operands' input is that layer's."""
    assert operands.kernel is not None
    samples, channels = operands.x.shape[0], operands.kernel.shape[-2] * conv.geometry.groups
    return jax.ShapeDtypeStruct((samples, *conv.geometry.input_size, channels), operands.x.dtype)


def has_kernel(joined: Pass, conv: ConvPass, operands: Operands) -> bool:
    """Whether a kernel of ours takes a pass that is made around this fprop of these operands."""
    x, kernel = loaded_type(conv, operands), operands.kernel
    samples, *_, channels = x.shape
    y = conv.results(x, kernel)[0]
    count = getattr(joined, "prologue_activation", IDENTITY).operand_count
    rows = {"vectors": NORM_ROWS + count, "prologue_vectors": NORM_ROWS + count, "correction": 2, "gate": 2}
    residual = y if isinstance(joined, PrologueFprop) else x
    images = {"x": x, "residual": residual, "w": kernel, "y": y, "dy": y}

    def type_of(name: str, axes: Axes) -> Any:
        if name in images:
            return images[name]
        if name == "bias":
            return jax.ShapeDtypeStruct(y.shape[-1:], x.dtype)
        shape = (rows[name], samples, channels) if axes is Axes.PER_SAMPLE else (rows[name], channels)
        return jax.ShapeDtypeStruct(shape, accumulator_type(x.dtype))

    return outlook.has_kernel(joined, *(type_of(*operand) for operand in joined.operands().items()))


def _load(prologue: LayerBefore, conv: ConvPass, operands: Operands) -> Loaded:
    x, norm = operands.x, prologue.norm
    if not norm:
        return Loaded(x)
    if isinstance(prologue, GramBefore):
        activation = prologue.activation if prologue.is_applied else IDENTITY
        of_gram = operands.prologue._replace(inputs=[x])
        ((y, moments), _), kept = gram_layer.forward(prologue.conv, norm, activation, of_gram)
        return Loaded(y, moments, of_gram=kept, activated=y if prologue.is_applied else None)
    if isinstance(prologue, Prologue) and prologue.follows_relu:
        x = as_if_rectified(x)
    moments = norm.moments_of(x, conv.options, measured=operands.measured)
    loaded = Loaded(x, moments, norm.linearised(x, moments, operands.prologue.norm)[0])
    if isinstance(prologue, Prologue) and not prologue.is_stored:
        return loaded
    residual = operands.prologue.residual
    apply = Apply(
        activation=prologue.activation,
        residual=residual is not None,
        per_sample=norm.per_sample,
        walks_backwards=operands.measured is not None,
        options=conv.options,
    )
    return loaded._replace(activated=run_pass(apply, x, loaded.rows, residual)[0])


def forward(
    prologue: LayerBefore | None, conv: ConvPass, operands: Operands, kind: type = PrologueFprop
) -> tuple[list[Array], Loaded]:
    """Runs the convolution, with those of the operands that its epilogue has."""
    others = [operands.kernel, *(getattr(operands, name) for name in conv.epilogue.operands())]
    loaded = _load(prologue, conv, operands) if prologue else Loaded(operands.x, activated=operands.x)
    if prologue and loaded.activated is None:
        return run_pass(make_pass(kind, prologue, conv), loaded.x, *others, loaded.rows), loaded
    return run_pass(conv, loaded.activated, *others), loaded


def backward(
    prologue: LayerBefore,
    conv: ConvPass,
    loaded: Loaded,
    of_dgrad: Sequence[Array],
    dmoments: Array,
    activation_left: Activation = IDENTITY,
    dskip: Array | None = None,
) -> dict[str, Any]:
    """The gradients of the chain's `inputs` and `prologue`, from dgrad's gradient and sums."""
    gradient, *sums = of_dgrad
    if isinstance(prologue, GramBefore) and loaded.of_gram:
        gradients = gram_layer.backward(
            prologue.conv, prologue.has_residual, loaded.of_gram, gradient, sums[0][0], dmoments
        )
        return {"inputs": gradients.inputs, "prologue": gradients._replace(inputs=[])}
    if not (prologue.norm and loaded.coefficients):
        return {"inputs": [gradient]}
    shared: dict[str, Any] = {"per_sample": prologue.norm.per_sample, "options": conv.options}
    if ends_block := isinstance(prologue, BlockEnd):
        sums = run_pass(BackwardReduce(**shared), gradient, loaded.x, loaded.rows)
    correction, dnorm = loaded.coefficients.backward(sums[0], dmoments)
    apply = BackwardApply(
        activation=activation_left,
        adds_skip=dskip is not None,
        walks_backwards=not ends_block,
        follows_relu=isinstance(prologue, Prologue) and prologue.follows_relu,
        **shared,
    )
    return {
        "inputs": run_pass(apply, gradient, loaded.x, loaded.rows, correction, dskip),
        "prologue": Operands([], norm=dnorm, residual=gradient if ends_block else None),
    }
