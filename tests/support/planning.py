"""Problems as the routes see them, for the tests of rewrites, search and cache."""

import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc
from jax_cudnn_conv._api import arguments
from jax_cudnn_conv._base.options import current_options
from jax_cudnn_conv._passes.conv import ConvPass, Epilogue
from jax_cudnn_conv._passes.geometry import Axis, Geometry
from jax_cudnn_conv._passes.problem import Problem

# Large enough for the default search to time it.
TIMED = {
    "op": "dgrad",
    "size": (64, 64),
    "kernel": 5,
    "stride": 2,
    "padding": (2, 2),
    "channels": (3, 32),
    "batch": 32,
}
# A convolution that follows an upsampling, whose result keeps the accumulator's digits.
UPSAMPLING = {
    "size": (33, 33),
    "kernel": 5,
    "stride": 2,
    "padding": (1, 1),
    "channels": (32, 48),
    "batch": 256,
    "wide": True,
}


def make_problem(
    op,
    size,
    kernel,
    *,
    stride=1,
    padding=(0, 0),
    dilation=1,
    channels=(8, 8),
    groups=1,
    batch=2,
    dtype="bfloat16",
    precision=None,
    epilogue=None,
    wide=False,
    **options,
):
    geometry = Geometry.of([Axis(n, kernel, stride, *padding, dilation) for n in size], groups)
    with jcc.options(**options):
        step = ConvPass(
            op=op,
            geometry=geometry,
            precision=arguments.precision(precision),
            epilogue=epilogue or Epilogue(),
            wide=wide,
            options=current_options(),
        )
    return Problem(step, batch, *channels, jnp.dtype(dtype))


def random_operands(problem):
    rng = np.random.default_rng(0)
    return [rng.normal(size=operand.shape).astype(operand.dtype) for operand in problem.operands]
