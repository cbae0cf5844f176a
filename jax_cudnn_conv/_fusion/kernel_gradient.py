"""The gradient of a convolution's kernel together with that of its bias."""

from jax import Array

from .._passes.activations import IDENTITY
from .._passes.conv import ConvPass
from .._passes.joined.prologue import PrologueWgrad
from .._primitive.primitive import run_pass
from .._tuning import outlook
from .activation_backward import through_activation_and_bias

_SPARED_IMAGES = 1


def with_bias(conv: ConvPass, x: Array, kernel: Array, g: Array) -> tuple[Array, Array]:
    """Our wgrad reads all of g anyway, so it gives the sums for nothing."""
    joined = PrologueWgrad(
        conv=conv.bare("wgrad"), prologue_activation=IDENTITY, gives_bias=True, options=conv.options
    )
    is_ours = conv.op == "fprop" and outlook.favours_own_pass(conv, "wgrad", x, kernel, _SPARED_IMAGES)
    if is_ours and outlook.has_kernel(joined, x, g):
        dkernel, dbias = run_pass(joined, x, g)
        return dkernel, dbias
    _, dbias = through_activation_and_bias(IDENTITY, None, g, conv.epilogue.residual, conv.options)
    return conv.operand_gradient(run_pass, 1, x, g), dbias
