"""Arrays around 2**31 elements. Data is made on the device, and only small parts of results leave it.

Each test also runs at a small size everywhere, which checks the test itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.norm_problems import Norm
from support.problems import Conv

SAME_FIRST = {"batch": 1, "padding": "SAME", "channels_first": True}
DEPTHWISE = Conv((32800, 32800), (3, 3), (2, 2), groups=2, **SAME_FIRST)
VOLUME = Conv((124, 1282, 722), (1, 3, 3), (16, 16), "bfloat16", **SAME_FIRST)
BOX = 6


def huge(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.huge)


def pattern(indices, salt):
    """Values that every type holds exactly, with a prime period so that an index that wraps shows."""
    mixed = sum(index * step for index, step in zip(indices, (3, 17, 29, 53, 101))) + salt
    return ((mixed % 251) ** 2 % 251 - 125) / 64


def boxes(sizes):
    """At the start, the middle and the very end: where results are compared, and that with its halo."""
    for share in (0, 0.5, 1):
        starts = [int(share * (size - BOX)) for size in sizes]
        inner = [slice(start, start + BOX) for start in starts]
        outer = [slice(max(start - 1, 0), min(start + BOX + 1, size)) for start, size in zip(starts, sizes)]
        yield (slice(None), slice(None), *inner), (slice(None), slice(None), *outer)


def inside(indices, box):
    within = True
    for index, span in zip(indices[2:], box[2:]):
        within = within & (index >= span.start) & (index < span.stop)
    return within


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(DEPTHWISE.but(sizes=(40, 41)), id="small"),
        huge(DEPTHWISE, name="depthwise-default"),
        huge(DEPTHWISE.but(implementation="cuda"), name="depthwise-cuda"),
        huge(DEPTHWISE.but(sizes=(26800, 26800), channels=(3, 3), groups=3), name="depthwise-odd-channels"),
        huge(VOLUME, name="volume-default"),
        huge(VOLUME.but(implementation="cudnn"), name="volume-cudnn"),
    ],
)
def test_convolution_is_right_up_to_the_last_element(problem):
    shape, kernel_shape = problem.shapes
    kernel = reference.normal(np.random.default_rng(0), kernel_shape, problem.dtype)
    places = list(boxes(problem.sizes))

    def data(indices):
        """`dy` is zero outside the boxes, so that they alone make up the kernel's gradient."""
        counted = sum(inside(indices, inner) for inner, _ in places) > 0
        return pattern(indices, 0).astype(problem.dtype), (pattern(indices, 7) * counted).astype(
            problem.dtype
        )

    def whole(which):
        indices = [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]
        return lax.optimization_barrier(data(indices)[which])

    def parts(array):
        array = lax.optimization_barrier(array)
        return [array[outer] for _, outer in places]

    def conv(x, kernel):
        return problem.call({"x": x, "kernel": kernel})[0]

    # A program for each pass keeps at most a few of the arrays alive.
    ys = jax.jit(lambda kernel: parts(conv(whole(0), kernel)))(kernel)
    dxs = jax.jit(lambda kernel: parts(jax.vjp(conv, whole(0), kernel)[1](whole(1))[0]))(kernel)
    dkernel = jax.jit(lambda kernel: jax.vjp(conv, whole(0), kernel)[1](whole(1))[1])(kernel)

    def compare(result, value, size, terms):
        reference.assert_close(result, value, size=size, terms=terms, tf32=problem.tf32)

    shares = []
    for (inner, outer), y, dx in zip(places, ys, dxs):
        indices = np.ix_(*(np.arange(size)[span] for size, span in zip(shape, outer)))
        x, dy = data(indices)
        expected = problem.expected({"x": x, "kernel": kernel}, dy)
        exact = np.broadcast_to(inside(indices, inner), y.shape)
        compare(np.asarray(y)[exact], expected["y"].value[exact], *expected["y"][1:])
        compare(dx, *expected["dx"])
        shares.append(expected["dkernel"])
    values, sizes, terms = zip(*shares)
    compare(dkernel, sum(values), np.linalg.norm(sizes, axis=0), sum(terms))


@pytest.mark.parametrize(
    ("side", "implementation"),
    [pytest.param(3, None, id="small"), huge(100, None, name="default"), huge(100, "cuda", name="cuda")],
)
def test_batch_norm_is_right_up_to_the_last_element(side, implementation):
    """The input repeats along two axes, so the extremes along those speak for every element."""
    problem = Norm((70, 32, 1, 1, side), "float16", channels_first=True, implementation=implementation)
    arrays = problem.arrays()
    dy = problem.cotangent(arrays)

    def repeated(array):
        return lax.optimization_barrier(jnp.broadcast_to(array, (70, 32, side, side, side)))

    @jax.jit
    def extremes(arrays, dy):
        results = lax.optimization_barrier(
            problem.results(arrays | {"x": repeated(arrays["x"])}, repeated(dy))
        )
        results |= {name: results[name] / side**2 for name in ("dscale", "dbias")}
        return [
            {name: extreme(a, (2, 3), keepdims=True) if a.ndim > 1 else a for name, a in results.items()}
            for extreme in (jnp.min, jnp.max)
        ]

    for results in jax.device_get(extremes(arrays, dy)):
        problem.compare(results, arrays, dy)
