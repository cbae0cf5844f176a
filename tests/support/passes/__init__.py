"""Examples of every pass that our kernels run, each with its operands."""

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._passes.activations import NAMES, Activation
from jax_cudnn_conv._passes.conv import Epilogue
from support.passes.base import OPTIONS, Example
from support.passes.channel_norms import channel_norm_examples, normed_convolutions
from support.passes.convolutions import (
    bordered_examples,
    dense_example,
    in_float32,
    mending_example,
    on_tensor_cores,
    with_float32_weights,
)
from support.passes.depthwise import depthwise_examples, depthwise_with_prologue
from support.passes.forward_only import forward_passes
from support.passes.norms import concatenated_norms, norm_examples
from support.passes.own_arithmetic import with_own_activations
from support.passes.pools import pool_examples, resamplings, shared_max_pools
from support.planning import make_problem


def examples():
    found = list(_in_one_type())
    return [*found, *with_float32_weights(found)]


def _in_one_type():
    """Shapes, types and activations take turns, so that each meets several of the others."""
    shapes = [(3, 9, 7, 16), (2, 33, 3), (5, 4, 5, 6, 36), (2, 19, 23, 264), (70, 7, 7, 20)]
    dtypes = [jnp.bfloat16, np.float32, np.float16, np.float64]
    for turn, name in enumerate(NAMES):
        shape, dtype, activation = shapes[turn % 5], dtypes[turn % 4], Activation(name, 0.5)
        yield from norm_examples(shape, dtype, turn % 3 == 1, activation)
        if turn < len(shapes):
            yield from pool_examples(shape, dtype, turn % 3 == 1, activation)
        if len(shape) == 4:
            yield from depthwise_examples(shape, dtypes[turn % 3], 1 + turn % 2, activation)
    for turn, shape in enumerate([(3, 9, 7, 16), (2, 301, 21), (2, 4, 5, 6, 36), (2, 7, 11, 264)]):
        yield from resamplings(shape, dtypes[turn % 3])
    for channels in (64, 320):  # Whose halves a thread takes together.
        yield from pool_examples((2, 9, 8, channels), jnp.bfloat16, channels == 64, Activation())
    yield from depthwise_with_prologue((3, 19, 21, 20), jnp.bfloat16, 3, 1, Activation("relu6"), False)
    yield from depthwise_with_prologue(
        (2, 18, 23, 144), np.float16, 3, 2, Activation("leaky_relu", 0.5), True
    )
    yield from depthwise_with_prologue((2, 17, 12, 16), jnp.bfloat16, 5, 2, Activation("relu"), True)
    yield from depthwise_with_prologue((5, 9, 30, 264), jnp.bfloat16, 3, 2, Activation("silu"), False)
    yield from depthwise_with_prologue((3, 19, 21, 20), jnp.bfloat16, 3, 1, Activation("relu6"), False, True)
    yield from depthwise_with_prologue((2, 11, 14, 70), jnp.bfloat16, 3, 2, Activation("relu"), False, True)
    yield from on_tensor_cores()
    yield from in_float32()
    yield from with_own_activations()
    yield from channel_norm_examples()
    yield from normed_convolutions()
    yield from bordered_examples()
    yield from concatenated_norms()
    yield from shared_max_pools()
    yield from (Example(*found) for found in forward_passes(OPTIONS))
    yield mending_example(*dense_example("fprop", (9, 7), 3, (1, 0), (3, 5), Epilogue(bias=True)))
    for op in ("fprop", "dgrad"):
        wide = make_problem(op, (21, 17), 3, stride=2, channels=(32, 16), wide=True)
        yield Example(wide.pass_, wide.operands)
